"""The warning that unknown words flatter a score."""

from lm.data.misreading import MANY_UNKNOWN
from lm.inference.score import LineScore
from lm.system.errors import warn

_GIBBERISH_WORDS = 4


class UnknownWords:
    """Counts those that cost only an <unk>, though the text spells them out."""

    def __init__(self) -> None:
        self._new = 0
        self._words = 0
        self._has_gibberish = False

    def add(self, score: LineScore) -> None:
        words = score.tokens - 1
        self._new += score.new_words
        self._words += words
        self._has_gibberish |= score.new_words == words >= _GIBBERISH_WORDS

    def warn_if_many(self) -> None:
        if self._has_gibberish or self._new >= MANY_UNKNOWN * max(self._words, 1):
            warn(
                f"{self._new:,} of {self._words:,} words are unknown, and each costs only an <unk>, "
                "so gibberish can outscore real text; use --spell"
            )
