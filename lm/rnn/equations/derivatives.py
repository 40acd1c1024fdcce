"""Each operation's derivative, as autograd has it: ties, bounds and saturated values included.

A rule takes the gradient `d` of the result, the result `y` and the operands. It returns each operand's gradient.
"""

from collections.abc import Callable, Sequence

import torch

from lm.rnn.equations.equations import Value
from lm.rnn.equations.symbols import Symbol

# Before torch 2.14, a value on a bound of clamp keeps its whole gradient.
_CLAMP_SHARES_TIES = torch.__version__ >= "2.14"


def _where(condition: Symbol, then: Symbol | float, otherwise: Symbol | float) -> Symbol:
    return condition.record("where", condition, then, otherwise)


def _sigmoid(a: Symbol) -> Symbol:
    return a.record("sigmoid", a)


def _if_larger(d: Symbol, a: Symbol, b: Symbol, share_of_tie: float) -> Symbol:
    """Returns d where a is larger than b, 0 where it is smaller, and `share_of_tie` times d where they are equal."""
    if share_of_tie == 0:
        return _where(a > b, d, 0)
    if share_of_tie == 1:
        return _where(a >= b, d, 0)
    return _where(a < b, 0, _where(a == b, d * share_of_tie, d))


def _share_at(bound: Symbol) -> float:
    """Returns the share of the gradient that a clamped value keeps where it equals the bound."""
    if not _CLAMP_SHARES_TIES:
        return 1
    return 0.5 if isinstance(bound.operand, Value) else 0


def _clamp_min(d: Symbol, y: Symbol, a: Symbol, low: Symbol) -> Sequence[Symbol]:
    return _if_larger(d, a, low, _share_at(low)), _if_larger(d, low, a, 1 - _share_at(low))


def _clamp_max(d: Symbol, y: Symbol, a: Symbol, high: Symbol) -> Sequence[Symbol]:
    return _if_larger(d, high, a, _share_at(high)), _if_larger(d, a, high, 1 - _share_at(high))


def _clamp(d: Symbol, y: Symbol, a: Symbol, low: Symbol, high: Symbol) -> Sequence[Symbol]:
    raised = a.record("clamp_min", a, low)
    d_raised, d_high = _clamp_max(d, y, raised, high)
    d_a, d_low = _clamp_min(d_raised, raised, a, low)
    if not isinstance(low.operand, Value):
        return d_a, d_low, d_high
    # Bounds that meet, as learned ones do at first, have rules of their own.
    meet = low == high
    return (
        _where(meet, _where(a == low, d, 0), d_a),
        _where(meet, _where(a < low, d, 0) if _CLAMP_SHARES_TIES else 0, d_low),
        _where(meet, _where(a > high, d, 0), d_high),
    )


def _silu(d: Symbol, y: Symbol, a: Symbol) -> Sequence[Symbol]:
    gate = _sigmoid(a)
    return [d * gate * (1 + a * (1 - gate))]


RULES: dict[str, Callable[..., Sequence[Symbol | None]]] = {
    "add": lambda d, y, a, b: [d, d],
    "sub": lambda d, y, a, b: [d, -d],
    "mul": lambda d, y, a, b: [d * b, d * a],
    "div": lambda d, y, a, b: [d / b, -d * (y / b)],
    "neg": lambda d, y, a: [-d],
    "sigmoid": lambda d, y, a: [d * (y * (1 - y))],
    "tanh": lambda d, y, a: [d * (1 - y * y)],
    "relu": lambda d, y, a: [_where(y <= 0, 0, d)],
    "exp": lambda d, y, a: [d * y],
    "log": lambda d, y, a: [d / a],
    "sqrt": lambda d, y, a: [d / (2 * y)],
    "abs": lambda d, y, a: [d * _where(a > 0, 1, _where(a < 0, -1, 0))],
    "softplus": lambda d, y, a: [_where(a > 20, d, d * _sigmoid(a))],
    "logsigmoid": lambda d, y, a: [d * _sigmoid(-a)],
    "silu": _silu,
    "minimum": lambda d, y, a, b: [_if_larger(d, b, a, 0.5), _if_larger(d, a, b, 0.5)],
    "maximum": lambda d, y, a, b: [_if_larger(d, a, b, 0.5), _if_larger(d, b, a, 0.5)],
    "clamp_min": _clamp_min,
    "clamp_max": _clamp_max,
    "clamp": _clamp,
    "where": lambda d, y, condition, a, b: [None, _where(condition, d, 0), _where(condition, 0, d)],
}
