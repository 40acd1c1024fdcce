"""Takes the marks of `data.answer_mark` out of a text's ids, and notes which tokens they stood before."""

from typing import NamedTuple

import numpy as np

from lm.data.vocabulary import EOS_ID
from lm.system.errors import UserError

MARK_ID = -1  # The mark is no word of the vocabulary, and no model reads it.


class Text(NamedTuple):
    ids: np.ndarray
    answers: np.ndarray | None = None  # whether each token is an answer, if only answers count


def without_marks(ids: np.ndarray) -> Text:
    is_mark = ids == MARK_ID
    follows_mark = np.concatenate([[False], is_mark[:-1]])[: len(ids)]
    return Text(ids[~is_mark], follows_mark[~is_mark])


def text_of(ids: np.ndarray, mark: str | None, name: str) -> Text:
    """Returns the text, with its answers if there is a `mark`. `name` is what messages call it."""
    if mark is None:
        return Text(ids)
    marks = np.flatnonzero(ids == MARK_ID)
    if not len(marks):
        raise UserError(f"{name} never has the token {mark}; put it before each answer, or change data.answer_mark")
    following = np.append(ids, EOS_ID)[marks + 1]
    if len(empty := marks[(following == EOS_ID) | (following == MARK_ID)]):
        line = np.count_nonzero(ids[: empty[0]] == EOS_ID) + 1
        raise UserError(f"line {line} of {name} has no answer after {mark}; put one there, or remove the mark")
    return without_marks(ids)
