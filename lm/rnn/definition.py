"""The two kinds of cell: equations, from which `fused` generates its code, and one-step modules."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lm.kernels.cell import CellKernel
from lm.rnn.equations import source, storage
from lm.rnn.equations.equations import Equations, Signature, Tensors
from lm.rnn.equations.tracing import trace
from lm.system.errors import CellError

# (x, r, state, v) -> the new states
CellFunction = Callable[[Tensors, Tensors, Tensors, Tensors], Tensor | Sequence[Tensor]]
# Fills the learned vectors [vectors, hidden] in place, or returns their values.
VectorInit = Callable[[Tensor], object]

RECURRENT_MATRIX = "weight_hh"  # the recurrent matrix's attribute name in a one-step module


class DefinedCell:
    """A cell given by equations, as `define_cell` makes it.

    If there is no function, as after loading, the cell evaluates its equations instead.
    """

    def __init__(
        self,
        name: str,
        equations: Equations,
        function: CellFunction | None = None,
        torch_mode: str | None = None,
        init: VectorInit | None = None,
    ) -> None:
        self.name = name
        self.init = init  # it is not saved, since a saved model has its values
        self.equations = equations
        self.function = function or equations.evaluate
        if equations.chooses_between_numbers:
            self.function = equations.evaluate
        self.torch_mode = torch_mode  # the mode of `torch.nn.RNNBase` that has these equations
        self.gates = equations.signature.gates
        self.states = equations.signature.states
        self.vectors = equations.signature.vectors
        self.recurrent = equations.signature.recurrent
        self.forget_gate = equations.signature.forget_gate
        self.reads_h = equations.reads_h
        self.json = json.dumps(storage.to_data(equations))  # for operators, which take only plain values

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
        """Computes one step in plain tensor operations, and returns the new states."""
        new = self.function(x, r, state, v)
        return (new,) if isinstance(new, Tensor) else tuple(new)

    def source(self) -> str:
        """Returns the C++ that the `fused` backend compiles, for a CPU and for a GPU."""
        return kernel_of(self.json).source

    def has_recurrent_matrix(self, inputs: int, hidden: int) -> bool:
        return self.recurrent

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the cell as its equations.

        Pickle cannot find the function, because `define_cell` has bound the function's name to this object.
        """
        return cell_from_json, (self.json, self.name, self.torch_mode)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DefinedCell) and (self.name, self.json) == (other.name, other.json)

    def __hash__(self) -> int:
        return hash(self.json)

    def __deepcopy__(self, memo: object) -> DefinedCell:
        return self

    def __repr__(self) -> str:
        return f"<cell {self.name}>"


class ModuleCell:
    """A cell given by a module class, which is built as `Module(inputs, hidden)` and called as `module(x, state)`."""

    torch_mode = None
    forget_gate = None
    reads_h = True  # assumed, since a module's code is not traced

    def __init__(self, name: str, module_class: type[nn.Module]) -> None:
        self.name = name
        self.module_class = module_class
        self.states: int = getattr(module_class, "states", 2)
        if type(self.states) is not int or self.states < 1:
            raise CellError(f"{name}.states must be a whole number of 1 or more, not {self.states!r}")

    def build(self, inputs: int, hidden: int) -> nn.Module:
        try:
            inspect.signature(self.module_class).bind(inputs, hidden)
        except TypeError as error:
            raise CellError(f"{self.name} must take (input_size, hidden_size), but: {error}") from None
        module = self.module_class(inputs, hidden)
        if not list(module.parameters()):
            raise CellError(f"{self.name} has no parameters; keep its weights as attributes of the module")
        return module

    def has_recurrent_matrix(self, inputs: int, hidden: int) -> bool:
        with torch.device("meta"):
            module = self.build(inputs, hidden)
        return isinstance(getattr(module, RECURRENT_MATRIX, None), Tensor)

    def __repr__(self) -> str:
        return f"<cell {self.name}>"


AnyCell = DefinedCell | ModuleCell


def define_cell(
    gates: int,
    states: int = 1,
    vectors: int = 0,
    recurrent: bool = True,
    forget_gate: int | None = None,
    *,
    init: VectorInit | None = None,
    torch_mode: str | None = None,
) -> Callable[[CellFunction], DefinedCell]:
    """Makes a cell of a function `(x, r, state, v)` that returns the new states, h first.

    Its four arguments are tuples of [batch, hidden] tensors. `x` has each gate's `W_ih x + b_ih`, and `r` each gate's
    `W_hh h + b_hh`. `r` is empty unless the cell is `recurrent`. `state` has the old states, and `v` the learned
    vectors. `init` sets the vectors' first values, which are otherwise zero. `torch_mode` is for the built-in cells.
    """
    if callable(gates):
        raise CellError("define_cell needs the cell's sizes; write @define_cell(gates=4, states=2)")
    try:
        signature = Signature(gates, states, vectors, recurrent, forget_gate)
    except ValueError as error:
        raise CellError(f"define_cell: {error}") from None
    if init is not None and not (callable(init) and vectors):
        raise CellError("define_cell: init is a function that fills the learned vectors; give one, and vectors=N")

    def define(function: CellFunction) -> DefinedCell:
        equations = trace(function, signature)
        return DefinedCell(function.__name__, equations, function, torch_mode, init)

    return define


@functools.cache
def cell_from_json(text: str, name: str = "saved", torch_mode: str | None = None) -> DefinedCell:
    return DefinedCell(name, storage.from_data(json.loads(text)), torch_mode=torch_mode)


@functools.cache
def kernel_of(text: str) -> CellKernel:
    return source.generate(cell_from_json(text).equations)
