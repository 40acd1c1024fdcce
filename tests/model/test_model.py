import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from lm.data.batches import Streams, unbroken_windows
from lm.model import Architecture, Dropout, LanguageModel, sizes
from lm.model.perplexity import perplexity
from lm.model.totals import LossTotal


def total_loss(model, windows):
    total = LossTotal()
    for window in windows:
        total.read(model, window)
    return tuple(total.sums.tolist()[:2])


@pytest.mark.parametrize(
    ("cell", "layers", "tied", "projection", "shortcut"),
    list(itertools.product(["lstm", "gru"], [1, 3], [False, True], [False, True], [False, True])),
)
def test_every_shape_runs_and_counts_its_weights(cell, layers, tied, projection, shortcut):
    shape = Architecture(
        cell=cell,
        hidden_size=7,
        embedding_size=5,
        num_layers=layers,
        tied=tied,
        projection=projection,
        shortcut=shortcut,
    )
    model = LanguageModel(shape, 11)
    assert sizes.count_weights(sizes.outline(shape, 11)) == sum(p.numel() for p in model.parameters())
    matrices = [p for p in model.parameters() if p.dim() == 2 and (tied or p is not model.embedding.weight)]
    assert sizes.training_flops(model, 11) == 6 * sum(p.numel() for p in matrices)
    ids = torch.randint(11, (6, 2))
    torch.testing.assert_close(model(ids[3:], model(ids[:3]).state).head_input, model(ids).head_input[3:])
    expected = {"embedding", "head", *(f"rnn_{n}" for n in range(layers))}
    if projection:
        expected.add("projection")
    if shortcut:
        expected.add("shortcut")
    assert {model.layer_of(name) for name, _ in model.named_parameters()} == expected


def test_the_stream_equals_stock_pytorch_with_the_first_word_predicted_after_eos():
    model, stock = LanguageModel(Architecture(hidden_size=7, num_layers=2), 11).eval(), nn.LSTM(7, 7, 2)
    stock.load_state_dict(model.rnn.state_dict())
    ids = torch.randint(11, (50,))
    logits = stock(model.embedding.weight[torch.cat([torch.tensor([0]), ids[:-1]])])[0] @ model.head.weight.T
    expected = nn.functional.cross_entropy(logits + model.head.bias, ids, reduction="sum").item()
    assert total_loss(model, unbroken_windows([ids.numpy()], 7)) == (pytest.approx(expected), 50)


@pytest.mark.parametrize("batch", [1, 10, 80, 5000])
def test_every_token_is_scored_whatever_the_batch(batch):
    model = LanguageModel(Architecture(hidden_size=4, num_layers=1), 11).eval()
    nn.init.zeros_(model.head.weight)
    nn.init.normal_(model.head.bias)
    ids = np.random.default_rng(0).integers(11, size=4636)
    expected = -model.head.bias.log_softmax(0)[ids].sum().item()
    assert total_loss(model, Streams(ids, batch, every_token=True).windows(35)) == (pytest.approx(expected), 4636)


def test_the_shortcut_adds_a_map_of_the_present_word_alone():
    model = LanguageModel(Architecture(hidden_size=7, embedding_size=5, num_layers=2, shortcut=True), 11)
    ids = torch.randint(11, (6, 2))
    features = model(ids)
    expected = features.raw + model.embedding.weight[ids] @ model.shortcut.weight.T
    torch.testing.assert_close(features.head_input, expected)


def test_a_hopeless_model_has_infinite_perplexity():
    assert perplexity(1e6, 10) == perplexity(math.nan, 10) == math.inf


def test_word_dropout_drops_every_use_of_a_word():
    torch.manual_seed(0)
    model = LanguageModel(Architecture(hidden_size=4, num_layers=1), 200, dropout=Dropout(word_dropout=0.5))
    model(torch.arange(200).repeat(3, 1)).raw.sum().backward()
    assert 70 < (model.embedding.weight.grad == 0).all(1).sum() < 130
