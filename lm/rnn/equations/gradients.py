"""Derives a cell's backward pass, and chooses what the forward pass saves for it."""

from dataclasses import dataclass

from lm.rnn.equations.derivatives import RULES
from lm.rnn.equations.equations import Equations, Operand, Step, Value, values_behind
from lm.rnn.equations.operations import COMPARISONS
from lm.rnn.equations.symbols import Recorder, Symbol


@dataclass(frozen=True)
class Gradients:
    steps: list[Step]  # the forward steps, then the backward steps, which start from the values of kind d_next
    totals: dict[Value, Operand]  # the gradient of each forward value that has one
    saved: list[Value]  # with the old states and the vectors, these are enough to compute the gradients

    def of(self, value: Value) -> Operand:
        return self.totals.get(value, 0.0)


def differentiate(equations: Equations) -> Gradients:
    recorder = Recorder(equations.steps)
    totals: dict[Value, Symbol] = {}

    def add_to(operand: Operand, gradient: Symbol | None) -> None:
        if isinstance(operand, Value) and gradient is not None:
            totals[operand] = totals[operand] + gradient if operand in totals else gradient

    for number, result in enumerate(equations.results):
        add_to(result, Symbol(recorder, Value("d_next", number)))
    for number, step in reversed(list(enumerate(equations.steps))):
        result = Value("t", number)
        if result in totals:
            symbols = [Symbol(recorder, operand) for operand in (result, *step.operands)]
            gradients = RULES[step.operation](totals[result], *symbols)
            for operand, gradient in zip(step.operands, gradients, strict=True):
                add_to(operand, gradient)

    wanted = [total.operand for value, total in totals.items() if value.kind != "t"]
    saved = _choose_saved(equations, recorder.steps, wanted)
    return Gradients(recorder.steps, {value: total.operand for value, total in totals.items()}, saved)


def _choose_saved(equations: Equations, steps: list[Step], wanted: list[Operand]) -> list[Value]:
    """Returns the values that the forward pass must save: for an LSTM, its activated gates.

    These are the values that the gradients read, less those that can be computed again. If the entries of x and r are
    fewer, they are saved instead.
    """
    arguments = equations.signature.arguments()
    terms = arguments["x"] + arguments["r"]  # they are gone by the backward pass, unless they are saved
    # A comparison is never saved: the backward pass computes it again.
    results = {Value("t", n) for n, step in enumerate(equations.steps) if step.operation not in COMPARISONS}
    read = values_behind(wanted, steps, given=results)

    saved = [term for term in terms if term in read]
    known = {*saved, *arguments["state"], *arguments["v"]}
    for number, step in enumerate(equations.steps):
        result = Value("t", number)
        if all(operand in known for operand in step.operands if isinstance(operand, Value)):
            known.add(result)
        elif result in read and result in results:
            saved.append(result)
            known.add(result)
    return min(saved, terms, key=len)
