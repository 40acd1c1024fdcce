"""Before training on a GPU, checks two steps against `unrolled` on the CPU.

It checks a small model in float32, and then a model with the run's own layer sizes and precision.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.model.layers import RECURRENT
from lm.rnn.backends import loop_choice
from lm.system import hardware
from lm.system.errors import UserError
from lm.training.config import Recipe
from lm.training.initialisation import initial_model
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.step.graphed import GraphedPasses
from lm.training.weights import trainable_weights

_TOLERANCE = 1e-3  # in float32
# In a large model, rounding moves some values across a point where the cell is not differentiable. Each of those
# changes a gradient, so gradients need a loose tolerance.
_TOLERANCE_OF_A_LARGE_GRADIENT = 0.25
_LEAST_SHARE = 0.01  # A weight's gradient error is relative to at least this share of the total gradient norm.
_WORDS = 53
_STEPS = 8
_PLAIN_TRAINING: dict[str, Any] = {
    **dict.fromkeys(("input_dropout", "hidden_dropout", "output_dropout", "word_dropout", "weight_drop"), 0.0),
    "sampled_words": 0,
    "optimizer": "sgd",
    "optimizer_args": {},
    "clip": 1.0,
}


class Arithmetic(NamedTuple):
    """Says how matrix products are rounded."""

    autocast: torch.dtype | None = None
    tf32: bool = False

    @property
    def tolerance(self) -> float:
        if self.autocast is None and not self.tf32:
            return _TOLERANCE
        return loop_choice.error_allowed(self.autocast or torch.float32)

    def __str__(self) -> str:
        if self.autocast is not None:
            return str(self.autocast).removeprefix("torch.")
        return "TF32" if self.tf32 else "float32"


FLOAT32 = Arithmetic()


class _Outcome(NamedTuple):
    figures: list[Tensor]  # the losses, the gradients' norms and the final state
    gradients: list[list[Tensor]]  # of each weight, at each step


class _GraphWithGradients(GraphedPasses):
    """Keeps the gradients for the check. A CUDA graph that includes the optimizer's step would discard them."""

    def _passes(self) -> Sequence[Tensor]:
        self.gradients = super()._passes()
        return self.gradients


@torch.no_grad()
def _drawn_model(recipe: Recipe, counts: np.ndarray, backend: str) -> LanguageModel:
    """Builds a model with noise added to its constant weights. A zero matrix would block the gradients below it."""
    model = initial_model(recipe, counts, backend)
    assert recipe.init_range is not None
    for weight in trainable_weights(model):
        if weight.min() == weight.max():
            weight.clamp_(-1, 1).add_(torch.empty_like(weight).uniform_(-recipe.init_range, recipe.init_range))
    return model


def _two_steps(recipe: Recipe, backend: str, device: torch.device, graph: bool, arithmetic: Arithmetic) -> _Outcome:
    hardware.set_tf32(arithmetic.tf32)
    torch.manual_seed(0)
    counts = np.ones(_WORDS, np.int64)
    model = _drawn_model(recipe, counts, backend).to(device)
    objective = Objective(recipe, counts)
    for stack in model.stacks:
        stack.eval()  # zoneout's rate stands in for its mask
    weights = trainable_weights(model)
    optimizer = Optimizer(weights, recipe, model.fused)
    state = model.initial_state(recipe.batch_size)
    outcome = _Outcome([], [])
    # The ids are skewed so that words repeat, which exercises a pointer head.
    texts = torch.rand(2, _STEPS, recipe.batch_size).pow(3).mul(_WORDS).long()
    windows = [Window(ids[:-1], ids[1:]) for ids in texts.to(device)]
    replay = None
    if graph:
        replay = _GraphWithGradients(model, objective, windows[0], state, optimizer if model.fused else None)

    def passes(window: Window, state: State) -> tuple[Tensor, State]:
        with torch.autocast(device.type, arithmetic.autocast, enabled=arithmetic.autocast is not None):
            if replay is not None:
                loss, state = replay(window, state)
                gradients = replay.gradients
            else:
                value, loss, state = objective(model, window, state)
        if replay is None:
            value.backward()
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        outcome.gradients.append([gradient.to("cpu", copy=True) for gradient in gradients])
        return loss, state

    for window in windows:
        optimizer.zero_grad()
        loss, state = optimizer.step(functools.partial(passes, window, state))
        assert optimizer.norms is not None
        outcome.figures.extend([loss.cpu(), optimizer.norms.cpu()])
    outcome.figures.extend(part.cpu() for part in state)
    return outcome


def _gradient_errors(found: _Outcome, expected: _Outcome) -> Iterator[float]:
    for gradients, wanted in zip(found.gradients, expected.gradients, strict=True):
        least = _LEAST_SHARE * math.hypot(*(float(each.norm()) for each in wanted))
        for got, want in zip(gradients, wanted, strict=True):
            size = max(float(want.norm()), 1e-30)
            yield relative_error(got, want) * size / max(size, least)


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def check_backend(
    recipe: Recipe, backend: str, device: torch.device, graph: bool, arithmetic: Arithmetic = FLOAT32
) -> None:
    """Refuses a backend that is wrong here. It reseeds the random generators, and leaves TF32 as `arithmetic` has it.

    The small case can be judged closely. The second has the run's widths, batch and precision, which decide the time
    loop, so it takes the loop that the run will take. `recipe.batch_size` is this device's share.
    """
    recipe = _without_own_parts(recipe)
    small = dataclasses.replace(
        recipe, **_PLAIN_TRAINING, hidden_size=33, embedding_size=17, num_layers=2, batch_size=3, init_range=0.3, lr=0.5
    )
    own = dataclasses.replace(
        recipe,
        **_PLAIN_TRAINING,
        num_layers=min(recipe.num_layers, 2),
        lr=0.001,  # a long step would magnify the rounding at a cell's kinks
        init_range=math.sqrt(3 / max(recipe.hidden_size, recipe.input_width, 33)),  # rounding errors then do not grow
    )
    _compare(small, backend, device, graph, FLOAT32, _TOLERANCE)
    _compare(own, backend, device, graph, arithmetic, _TOLERANCE_OF_A_LARGE_GRADIENT)


def _without_own_parts(recipe: Recipe) -> Recipe:
    """Leaves out the user's layers and head, which no backend runs, and which may not take the small case's sizes."""
    layers = [name for name in dict.fromkeys(recipe.layer_names) if name not in recipe.own_parts]
    head = "softmax" if recipe.head in recipe.own_parts else recipe.head
    return dataclasses.replace(recipe, layer=layers or RECURRENT, head=head)


def _compare(
    recipe: Recipe, backend: str, device: torch.device, graph: bool, arithmetic: Arithmetic, gradient_tolerance: float
) -> None:
    expected = _two_steps(recipe, "unrolled", torch.device("cpu"), False, FLOAT32)
    for replayed in [False, True] if graph else [False]:
        found = _two_steps(recipe, backend, device, replayed, arithmetic)
        pairs = zip(found.figures, expected.figures, strict=True)
        judged = [(relative_error(got, want), arithmetic.tolerance) for got, want in pairs]
        judged += [(error, gradient_tolerance) for error in _gradient_errors(found, expected)]
        for error, tolerance in judged:
            if not error < tolerance:  # so that NaN fails
                raise _refusal(backend, device, replayed, arithmetic, error)


def _refusal(backend: str, device: torch.device, replayed: bool, arithmetic: Arithmetic, error: float) -> UserError:
    where = f"{hardware.describe(device)} in {arithmetic}"
    cure = "backend=cudnn" if backend == "fused" else "backend=unrolled"
    if replayed:
        where += " in a CUDA graph"
        cure = "cuda_graph=false"
    elif backend == "unrolled":
        cure = "trainer.precision=32-true and tf32=false"
    return UserError(
        f"backend={backend} differs from unrolled by {error:.1e} on {where}; "
        f"use {cure}, and report the output of `python -m lm selfcheck`"
    )
