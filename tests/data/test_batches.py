import itertools

import numpy as np
import pytest
import torch
from torchtext.data import BPTTIterator, Dataset, Example, Field

from lm.data.batches import PADDING, Streams, unbroken_windows, window_edges


def test_windows_equal_torchtexts():
    ids, field = np.arange(1, 121), Field(use_vocab=False)
    # torchtext never predicts a stream's first word; we predict it from the word before.
    example = Example.fromlist([[0, *ids[:-1].tolist()]], [("text", field)])
    theirs = list(BPTTIterator(Dataset([example], [("text", field)]), batch_size=4, bptt_len=7))
    ours = list(Streams(ids, 4).windows(7))
    assert len(ours) == len(theirs) == 5
    for window, batch in zip(ours, theirs, strict=True):
        steps = len(batch.text)
        assert torch.equal(window.inputs[:steps], batch.text) and torch.equal(window.targets[:steps], batch.target)


def test_ranks_share_out_every_token_once():
    ids = np.arange(1, 104)
    parts = [Streams(ids, 5, part, 3, every_token=True) for part in range(3)]
    targets = torch.cat([window.targets.flatten() for streams in parts for window in streams.windows(6)])
    assert sorted(targets[targets != PADDING].tolist()) == ids.tolist()


def test_rotated_streams_keep_every_token_and_start_at_their_offsets():
    ids, offsets = np.arange(1, 22), np.array([0, 2, 4, 1])
    (whole,) = Streams(ids, 4, offsets=offsets).windows(5)
    assert whole.targets.T.tolist() == [[1, 2, 3, 4, 5], [8, 9, 10, 6, 7], [15, 11, 12, 13, 14], [17, 18, 19, 20, 16]]
    assert torch.equal(whole.inputs, whole.targets.roll(1, 0))
    (half,) = Streams(ids, 4, 1, 2, offsets=offsets).windows(5)
    assert torch.equal(half.targets, whole.targets[:, 2:])


def test_unbroken_windows_ignore_block_boundaries():
    ids = np.arange(1, 24)
    for blocks in ([ids], np.split(ids, [0, 1, 5, 5, 17])):
        windows = list(unbroken_windows(blocks, 5))
        assert [len(window.inputs) for window in windows] == [5, 5, 5, 5, 3]
        assert torch.cat([window.inputs for window in windows]).flatten().tolist() == list(range(23))


def test_varying_windows_cover_the_epoch_and_repeat():
    edges = window_edges(50_000, 70, True, 1, 0)
    lengths = [b - a for a, b in itertools.pairwise(edges)]
    assert edges[:6] == [0, 74, 137, 209, 281, 352]
    assert edges[-1] == 50_000
    assert len(lengths) == 743
    assert np.std(lengths) == pytest.approx(9.57, abs=0.01)  # 5 without the occasional half window
    assert edges == window_edges(50_000, 70, True, 1, 0) != window_edges(50_000, 70, True, 1, 1)
