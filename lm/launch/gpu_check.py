"""Before training on a GPU, checks two steps against `unrolled`: a small case in float32, and the run's own layers."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model import State
from lm.model.layers import RECURRENT
from lm.rnn.backends import loop_choice
from lm.system import hardware
from lm.system.errors import UserError
from lm.training.config import Recipe
from lm.training.initialisation import initial_model
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.step.graphed import GraphedPasses

_TOLERANCE = 1e-3  # in float32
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


def _two_steps(recipe: Recipe, backend: str, device: torch.device, graph: bool, arithmetic: Arithmetic) -> list[Tensor]:
    """Returns the losses, the gradient norms and the final state of two training steps."""
    hardware.set_tf32(arithmetic.tf32)
    torch.manual_seed(0)
    counts = np.ones(_WORDS, np.int64)
    model = initial_model(recipe, counts, backend).to(device)
    objective = Objective(recipe, counts)
    for stack in model.stacks:
        stack.eval()  # zoneout's rate stands in for its mask
    optimizer = Optimizer([p for p in model.parameters() if p.requires_grad], recipe, model.fused)
    state = model.initial_state(recipe.batch_size)
    results = []
    texts = torch.randint(_WORDS, (2, _STEPS, recipe.batch_size)).to(device)
    windows = [Window(ids[:-1], ids[1:]) for ids in texts]
    replay = GraphedPasses(model, objective, windows[0], state, optimizer if model.fused else None) if graph else None

    def passes(window: Window, state: State) -> tuple[Tensor, State]:
        with torch.autocast(device.type, arithmetic.autocast, enabled=arithmetic.autocast is not None):
            if replay is not None:
                return replay(window, state)
            value, loss, state = objective(model, window, state)
        value.backward()
        return loss, state

    for window in windows:
        optimizer.zero_grad()
        loss, state = optimizer.step(functools.partial(passes, window, state))
        assert optimizer.norms is not None
        results += [loss, optimizer.norms]
    return [*results, *state]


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
    _compare(small, backend, device, graph, FLOAT32)
    _compare(own, backend, device, graph, arithmetic)


def _without_own_parts(recipe: Recipe) -> Recipe:
    """Leaves out the user's layers and head, which no backend runs, and which may not take the small case's sizes."""
    layers = [name for name in dict.fromkeys(recipe.layer_names) if name not in recipe.own_parts]
    head = "softmax" if recipe.head in recipe.own_parts else recipe.head
    return dataclasses.replace(recipe, layer=layers or RECURRENT, head=head)


def _compare(recipe: Recipe, backend: str, device: torch.device, graph: bool, arithmetic: Arithmetic) -> None:
    expected = _two_steps(recipe, "unrolled", device, False, FLOAT32)
    for replayed in [False, True] if graph else [False]:
        for got, want in zip(_two_steps(recipe, backend, device, replayed, arithmetic), expected, strict=True):
            error = relative_error(got, want)
            if not error < arithmetic.tolerance:  # so that NaN fails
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
