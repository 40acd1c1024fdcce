"""Writes a cell's equations and their gradients as the C++ struct that `csrc/step.h` takes.

Every name in the source is made here, from the operations. None comes from the user's file or from a model folder.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lm.kernels.cell import CellKernel
from lm.rnn.equations.equations import Equations, Operand, Step, Value, values_behind
from lm.rnn.equations.gradients import Gradients, differentiate
from lm.rnn.equations.operations import COMPARISONS

_TEMPLATE = """\
// One step of a cell for one hidden unit, written by wordlm from the cell's equations.
// V is a scalar on a GPU, and a vector of units on a CPU. functions.h has the functions.
struct Cell {{
  static constexpr int kGates = {gates};
  static constexpr int kStates = {states};
  static constexpr int kVectors = {vectors};
  static constexpr int kSaved = {saved};
  static constexpr bool kRecurrent = {recurrent};
  static constexpr bool kReadsH = {reads_h};

  // The new states, and what the backward pass needs.
  template <class V>
  static WORDLM_INLINE void forward(const V* x, const V* r, const V* state, const V* v, V* next, V* saved) {{
{forward}
  }}

  // From the new states' gradients, those of the four arguments.
  template <class V>
  static WORDLM_INLINE void backward(const V* saved, const V* state, const V* v, const V* d_next,
                                     V* d_x, V* d_r, V* d_state, V* d_v) {{
{backward}
  }}
}};
"""
_LONGEST_TERM = 45  # characters; a longer one gets a line and a name

_COMPARISON, _SUM, _PRODUCT, _SIGN, _ATOM = range(5)  # how tightly each binds


class _Infix(NamedTuple):
    sign: str
    precedence: int
    noun: str


_INFIX = {
    "add": _Infix("+", _SUM, "sum"),
    "sub": _Infix("-", _SUM, "difference"),
    "mul": _Infix("*", _PRODUCT, "product"),
    "div": _Infix("/", _PRODUCT, "quotient"),
    "lt": _Infix("<", _COMPARISON, "less"),
    "le": _Infix("<=", _COMPARISON, "at_most"),
    "gt": _Infix(">", _COMPARISON, "greater"),
    "ge": _Infix(">=", _COMPARISON, "at_least"),
    "eq": _Infix("==", _COMPARISON, "equal"),
    "ne": _Infix("!=", _COMPARISON, "unequal"),
}


class _Term(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def generate(equations: Equations) -> CellKernel:
    signature = equations.signature
    arguments = signature.arguments()
    gradients = differentiate(equations)
    names = _names(equations, gradients)

    saved = {f"saved[{number}]": value for number, value in enumerate(gradients.saved)}
    results = {f"next[{number}]": value for number, value in enumerate(equations.results)}
    forward = _Body(gradients.steps, names).write(given={}, outputs={**results, **saved})
    wanted = {f"d_{kind}[{value.number}]": gradients.of(value) for kind in arguments for value in arguments[kind]}
    backward = _Body(gradients.steps, names).write(given=saved, outputs=wanted)

    source = _TEMPLATE.format(
        gates=signature.gates,
        states=signature.states,
        vectors=signature.vectors,
        saved=len(saved),
        recurrent=str(signature.recurrent).lower(),
        reads_h=str(equations.reads_h).lower(),
        forward=forward,
        backward=backward,
    )
    term_pairs = zip(arguments["x"], arguments["r"], strict=False)
    return CellKernel(
        source=source,
        gates=signature.gates,
        states=signature.states,
        vectors=signature.vectors,
        saved=len(saved),
        recurrent=signature.recurrent,
        reads_h=equations.reads_h,
        terms_share_gradient=all(gradients.of(x) == gradients.of(r) for x, r in term_pairs),
    )


def _names(equations: Equations, gradients: Gradients) -> dict[Value, str]:
    """Returns the C++ variable name of each value, should it need one. Both passes use the same names."""
    names = {
        value: f"{kind}{value.number}" for kind, group in equations.signature.arguments().items() for value in group
    }
    for number, result in enumerate(equations.results):
        names.setdefault(result, f"new_state{number}")
    counts: Counter[str] = Counter()

    def name_after_operation(numbers: range) -> None:
        for number in numbers:
            if Value("t", number) not in names:
                operation = gradients.steps[number].operation
                noun = _INFIX[operation].noun if operation in _INFIX else operation
                names[Value("t", number)] = f"{noun}{counts[noun]}"
                counts[noun] += 1

    name_after_operation(range(len(equations.steps)))
    for value in sorted(gradients.totals, key=lambda value: value.kind == "t"):
        total = gradients.totals[value]
        if isinstance(total, Value) and total.kind == "t":
            names.setdefault(total, f"d_{names[value]}")
    name_after_operation(range(len(equations.steps), len(gradients.steps)))
    return names


class _Body:
    """The statements of one function."""

    def __init__(self, steps: Sequence[Step], names: dict[Value, str]) -> None:
        self._steps = steps
        self._names = names
        self._terms: dict[Value, _Term] = {}
        self._lines: list[str] = []

    def write(self, given: dict[str, Value], outputs: dict[str, Operand]) -> str:
        """Returns the C++ statements that compute `outputs` from `given`.

        Both dicts are keyed by a place in the C++ function's arguments, such as `saved[0]`.
        """
        needed = values_behind(outputs.values(), self._steps, given.values())
        for place, value in given.items():
            if value in needed:
                self._declare(value, place)
        to_compute = sorted(value for value in needed if value.kind == "t" and value not in self._terms)
        uses = Counter(outputs.values())
        for value in to_compute:
            uses.update(self._steps[value.number].operands)
        for value in to_compute:
            step = self._steps[value.number]
            term = self._expression(step)
            if uses[value] == 1 and len(term.text) <= _LONGEST_TERM:
                self._terms[value] = term
            else:
                self._declare(value, term.text, "auto" if step.operation in COMPARISONS else "V")
        for place, operand in outputs.items():
            self._lines.append(f"{place} = {self._term(operand).text};")
        return "\n".join(f"    {line}" for line in self._lines)

    def _declare(self, value: Value, text: str, kind: str = "V") -> None:
        self._lines.append(f"const {kind} {self._names[value]} = {text};")
        self._terms[value] = _Term(self._names[value])

    def _expression(self, step: Step) -> _Term:
        if step.operation == "neg":
            return _Term(f"-{self._term(step.operands[0]).within(_ATOM)}", _SIGN)
        if step.operation not in _INFIX:
            return _Term(f"{step.operation}({', '.join(self._term(operand).text for operand in step.operands)})")
        sign, precedence, _ = _INFIX[step.operation]
        has_value = any(isinstance(operand, Value) for operand in step.operands)
        left, right = (self._term(operand, beside_value=has_value) for operand in step.operands)
        return _Term(f"{left.within(precedence)} {sign} {right.within(precedence + 1)}", precedence)

    def _term(self, operand: Operand, beside_value: bool = False) -> _Term:
        if isinstance(operand, Value):
            return self._terms.get(operand) or _Term(f"{operand.kind}[{operand.number}]")
        is_small_integer = operand.is_integer() and 0 < operand < 1000
        if beside_value and is_small_integer:  # C++ gives it the type of the other side
            return _Term(f"{operand:.0f}")
        if math.isinf(operand):
            return _Term("number<V>(HUGE_VAL)" if operand > 0 else "number<V>(-HUGE_VAL)")
        return _Term(f"number<V>({operand!r})")
