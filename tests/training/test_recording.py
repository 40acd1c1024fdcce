"""A CPU replays a small model's passes from a recording. Nothing but the speed may show it."""

import copy
import pickle

import pytest
import torch
from pytorch_lightning import Callback

import lm
from lm.kernels.recording import Recording
from lm.training.objective import Objective
from tests.support import arguments, assert_same_weights

QUICK = ["model=quick", "model.embedding_size=8", "model.sampled_words=9", "model.dropout=0.2"]
EVERYTHING = ["model=awd", "model.embedding_size=8", "model.vary_bptt=false", "model.zoneout_c=0.1"]


@pytest.fixture
def repeats(monkeypatch):
    seen = []
    repeat = Recording.repeat
    monkeypatch.setattr(Recording, "repeat", lambda self: seen.append(repeat(self)))
    return seen


def assert_as_without_a_recording(tmp_path, text, overrides, make_callback=Callback):
    callbacks = [make_callback(), make_callback()]
    for name, callback in zip(("true", "false"), callbacks, strict=True):
        lm.fit(*arguments(tmp_path / name, text, *overrides, f"cuda_graph={name}"), callbacks=[callback])
    assert_same_weights(tmp_path / "true", tmp_path / "false")
    return callbacks


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [*QUICK, "trainer.precision=32-true"],
        [*QUICK, "trainer.precision=bf16-mixed", "model.cell=peephole", "model.word_dropout=0.1"],
        EVERYTHING,
    ],
)
def test_a_replay_gives_the_same_weights_bit_for_bit(overrides, text, tmp_path, repeats):
    assert_as_without_a_recording(tmp_path, text, overrides)
    assert len(repeats) == 2 * 23 - 1  # but for the first window, and each epoch's short last one


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.model.rnn, "weight_drop", 0.5),
        lambda module: module.model.eval(),
        lambda module: module.model.projection.weight.requires_grad_(False),
        lambda module: setattr(module.model.head.bias, "data", torch.zeros_like(module.model.head.bias)),
        lambda module: module.model.rnn.register_forward_hook(lambda layer, given, result: (2 * result[0], result[1])),
        lambda module: module.model.head.bias.register_hook(torch.neg),
        lambda module: setattr(module, "objective", Objective(module.recipe, module.corpus.counts**2)),
        lambda module: setattr(module.trainer, "accumulate_grad_batches", 2),
    ],
)
def test_a_change_to_the_model_in_mid_run_takes_effect(change, text, tmp_path, repeats):
    class Change(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 5:
                change(module)

    assert_as_without_a_recording(tmp_path, text, [*QUICK, "trainer.max_steps=9"], Change)
    assert len(repeats) == 4


def test_a_callback_may_keep_gradients(text, tmp_path):
    class Keep(Callback):
        def __init__(self):
            self.gradients = []

        def on_after_backward(self, trainer, module):
            self.gradients.append(module.model.head.bias.grad)

    first, second = assert_as_without_a_recording(tmp_path, text, ["trainer.max_steps=4"], Keep)
    torch.testing.assert_close(first.gradients, second.gradients, rtol=0, atol=0)


def test_a_callback_may_copy_the_module(text, tmp_path):
    class Copy(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.copied = copy.deepcopy(module).model.head.bias
            assert torch.equal(pickle.loads(pickle.dumps(module.runner)).state[0], module.runner.state[0])

    first, second = assert_as_without_a_recording(tmp_path, text, ["model.epochs=1", "trainer.logger=false"], Copy)
    assert torch.equal(first.copied, second.copied)


def test_a_recording_refuses_to_repeat_a_choice_that_python_made_from_a_value():
    x = torch.ones(())
    with Recording() as recording:
        y = x * x.item()
    y.zero_()
    recording.repeat()
    assert y == 1
    x += 1
    with pytest.raises(RuntimeError, match="has changed since it was recorded"):
        recording.repeat()
