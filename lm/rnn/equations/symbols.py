"""Stand-ins for tensors, whose arithmetic is recorded and not done."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from lm.rnn.equations.equations import Operand, Step, Value


class Recorder:
    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)
        self._results = {step: Value("t", number) for number, step in enumerate(self.steps)}

    def record(self, step: Step) -> Value:
        """Records a step and returns its result. A step that was recorded before returns its earlier result."""
        if step not in self._results:
            self._results[step] = Value("t", len(self.steps))
            self.steps.append(step)
        return self._results[step]


class Symbol:
    def __init__(self, recorder: Recorder, operand: Operand) -> None:
        self.recorder = recorder
        self.operand = operand

    def record(self, operation: str, *arguments: Symbol | float) -> Self:
        operands = tuple(a.operand if isinstance(a, Symbol) else float(a) for a in arguments)
        return type(self)(self.recorder, self.recorder.record(Step(operation, operands)))

    def __add__(self, other: Symbol | float) -> Self:
        return self.record("add", self, other)

    def __radd__(self, other: float) -> Self:
        return self.record("add", other, self)

    def __sub__(self, other: Symbol | float) -> Self:
        return self.record("sub", self, other)

    def __rsub__(self, other: float) -> Self:
        return self.record("sub", other, self)

    def __mul__(self, other: Symbol | float) -> Self:
        return self.record("mul", self, other)

    def __rmul__(self, other: float) -> Self:
        return self.record("mul", other, self)

    def __truediv__(self, other: Symbol | float) -> Self:
        return self.record("div", self, other)

    def __rtruediv__(self, other: float) -> Self:
        return self.record("div", other, self)

    def __neg__(self) -> Self:
        return self.record("neg", self)

    def __lt__(self, other: Symbol | float) -> Self:
        return self.record("lt", self, other)

    def __le__(self, other: Symbol | float) -> Self:
        return self.record("le", self, other)

    def __gt__(self, other: Symbol | float) -> Self:
        return self.record("gt", self, other)

    def __ge__(self, other: Symbol | float) -> Self:
        return self.record("ge", self, other)

    def __eq__(self, other: Symbol | float) -> Self:  # type: ignore[override]
        return self.record("eq", self, other)

    def __ne__(self, other: Symbol | float) -> Self:  # type: ignore[override]
        return self.record("ne", self, other)
