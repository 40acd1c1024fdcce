"""Calls a one-step module, and checks what it returns."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lm.rnn.definition import RECURRENT_MATRIX, ModuleCell, Tensors
from lm.rnn.masks import drop_weights
from lm.system.errors import CellError


def check_weight_drop(cell: ModuleCell, inputs: int, hidden: int) -> None:
    if not cell.has_recurrent_matrix(inputs, hidden):
        raise CellError(f"{cell.name} has no parameter {RECURRENT_MATRIX} to drop; give it one, or use weight_drop=0")


def step_function(cell: ModuleCell, module: nn.Module, weight_drop: float) -> Callable[[Tensor, Tensors], Tensors]:
    """Returns a function that runs one step of the module and checks the new states.

    The function serves one call of a layer: all its steps share one weight-drop mask for the recurrent matrix.
    """
    dropped = {}
    if weight_drop:
        dropped[RECURRENT_MATRIX] = drop_weights(module.get_parameter(RECURRENT_MATRIX), weight_drop)

    def step(x: Tensor, state: Tensors) -> Tensors:
        new = torch.func.functional_call(module, dropped, (x, state)) if dropped else module(x, state)
        new = (new,) if isinstance(new, Tensor) else new
        if not _is_like(new, state):
            raise _wrong_states(cell, module, state)
        return tuple(new)

    return step


def _is_like(new: object, state: Tensors) -> bool:
    if not isinstance(new, tuple | list) or len(new) != len(state):
        return False
    return all(isinstance(part, Tensor) and part.shape == old.shape for part, old in zip(new, state, strict=True))


def _wrong_states(cell: ModuleCell, module: nn.Module, state: Tensors) -> CellError:
    code = inspect.unwrap(type(module).forward).__code__
    return CellError(
        f"{code.co_filename}, line {code.co_firstlineno}: {cell.name} must return {len(state)} new states of shape "
        f"{tuple(state[0].shape)}; mend its forward, or set its class attribute `states`"
    )
