"""Records tensor operations and kernel calls on a CPU, to repeat them without the Python that chose them.

A recording does for a CPU what a CUDA graph does for a GPU: each repeat reads and writes the very tensors that were
recorded.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lm.kernels.arena import Arena

Action = Callable[[], object]

_aten = torch.ops.aten
# These operators only allocate or alias memory, though their schemas do not say so.
_ALIASES = (_aten.resize_, _aten._unsafe_view, _aten._sparse_coo_tensor_with_dims_and_tensors)
_WITHOUT_WORK = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, *_ALIASES)
_FILLS = {_aten.new_zeros: 0, _aten.new_ones: 1, _aten.ones_like: 1}  # their `out=` forms would allocate and copy
_TAKEN_FROM_OUT = ("dtype", "layout", "device", "pin_memory")


class _Current(threading.local):
    recording: "Recording | None" = None


_current = _Current()


class Recording(TorchDispatchMode):
    """A context manager that records the work of its block. The block runs as usual, and `repeat` does it again."""

    def __init__(self, arena: Arena | None = None) -> None:
        """Takes an optional `arena` for the block's tensors. They then stay valid only until another recording runs."""
        super().__init__()
        self.arena = arena
        self.actions: list[Action] = []

    def __enter__(self) -> "Recording":
        _current.recording = self
        if self.arena is not None:
            self.arena.start_again()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _current.recording = None
        super().__exit__(*exception)

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        is_new = not (operator.is_view or operator._schema.is_mutable or operator.overloadpacket in _ALIASES)
        if self.arena is not None and is_new and isinstance(result, Tensor):
            result = self.arena.moved(result)
        if not operator.is_view and operator.overloadpacket not in _WITHOUT_WORK:
            self.actions.append(_action(operator, args, kwargs, result))
        return result

    def repeat(self) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for action in self.actions:
                action()


def is_active() -> bool:
    return _current.recording is not None


def has_arena() -> bool:
    return _current.recording is not None and _current.recording.arena is not None


def perform(action: Action) -> None:
    """Runs the action now, and again at each repeat of the active recording, if there is one.

    Use it for kernel calls, and for Python code that reads the values of tensors.
    """
    recording = _current.recording
    if recording is None:
        action()
        return
    _current.recording = None  # the kernels that the action calls are part of it
    try:
        with _disable_current_modes():
            action()
    finally:
        _current.recording = recording
    recording.actions.append(action)


def _action(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Action:
    """Returns an action that runs the operator again and writes the new result into the recorded one."""
    compute = functools.partial(operator, *args, **kwargs)
    if operator._schema.is_mutable:
        return compute
    if isinstance(result, tuple | list):
        return functools.partial(_copy_each, compute, result)
    if not isinstance(result, Tensor):
        return functools.partial(_check_unchanged, compute, result)
    if operator.overloadpacket in _FILLS:
        return functools.partial(result.fill_, _FILLS[operator.overloadpacket])
    if operator is _aten.add.Tensor and result.is_sparse and not kwargs:
        a, b = args
        if _is_concatenation(a, b, result):
            return functools.partial(_concatenate, a, b, result)
    if operator is _aten.clone.default:
        return functools.partial(result.copy_, args[0])
    writing = _writing_form(operator)
    if writing is None:
        return lambda: result.copy_(compute())
    others = {name: value for name, value in kwargs.items() if name not in _TAKEN_FROM_OUT}
    return functools.partial(writing, *args, **others, out=result)


def _is_concatenation(a: Tensor, b: Tensor, total: Tensor) -> bool:
    """Returns whether torch added the sparse tensors a and b by concatenating them.

    A repeat then concatenates them into `total`, since torch's own addition allocates anew each time.
    """
    has_gaps = not (a._values().is_contiguous() and b._values().is_contiguous())
    return has_gaps and torch.equal(total._indices(), torch.cat([a._indices(), b._indices()], dim=1))


def _concatenate(a: Tensor, b: Tensor, total: Tensor) -> None:
    torch.cat([a._indices(), b._indices()], dim=1, out=total._indices())
    torch.cat([a._values(), b._values()], out=total._values())


def _copy_each(compute: functools.partial[Any], recorded: Sequence[object]) -> None:
    for old, new in zip(recorded, compute(), strict=True):
        if isinstance(old, Tensor):
            old.copy_(new)


def _check_unchanged(compute: functools.partial[Any], recorded: object) -> None:
    if compute() != recorded:
        raise RuntimeError(f"{compute.func} gave Python a value that has changed since it was recorded")


@functools.cache
def _writing_form(operator: OpOverload) -> OpOverload | None:
    """Returns the operator's overload that takes the same arguments and `out=`, or None if it has none."""
    wanted = _described(operator._schema.arguments)
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        *arguments, last = overload._schema.arguments
        if last.name == "out" and _described(arguments) == wanted:
            return overload
    return None


def _described(arguments: Sequence[torch.Argument]) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in arguments if argument.name not in _TAKEN_FROM_OUT]
