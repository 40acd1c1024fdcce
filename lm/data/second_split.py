"""Compares texts by their bytes, for `data.rules=2`. Runs that were saved with that setting need the same split."""

import re
import string
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from lm.data.fingerprints import ODD, RUN, Likeness, combined, digests_of

_INESSENTIAL_ASCII = b" \t\v\f\r\x1c\x1d\x1e\x1f'\"`-_"
_INESSENTIAL = re.compile(
    r"[\x85\xa0\xab\xbb\u1680\u2000-\u200a\u2010-\u201f\u2028\u2029\u202f\u2039\u203a\u205f\u3000]"
)
_WORD_BYTES = 8
_SAMPLED_BITS = 3  # one run in eight is looked at
_BYTES = "latin-1"  # This encoding maps each byte to one character.


class LikenessOfBytes(Likeness):
    def essentials(self, lines: Sequence[str]) -> list[str]:
        if not lines:
            return []
        punctuated = _INESSENTIAL.sub("", "\n".join(lines).casefold()).encode().translate(None, _INESSENTIAL_ASCII)
        bare = punctuated.translate(None, string.punctuation.encode())
        pairs = zip(bare.decode(_BYTES).split("\n"), punctuated.decode(_BYTES).split("\n"), strict=True)
        return [short if 2 * len(short) >= len(whole) else whole for short, whole in pairs]

    def fingerprints(self, lines: Iterable[str]) -> np.ndarray:
        return digests_of(line.encode(_BYTES) for line in lines)

    def lots(self, patterns: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
        return fingerprints

    def lot_of_words(self, words: Sequence[str]) -> int:
        return zlib.crc32("".join(words).encode(_BYTES))

    def runs_of_training(self, text: str) -> np.ndarray:
        return self.runs_held_out(text)[1]

    def runs_held_out(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and fingerprints of a sample of runs. Their content selects them, so copies match."""
        count = len(text) - RUN + 1
        if count <= 0:
            return np.zeros(0, np.int64), np.zeros(0, np.uint64)
        # An 8-byte word starts at every byte.
        words = np.ndarray(len(text) - _WORD_BYTES + 1, "<u8", text.encode(_BYTES), strides=(1,))
        starts = np.flatnonzero(words[:count] * ODD >> np.uint64(64 - _SAMPLED_BITS) == 0)
        return starts, combined(*(words[starts + offset] for offset in range(0, RUN, _WORD_BYTES)))
