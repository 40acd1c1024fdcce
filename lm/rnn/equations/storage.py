"""Converts equations to plain data, and back.

Reading keeps no text: every word must be the name of an operation, the name of a value or a number.
"""

import dataclasses
import math
from typing import Any

from lm.rnn.equations.equations import MOST_OPERATIONS, Equations, Operand, Signature, Step, Value
from lm.rnn.equations.operations import CLAMPS, COMPARISONS, OPERATIONS

_SIGNATURE_KEYS = [field.name for field in dataclasses.fields(Signature)]
_KEYS = [*_SIGNATURE_KEYS, "operations", "results"]


def to_data(equations: Equations) -> dict[str, Any]:
    """Returns the equations as data for JSON. Operation n, such as "mul t0 state1", gives the value tn."""
    operations = [" ".join([step.operation, *map(_word, step.operands)]) for step in equations.steps]
    results = [_word(result) for result in equations.results]
    return dataclasses.asdict(equations.signature) | {"operations": operations, "results": results}


def _word(operand: Operand) -> str:
    return f"{operand.kind}{operand.number}" if isinstance(operand, Value) else repr(operand)


def from_data(data: object) -> Equations:
    """Reads equations from plain data. Raises `ValueError` for anything that `to_data` could not have written."""
    if not isinstance(data, dict) or set(data) != set(_KEYS):
        raise ValueError(f"expected the keys {', '.join(_KEYS)}")
    signature = Signature(**{key: data[key] for key in _SIGNATURE_KEYS})
    values = {_word(value): value for group in signature.arguments().values() for value in group}
    conditions: dict[str, Value] = {}
    steps = []
    for number, line in enumerate(_texts(data, "operations", MOST_OPERATIONS)):
        step = _read_step(line, values, conditions)
        if step is None:
            raise ValueError(f"operation {number} is not valid")
        steps.append(step)
        result = Value("t", number)
        known = conditions if step.operation in COMPARISONS else values
        known[_word(result)] = result
    results = _texts(data, "results", signature.states)
    if len(results) != signature.states or not all(word in values for word in results):
        raise ValueError("the results do not name a value for each state")
    return Equations(signature, tuple(steps), tuple(values[word] for word in results))


def _texts(data: dict[str, Any], key: str, most: int) -> list[str]:
    texts = data[key]
    if not isinstance(texts, list) or len(texts) > most or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"expected {key} to be a list of at most {most} strings")
    return texts


def _read_step(line: str, values: dict[str, Value], conditions: dict[str, Value]) -> Step | None:
    operation, *words = line.split(" ")
    if operation not in OPERATIONS or len(words) != OPERATIONS[operation].operands:
        return None
    operands: list[Operand] = []
    for position, word in enumerate(words):
        is_condition = operation == "where" and position == 0
        operand = conditions.get(word) if is_condition else _read_operand(word, values)
        if operand is None:
            return None
        operands.append(operand)
    is_value = [isinstance(operand, Value) for operand in operands]
    if not any(is_value):
        return None
    if operation in CLAMPS and not (is_value[0] and is_value[1] == is_value[-1]):  # as torch demands
        return None
    return Step(operation, tuple(operands))


def _read_operand(word: str, values: dict[str, Value]) -> Operand | None:
    if word in values:
        return values[word]
    try:
        number = float(word)
    except ValueError:
        return None
    return None if math.isnan(number) else number
