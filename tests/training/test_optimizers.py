"""Any torch optimizer, and gradient accumulation."""

from types import SimpleNamespace

import pytest
import torch

import lm
from lm.bench.plain import PlainModel
from lm.data.batches import Streams
from lm.training import LanguageModelModule
from lm.training.optim.fused import Optimizer
from lm.training.step.graphed import GraphedPasses
from lm.training.step.plans import Plan
from tests.support import (
    arguments,
    assert_same_weights,
    checkpoint,
    curve,
    losses,
    recipe,
    refusal,
    results,
    saboteur,
    train,
)

RMSPROP = ["model.optimizer=torch.optim.RMSprop", "model.optimizer_args.momentum=0.5", "model.lr=0.01"]
OPTIMIZERS = {
    "sgd": (["model.lr=0.5"], lambda weights: torch.optim.SGD(weights, 0.5)),
    "adamw": (
        ["model.optimizer=adamw", "model.lr=0.01", "model.weight_decay=0.1"],
        lambda weights: torch.optim.AdamW(weights, 0.01, (0.9, 0.99), weight_decay=0.1),
    ),
    "torch.optim.AdamW": (
        ["model.optimizer=torch.optim.AdamW", "model.lr=0.01", "model.weight_decay=0.1"],
        lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1),
    ),
    "torch.optim.RMSprop": (RMSPROP, lambda weights: torch.optim.RMSprop(weights, 0.01, momentum=0.5)),
}


def plain_loop(config, make_optimizer, windows_in_step):
    """The model after two epochs, the second at half the rate, and each step's loss and norm."""
    module = LanguageModelModule(config)
    model = PlainModel(config.model, len(module.corpus.vocabulary))
    model.load_state_dict(module.model.state_dict())
    weights = [weight for name, weight in model.named_parameters() if "bias_hh" not in name]
    optimizer = make_optimizer(weights)
    windows = list(Streams(module.corpus.ids["train"], 4).windows(6))[:5]
    step_losses = []
    norms = []
    for _ in range(2):
        state = None
        for first in range(0, len(windows), windows_in_step):
            optimizer.zero_grad()
            means = []
            for window in windows[first : first + windows_in_step]:
                loss, state = model(window.inputs, window.targets, state)
                state = [part.detach() for part in state]
                (loss / 4 / windows_in_step).backward()
                means.append(loss.item() / window.targets.numel())
            step_losses.append(sum(means) / len(means))
            norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
            optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    return model, step_losses, norms


@pytest.mark.parametrize("windows_in_step", [1, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.usefixtures("logged")
def test_updates_losses_and_norms_equal_a_plain_loops(name, windows_in_step, text, tmp_path):
    overrides, make_optimizer = OPTIMIZERS[name]
    overrides = [*overrides, "model.clip=1.0", "model.flat_epochs=1", "trainer.limit_train_batches=5"]
    overrides.append(f"trainer.accumulate_grad_batches={windows_in_step}")
    run = train(tmp_path / "run", text, *overrides)
    model, step_losses, norms = plain_loop(
        lm.compose(*arguments(run, text, *overrides)), make_optimizer, windows_in_step
    )

    assert max(norms) > 1, "clipping must take part"
    assert losses(run) == pytest.approx(dict(enumerate(step_losses, 1)), rel=1e-4)
    assert [value for _, value in curve(run, "grad_norm/total")] == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(lm.load(run).model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("optimizer", [[], RMSPROP], ids=["sgd", "RMSprop"])
def test_an_accumulating_run_resumes_bit_for_bit(optimizer, text, tmp_path):
    overrides = [*optimizer, "model.dropout=0.3", "model.average=exponential", "model.schedule=cosine", "logger=csv"]
    overrides += ["trainer.accumulate_grad_batches=2", "trainer.limit_train_batches=7"]
    whole = train(tmp_path / "whole", text, *overrides)
    cut = train(tmp_path / "cut", text, *overrides, "trainer.max_steps=1")
    for steps in (4, 5, "null"):
        train(cut, None, f"resume={cut}", f"trainer.max_steps={steps}")
    assert results(cut)["steps"] == 8
    assert_same_weights(whole, cut)


def test_a_checkpoint_between_the_windows_of_a_step_keeps_their_gradients(text, tmp_path):
    overrides = ["model.dropout=0.3", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=3", "logger=csv"]
    whole = train(tmp_path / "whole", text, *overrides)
    cut = tmp_path / "cut"
    crash = saboteur("Crash", step=2)
    with pytest.raises(RuntimeError, match="sabotage"):
        train(cut, text, *overrides, "checkpoint_minutes=1e-9", *crash)
    train(cut, None, f"resume={cut}", "+callbacks.kill=null", "checkpoint_minutes=5")
    assert_same_weights(whole, cut)


def test_a_replayed_graph_accumulates_as_eager_passes_do(text, tmp_path, monkeypatch):
    replays = []

    class Replayed(GraphedPasses):
        """As a captured graph does, it writes every window's gradients into the same tensors."""

        def __init__(self, model, objective, window, state, before_reading, arena):
            self._model = model
            self._objective = objective
            self._window = window
            self._modules = []
            self._optimizer = None
            self._weights = [weight for weight in model.parameters() if weight.requires_grad]
            self._gradients = [torch.empty_like(weight) for weight in self._weights]

        def is_outdated(self, model, objective):
            return False

        def replay(self, window, state):
            value, loss, state = self._objective(self._model, window, state)
            for kept, gradient in zip(self._gradients, torch.autograd.grad(value, self._weights), strict=True):
                kept.copy_(gradient)
            replays.append(loss)
            return loss, state

    overrides = ["trainer.accumulate_grad_batches=2", "model.epochs=1"]
    eager = train(tmp_path / "eager", text, *overrides)
    monkeypatch.setattr("lm.training.step.runner.RecordedPasses", Replayed)  # which a CPU would take
    monkeypatch.setattr("lm.training.step.runner.choose_plan", lambda *_: Plan(replayed_lengths=[6]))
    replayed = train(tmp_path / "replayed", text, *overrides)
    assert len(replays) == 23, "the last window is shorter, and runs eagerly"
    torch.testing.assert_close(checkpoint(replayed)["state_dict"], checkpoint(eager)["state_dict"])


def test_replayed_gradients_reach_autograd_with_the_scale_that_it_asks_for():
    weight = torch.zeros(2, requires_grad=True)
    graph = SimpleNamespace(_weights=[weight], _gradients=[torch.tensor([8.0, 16.0])], loss_scale=torch.tensor(8.0))
    loss = GraphedPasses.differentiable(graph, torch.tensor(3.0))
    (loss * 8 / 2).backward()  # float16's scaler, and two windows a step
    assert loss == 3 and weight.grad.tolist() == [4.0, 8.0]


def test_a_step_that_the_closure_has_taken_is_not_taken_again():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.full((2,), 0.5)
    optimizer = Optimizer([weight], recipe("model=small"), fused=False)
    optimizer.step(lambda: optimizer.next_rule(optimizer.param_groups[0]))  # as a graph that holds the update does
    assert weight.tolist() == [0, 0]
    optimizer.step()
    assert weight.tolist() == [-0.5, -0.5] and optimizer.param_groups[0]["steps"] == 2


@pytest.mark.usefixtures("logged")
def test_an_optimizer_that_evaluates_the_loss_many_times_learns(text, tmp_path):
    overrides = ["model.optimizer=torch.optim.LBFGS", "model.optimizer_args.max_iter=3", "model.lr=0.1"]
    run = train(tmp_path / "run", text, *overrides, "trainer.max_steps=6")
    assert list(losses(run)) == [1, 2, 3, 4, 5, 6]
    assert losses(run)[6] < losses(run)[1] - 0.05


def test_a_non_finite_gradient_never_reaches_a_torch_optimizers_checkpoint(text, tmp_path):
    run = train(tmp_path / "run", text, *RMSPROP, "trainer.max_steps=3", "logger=csv")
    assert "non-finite" in refusal("train", f"resume={run}", "model.lr=1e37", "trainer.max_steps=20")
    assert checkpoint(run)["global_step"] == 3


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.optimizer=rmsprop", "a class path such as torch.optim.RMSprop"),
        ("model.optimizer=torch.optim.Nothing", "cannot import model.optimizer=torch.optim.Nothing"),
        ("model.optimizer=torch.nn.Linear", "is not a torch optimizer"),
        ("model.optimizer=torch.optim.SparseAdam", "cannot train this model"),
        ("model.optimizer=torch.optim.Adam model.optimizer_args.momentum=1", "unexpected keyword argument 'momentum'"),
        ("model.optimizer=torch.optim.Adam model.optimizer_args.lr=1", "use model.lr"),
        ("model.optimizer_args.momentum=0.9", "name a class such as torch.optim.SGD"),
        ("trainer.accumulate_grad_batches=0", "trainer.accumulate_grad_batches=0 is not valid"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_before_the_folder_is_made(overrides, words, text, tmp_path):
    assert words in refusal("train", *arguments(tmp_path / "run", text, *overrides.split()))
    assert not (tmp_path / "run").exists()
