"""Calls a cell's function on symbols, to learn its equations."""

from __future__ import annotations

import dis
import functools
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from lm.rnn.equations.equations import MOST_OPERATIONS, Equations, Signature, Value
from lm.rnn.equations.operations import CLAMPS, COMPARISONS, OPERATIONS
from lm.rnn.equations.symbols import Recorder, Symbol
from lm.system.errors import CellError, first_line

_ALLOWED = (
    "+ - * /, numbers, comparisons, and torch's sigmoid, tanh, relu, exp, log, sqrt, abs, minimum, maximum, clamp, "
    "where, softplus, logsigmoid and silu"
)
_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "log_sigmoid": "logsigmoid",
    "special_expit": "sigmoid",
    "min": "minimum",
    "max": "maximum",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
}
_TENSOR_KEYWORDS = ("condition", "input", "other")  # in the order of torch's arguments
_DEFAULT_KEYWORDS = {"inplace": False, "alpha": 1, "beta": 1, "threshold": 20, "rounding_mode": None}
# Traceback frames in these folders are not the user's code.
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)


class _Refusal(Exception):
    """An error in a traced cell. The message says what the cell does wrong, and `trace` adds the file and line."""


def _unsupported(what: str) -> _Refusal:
    return _Refusal(f"{what} is not supported; a cell may use {_ALLOWED}; for more, write a one-step module")


def _refusing(message: str) -> Callable[..., Any]:
    def refuse(*arguments: object) -> NoReturn:
        raise _Refusal(message)

    return refuse


class _Traced(Symbol):
    """A symbol that the user's function gets in place of a tensor."""

    __array_ufunc__ = None  # so that NumPy's numbers leave their arithmetic to this class

    __bool__ = _refusing("the cell branches on a tensor; use torch.where, torch.minimum or torch.maximum")
    __float__ = __int__ = __index__ = _refusing("the cell turns a tensor into a number; use torch's functions")
    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refusing("the cell changes a tensor in place; write a = a + b")
    __pow__ = __rpow__ = _refusing("** is not supported; use a * a, torch.sqrt, or torch.exp and torch.log")
    __and__ = __or__ = __xor__ = __invert__ = _refusing("& | ^ and ~ are not supported; nest torch.where")
    __matmul__ = __rmatmul__ = _refusing("@ is not supported, as units cannot be mixed; write a one-step module")
    __getitem__ = __setitem__ = __len__ = _refusing("a tensor cannot be indexed or counted; write a one-step module")
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = _refusing(str(_unsupported("% or //")))

    def __abs__(self) -> Self:
        return self.record("abs", self)

    def __pos__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Callable[..., _Traced]:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name}")
        if name == "where":
            return lambda condition, other: self.call(name, condition, self, other)
        if _SYNONYMS.get(name, name) not in OPERATIONS:
            raise _unsupported(f".{name}")
        return functools.partial(self.call, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> _Traced:
        kwargs = kwargs or {}
        for argument in [*args, *kwargs.values()]:
            if isinstance(argument, _Traced):
                return argument.call(function.__name__, *args, **kwargs)
        raise _unsupported(function.__name__)  # the function takes a list of tensors

    def call(self, name: str, *args: Any, **keywords: Any) -> _Traced:
        """Records the torch function or method of this name."""
        operation = name.removeprefix("__").removesuffix("__")
        operation = _SYNONYMS.get(operation, operation)
        if operation not in OPERATIONS:
            raise _unsupported(name)
        arguments = [*args, *(keywords.pop(key) for key in _TENSOR_KEYWORDS if key in keywords)]
        if operation == "softplus":  # nn.Softplus gives these by position
            keywords |= dict(zip(("beta", "threshold"), arguments[1:], strict=False))
            arguments = arguments[:1]
        if operation in CLAMPS:
            operation, arguments = _clamp_form(operation, arguments, keywords)
        for key, value in keywords.items():
            if key not in _DEFAULT_KEYWORDS or value != _DEFAULT_KEYWORDS[key]:
                raise _unsupported(f"{name} with {key}=")
        is_reduction = name in ("min", "max") and isinstance(arguments[-1], int)
        if is_reduction or len(arguments) != OPERATIONS[operation].operands:
            raise _unsupported(f"{name} with these arguments")
        return self.record(operation, *arguments)

    def record(self, operation: str, *arguments: Any) -> Self:
        if len(self.recorder.steps) >= MOST_OPERATIONS:
            raise _Refusal(f"the cell has over {MOST_OPERATIONS} operations; write a one-step module")
        if not torch.is_grad_enabled():
            raise _unsupported("stopping a gradient")
        operands = [argument if isinstance(argument, _Traced) else _number(argument) for argument in arguments]
        if operation in ("add", "mul") and not all(map(_is_comparison, operands)):
            operands = [self.record("where", a, 1, 0) if _is_comparison(a) else a for a in operands]
        for position, operand in enumerate(operands):
            is_condition = operation == "where" and position == 0
            if is_condition and not _is_comparison(operand):
                raise _Refusal("torch.where takes a comparison first")
            if _is_comparison(operand) and not is_condition:
                raise _Refusal(f"a comparison cannot be given to {operation}; use torch.where")
        return super().record(operation, *operands)


def _clamp_form(operation: str, arguments: list[Any], keywords: dict[str, Any]) -> tuple[str, list[Any]]:
    """Returns the clamp operation for the given bounds, and its operands. Takes min and max out of `keywords`."""
    names = ("max",) if operation == "clamp_max" else ("min", "max")
    value, *positional = arguments
    bounds = dict(zip(names, positional, strict=False))
    bounds |= {name: keywords.pop(name) for name in names if name in keywords}
    given = [name for name in names if bounds.get(name) is not None]
    if any(isinstance(operand, Tensor) for operand in [value, *bounds.values()]):
        raise _Refusal("clamp is given a tensor from outside the cell; give a number")
    if len({isinstance(bounds[name], _Traced) for name in given}) != 1:
        raise _Refusal("clamp takes one bound, two numbers or two tensors")
    operation = "clamp" if len(given) == 2 else f"clamp_{given[0]}"
    return operation, [value, *(bounds[name] for name in given)]


def _number(value: object) -> float:
    if isinstance(value, Tensor):
        if value.dim() or value.requires_grad:
            raise _Refusal("the cell uses a tensor from outside; use a number, or vectors= for what is learned")
        value = value.item()
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise _Refusal(f"expected a tensor or a number, got {type(value).__name__}")
    return float(value)


def _is_comparison(argument: object) -> bool:
    if not isinstance(argument, _Traced) or not isinstance(argument.operand, Value) or argument.operand.kind != "t":
        return False
    return argument.recorder.steps[argument.operand.number].operation in COMPARISONS


def trace(function: Callable[..., Any], signature: Signature) -> Equations:
    """Returns the equations of a cell's function, or raises a `CellError` that names the line at fault."""
    if not inspect.isfunction(function):
        raise CellError(f"define_cell takes a function, not a {type(function).__name__}; write one with def")
    recorder = Recorder()
    arguments = [tuple(_Traced(recorder, value) for value in values) for values in signature.arguments().values()]
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise CellError(f"{_place_of(function)}: a cell takes the four arguments (x, r, state, v)") from None
    try:
        with torch.enable_grad():
            returned = function(*arguments)
    except _Refusal as refusal:
        raise CellError(f"{_place_of_error(refusal, function)}: {refusal}") from None
    except Exception as error:
        cause = first_line(error)
        if "invalid combination of arguments" in cause:
            cause = f"{cause.partition(' - ')[0]} (to bound a tensor by a number, use clamp)"
        lengths = ", ".join(f"{len(values)} in {kind}" for kind, values in signature.arguments().items())
        raise CellError(f"{_place_of_error(error, function)}: {cause}; the cell gets tuples of {lengths}") from error
    try:
        equations = Equations(signature, tuple(recorder.steps), _new_states(returned, signature.states))
    except _Refusal as refusal:
        raise CellError(f"{_place_of(function, _last_return(function))}: {refusal}") from None
    is_built_in = str(function.__module__).startswith("lm.rnn.")  # checking those would load code in every process
    if not is_built_in and not _computes_the_same(function, equations):
        raise CellError(
            f"{_place_of(function)}: the cell gives other results on tensors than when it is traced; "
            "it must not draw random numbers, keep a state of its own or ask for its arguments' type"
        )
    return equations


def _computes_the_same(function: Callable[..., Any], equations: Equations) -> bool:
    generator = torch.Generator().manual_seed(0)
    arguments = [
        tuple(torch.randn(2, 8, generator=generator, dtype=torch.float32, device="cpu") for _ in values)
        for values in equations.signature.arguments().values()
    ]
    found = function(*arguments)
    states = [found] if isinstance(found, Tensor) else found
    pairs = zip(states, equations.evaluate(*arguments), strict=True)
    return all(torch.allclose(a.float(), b, rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in pairs)


def _new_states(returned: object, count: int) -> tuple[Value, ...]:
    states = [returned] if isinstance(returned, _Traced) else returned
    if not isinstance(states, tuple | list):
        raise _Refusal(f"the cell returns {type(returned).__name__}; return a tuple of its {count} new states")
    if len(states) != count:
        raise _Refusal(f"the cell has states={count} but returns {len(states)}; return each new state, h first")
    values = []
    for state in states:
        if not isinstance(state, _Traced) or not isinstance(state.operand, Value) or _is_comparison(state):
            raise _Refusal("the cell returns a state that is not a tensor of numbers; compute each from its arguments")
        values.append(state.operand)
    return tuple(values)


def _place_of(function: Callable[..., Any], line: int | None = None) -> str:
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}, line {line or code.co_firstlineno}"


def _place_of_error(error: Exception, function: Callable[..., Any]) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f"{frame.filename}, line {frame.lineno}"
    return _place_of(function)


def _last_return(function: Callable[..., Any]) -> int | None:
    line = None
    for instruction in dis.get_instructions(inspect.unwrap(function)):
        if instruction.opname.startswith("RETURN") and instruction.positions is not None:
            line = instruction.positions.lineno
    return line
