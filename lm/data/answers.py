"""Removes the `data.answer_mark` tokens from a text's ids, and records which tokens are answers."""

from typing import NamedTuple

import numpy as np

from lm.data.vocabulary import EOS_ID
from lm.system.errors import UserError

MARK_ID = -1  # The mark is not in the vocabulary, and no model reads it.


class Text(NamedTuple):
    ids: np.ndarray
    answers: np.ndarray | None = None  # whether each token is an answer; None if every token is scored


def without_marks(ids: np.ndarray) -> Text:
    is_mark = ids == MARK_ID
    follows_mark = np.concatenate([[False], is_mark[:-1]])[: len(ids)]
    return Text(ids[~is_mark], follows_mark[~is_mark])


def text_of(ids: np.ndarray, mark: str | None, name: str) -> Text:
    """Returns the ids as a `Text`. With a `mark`, it removes the marks and records the answers that follow them.

    `name` identifies the text in error messages.
    """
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
