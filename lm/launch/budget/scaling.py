"""Scales the `quick` preset's recipe to any width, length and text.

The formulas are fitted to `quick` and `strong` on Penn Treebank, and to runs on 17 million tokens of novels.
"""

import math

import numpy as np

WIDTHS = range(64, 2048 + 1, 16)
QUICK_WIDTH = 256

_PENN_TREEBANK_TOKENS = 0.93e6
_QUICK_EMBEDDING = 192
_QUICK_EPOCHS = 4
_QUICK_TOKENS = 3.7e6
_QUICK_RATE = 0.012
_QUICK_BATCH = 32
_QUICK_SAMPLED_WORDS = 1000
_TINY_TEXT_TOKENS = 150_000
_TOKENS_FOR_LARGE_STEPS = 4_000_000
_STRONG = (576, 25)  # its width and epochs
_HIGHEST_RATE = 0.02
_QUICK_MEMORY = 0.6  # the epochs over which weight decay forgets: 1 / (rate x decay), in steps
_FEWEST_REMEMBERED_STEPS = 120
_MOST_EPOCHS = 50  # after this many, a model of any width has no more to learn from a text
_EPOCHS_OF_A_TINY_TEXT = 10
# The value of each regulariser at each of these epoch counts, on a text of Penn Treebank's size.
_EPOCHS = (1, 4, 14, 25, _MOST_EPOCHS)
_REGULARISERS = {
    "dropout": (0.0, 0.03, 0.2, 0.27, 0.4),
    "weight_drop": (0.0, 0.0, 0.2, 0.3, 0.45),
    "word_dropout": (0.0, 0.0, 0.04, 0.06, 0.1),
}
_ADVERSARIAL = (0.0, 0.02, 0.02, 0.02, 0.02)  # These were measured only on large texts, so only those use them.

# The `model` keys that this file chooses.
KEYS = (
    *("hidden_size", "embedding_size", "epochs", "batch_size", "sampled_words"),
    *("lr", "weight_decay", *_REGULARISERS, "adversarial"),
)


def _growth(text_tokens: int) -> float:
    """Returns the text's size as a multiple of Penn Treebank's, or 1 if the text is smaller."""
    return max(1.0, text_tokens / _PENN_TREEBANK_TOKENS)


def wanted_tokens(width: int, text_tokens: int) -> float:
    """Returns how many tokens a model of this width should train on before a wider one is a better use of time.

    The number is higher on a large text, where more of the tokens are new to the model.
    """
    return _QUICK_TOKENS * _growth(text_tokens) ** 0.385 * (width / QUICK_WIDTH) ** 2.25


def _scarcity(text_tokens: int) -> float:
    """Returns how many passes over Penn Treebank overfit as much as one pass over a text of this size."""
    return (_PENN_TREEBANK_TOKENS / text_tokens) ** 0.6


def most_epochs(text_tokens: int) -> int:
    return max(_EPOCHS_OF_A_TINY_TEXT, round(_MOST_EPOCHS / max(1, _scarcity(text_tokens))))


def default_epochs(text_tokens: int) -> int:
    """Returns the epochs that suit a model of the default width, given the dropout of `regularisers`."""
    if is_large(text_tokens):
        return math.ceil(_QUICK_EPOCHS / _growth(text_tokens) ** 0.3)
    return min(round(_QUICK_EPOCHS * _scarcity(text_tokens)), most_epochs(text_tokens))


def default_width(text_tokens: int) -> int:
    return 32 * round(QUICK_WIDTH * _growth(text_tokens) ** 0.14 / 32)


def is_small(text_tokens: int) -> bool:
    return default_epochs(text_tokens) > _QUICK_EPOCHS


def is_large(text_tokens: int) -> bool:
    return default_width(text_tokens) > QUICK_WIDTH


def batches(text_tokens: int) -> dict[str, int]:
    """Returns the batch size and the number of sampled words, if `quick`'s values do not suit a text of this size."""
    if text_tokens < _TINY_TEXT_TOKENS:
        return {"batch_size": _QUICK_BATCH // 2}  # A larger batch would give too few steps.
    if text_tokens >= _TOKENS_FOR_LARGE_STEPS:
        return {"batch_size": _QUICK_BATCH * 2, "sampled_words": _QUICK_SAMPLED_WORDS * 2}
    return {}


def presets(text_tokens: int) -> list[tuple[int, int]]:
    """Returns the width and the epochs of `quick` and `strong`, or an empty list for a large text."""
    if is_large(text_tokens):
        return []
    share = 1 / _growth(text_tokens)
    return [(width, math.ceil(epochs * share)) for width, epochs in [(QUICK_WIDTH, _QUICK_EPOCHS), _STRONG]]


def shape(width: int) -> dict[str, int]:
    embedding = _QUICK_EMBEDDING * (width / QUICK_WIDTH) ** (1 / 3)
    return {"hidden_size": width, "embedding_size": min(width, 16 * round(embedding / 16))}


def rate(width: int, text_tokens: int) -> float:
    for_width = min(_HIGHEST_RATE, _QUICK_RATE * (QUICK_WIDTH / width) ** 0.7)
    return _rounded(for_width / _growth(text_tokens) ** 0.1)


def regularisers(text_tokens: int, passes: float, steps_in_a_pass: float, lr: float) -> dict[str, float]:
    """Returns the regularisers and the weight decay for a run that sees its text `passes` times."""
    exposure = math.log(passes * _scarcity(text_tokens))
    curves = _REGULARISERS | ({"adversarial": _ADVERSARIAL} if is_large(text_tokens) else {})
    chosen = {key: np.interp(exposure, np.log(_EPOCHS), values) for key, values in curves.items()}
    remembered_steps = steps_in_a_pass * _QUICK_MEMORY * (passes / _QUICK_EPOCHS) ** 0.47
    decay = 1 / (lr * max(remembered_steps, _FEWEST_REMEMBERED_STEPS)) if lr else 0.0
    return {key: round(float(value), 2) for key, value in chosen.items()} | {"weight_decay": _rounded(decay)}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
