"""Before training on a GPU, checks a small case against `unrolled`, eagerly and through a graph."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model import State
from lm.system import hardware
from lm.system.errors import UserError
from lm.training.config import Recipe
from lm.training.graph import GraphedPasses
from lm.training.initialisation import initial_model
from lm.training.objective import Objective
from lm.training.optimizer import Optimizer

_TOLERANCE = 1e-3
_NO_RANDOMNESS = {
    **dict.fromkeys(("input_dropout", "hidden_dropout", "output_dropout", "word_dropout", "weight_drop"), 0.0),
    "sampled_words": 0,
}


def _two_steps(recipe: Recipe, backend: str, device: torch.device, graph: bool) -> list[Tensor]:
    """The losses, the gradient norms and the final state of two training steps."""
    torch.manual_seed(0)
    counts = np.ones(53, np.int64)
    model = initial_model(recipe, counts, backend).to(device)
    objective = Objective(recipe, counts)
    for stack in model.stacks:
        stack.eval()  # zoneout's rate stands in for its mask
    optimizer = Optimizer([p for p in model.parameters() if p.requires_grad], recipe, model.fused)
    state = model.initial_state(3)
    results = []
    windows = [Window(ids[:-1], ids[1:]) for ids in torch.randint(len(counts), (2, 8, 3)).to(device)]
    replay = GraphedPasses(model, objective, windows[0], state, optimizer if model.fused else None) if graph else None

    def passes(window: Window, state: State) -> tuple[Tensor, State]:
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
    return float((got - want).norm() / want.norm())


def check_backend(recipe: Recipe, backend: str, device: torch.device, graph: bool) -> None:
    """Reseeds the random generators and turns TF32 off."""
    changes = _NO_RANDOMNESS | {"hidden_size": 33, "embedding_size": 17, "num_layers": 2, "init_range": 0.3}
    small = dataclasses.replace(recipe, **changes, optimizer="sgd", optimizer_args={}, lr=0.5, clip=1.0)  # type: ignore[arg-type]
    hardware.set_tf32(False)
    expected = _two_steps(small, "unrolled", device, graph=False)
    for replayed in [False, True] if graph else [False]:
        for got, want in zip(_two_steps(small, backend, device, replayed), expected, strict=True):
            error = relative_error(got, want)
            if not error < _TOLERANCE:  # so that NaN fails
                raise _refusal(backend, device, replayed, error)


def _refusal(backend: str, device: torch.device, replayed: bool, error: float) -> UserError:
    where = hardware.describe(device)
    cure = "backend=cudnn" if backend == "fused" else "backend=unrolled"
    if replayed:
        where += " in a CUDA graph"
        cure = "cuda_graph=false"
    return UserError(
        f"backend={backend} differs from unrolled by {error:.1e} on {where}; "
        f"use {cure}, and report the output of `python -m lm selfcheck`"
    )
