"""One step of a cell, as a list of operations."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lm.rnn.equations.operations import OPERATIONS

MOST_GATES = 6
MOST_STATES = 4
MOST_VECTORS = 4
MOST_OPERATIONS = 500

Tensors = tuple[Tensor, ...]


class Value(NamedTuple):
    """A reference to entry `number` of the argument x, r, state or v, or (kind t) to the result of step `number`."""

    kind: str
    number: int


Operand = Value | float

H = Value("state", 0)


class Step(NamedTuple):
    operation: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Signature:
    """The sizes and options that a cell declares. docs/reference/cells.md explains the fields."""

    gates: int
    states: int
    vectors: int
    recurrent: bool
    forget_gate: int | None

    def __post_init__(self) -> None:
        _check_range("gates", self.gates, 1, MOST_GATES)
        _check_range("states", self.states, 1, MOST_STATES)
        _check_range("vectors", self.vectors, 0, MOST_VECTORS)
        if not isinstance(self.recurrent, bool):
            raise ValueError(f"recurrent: expected True or False, got {self.recurrent!r}")
        if self.forget_gate is not None:
            _check_range("forget_gate", self.forget_gate, 0, self.gates - 1)

    def arguments(self) -> dict[str, list[Value]]:
        """Returns the values of x, r, state and v, in the order in which a cell's function takes them."""
        counts = {"x": self.gates, "r": self.gates if self.recurrent else 0, "state": self.states, "v": self.vectors}
        return {kind: [Value(kind, number) for number in range(count)] for kind, count in counts.items()}


def _check_range(name: str, value: object, lowest: int, highest: int) -> None:
    if type(value) is not int or not lowest <= value <= highest:
        raise ValueError(f"{name}: expected a whole number from {lowest} to {highest}, got {value!r}")


@dataclass(frozen=True)
class Equations:
    signature: Signature
    steps: tuple[Step, ...]
    results: tuple[Value, ...]  # the new states

    @property
    def reads_h(self) -> bool:
        """Whether the cell reads h other than through the recurrent matrix."""
        return H in values_behind(self.results, self.steps)

    @property
    def chooses_between_numbers(self) -> bool:
        """Whether any `where` in the cell chooses between two plain numbers.

        For such a choice torch gives float32, whatever the layer's dtype. `evaluate` gives the layer's dtype.
        """
        choices = [step.operands[1:] for step in self.steps if step.operation == "where"]
        return any(not isinstance(a, Value) and not isinstance(b, Value) for a, b in choices)

    def evaluate(self, x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
        """Computes the new states from the recorded steps, in place of the function that was traced."""
        computed: list[Tensor] = []
        tensors: dict[str, Sequence[Tensor]] = {"x": x, "r": r, "state": state, "v": v, "t": computed}
        for operation, operands in self.steps:
            arguments: list[Tensor | float] = []
            for operand in operands:
                if isinstance(operand, Value):
                    arguments.append(tensors[operand.kind][operand.number])
                elif operation in ("minimum", "maximum", "where"):  # these would refuse or round a number
                    arguments.append(state[0].new_full((), operand))
                else:
                    arguments.append(operand)
            computed.append(OPERATIONS[operation].compute(*arguments))
        return tuple(tensors[result.kind][result.number] for result in self.results)


def values_behind(wanted: Iterable[Operand], steps: Sequence[Step], given: Collection[Value] = ()) -> set[Value]:
    """Returns the wanted values and all that they are computed from, as far back as those that are `given`."""
    found = {operand for operand in wanted if isinstance(operand, Value)}
    for number in reversed(range(len(steps))):
        value = Value("t", number)
        if value in found and value not in given:
            found.update(operand for operand in steps[number].operands if isinstance(operand, Value))
    return found
