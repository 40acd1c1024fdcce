"""Hashes text so that copies can be found, whatever their spacing, case and punctuation.

Sizes are in characters. Pseudo-random choices are derived from the pattern in which a text's letters repeat, and not
from the letters themselves. A text is therefore split in the same way whichever script it is written in.
"""

import functools
import hashlib
import sys
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from lm.text.scripts import UNSPACED

STOCK_PHRASE = 20  # A line with fewer essential characters than this may repeat by chance.
RUN = 40  # The length of a run, which is a character n-gram. It is about nine words of English.
ODD = np.uint64(0x9E3779B97F4A7C15)

_LETTER, _PUNCTUATION, _NOTHING = range(3)  # the kinds of characters; symbols count as letters
_PATTERN_LENGTH = 24
_STRIDE = 8
_BLOCK = 1 << 15  # a multiple of the stride


class Likeness:
    """Compares texts by their essential characters, which are what is left without case, spaces and punctuation."""

    def essentials(self, lines: Sequence[str]) -> list[str]:
        """Returns each line's essential characters. They do not depend on the tokenizer, so neither does the split.

        A line that is mostly punctuation keeps its punctuation.
        """
        if not lines:
            return []
        bare, punctuated = (text.split("\n") for text in _bare_and_punctuated("\n".join(lines).lower()))
        pairs = zip(bare, punctuated, strict=True)
        return [short if 2 * len(short) >= len(whole) else whole for short, whole in pairs]

    def fingerprints(self, lines: Iterable[str]) -> np.ndarray:
        return digests_of(line.encode() for line in lines)

    def patterns(self, lines: Sequence[str]) -> np.ndarray:
        """Returns a hash of each line that stays the same if its letters are replaced one for one by others."""
        patterns = _patterns_of(lines)
        checksums = [zlib.crc32(pattern[: len(line)], len(line)) for pattern, line in zip(patterns, lines, strict=True)]
        return np.array(checksums, np.uint64)

    def lots(self, patterns: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
        """Returns a pseudo-random number for each of the given lines, which must be distinct.

        The number depends on the line's pattern, and on how many earlier lines have the same pattern.
        """
        order = np.argsort(patterns, kind="stable")
        turns = np.empty(len(order), np.uint64)
        turns[order] = np.arange(len(order)) - np.searchsorted(patterns[order], patterns[order])
        return combined(patterns, turns)

    def lot_of_words(self, words: Sequence[str]) -> int:
        """Returns a pseudo-random number for a few consecutive words.

        In a script without spaces each word is one character and has no pattern, so the characters are hashed instead.
        """
        text = " ".join(words)
        return zlib.crc32(text.encode() if UNSPACED.match(text) else _pattern_of(text))

    def runs_of_training(self, text: str) -> np.ndarray:
        """Returns the fingerprint of each run of RUN characters in `text`."""
        hashes = _codes_of(text).astype(np.uint64)
        if len(hashes) < RUN:
            return hashes[:0]
        # This is a polynomial hash. Each step combines two runs, which may overlap, into a longer one.
        for distance in (1, 2, 4, 8, 16, RUN - 32):
            longer = hashes[:-distance] * np.uint64(pow(int(ODD), distance, 2**64))
            longer += hashes[distance:]
            hashes = longer
        return hashes * ODD

    def runs_held_out(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start and the fingerprint of evenly spaced runs in `text`, to be looked for in training."""
        parts = (text[first : first + _BLOCK + RUN - 1] for first in range(0, len(text) + 1, _BLOCK))
        hashes = np.concatenate([self.runs_of_training(part)[::_STRIDE].copy() for part in parts])
        return np.arange(len(hashes)) * _STRIDE, hashes


@functools.cache
def _kinds_of_characters() -> np.ndarray:
    """Returns the kind of each code point. Quotes and dashes are ignored, since they are typed in so many ways."""
    everything = _text_of(np.arange(sys.maxunicode + 1, dtype=np.uint32))
    kinds = np.full(len(everything), _LETTER, np.uint8)
    nothing = r"[\s\p{Cc}\p{Cf}\p{Quotation_Mark}\p{Dash_Punctuation}\p{Connector_Punctuation}`]"
    for kind, pattern in ((_PUNCTUATION, r"\p{P}"), (_NOTHING, nothing)):
        kinds[[match.start() for match in regex.finditer(pattern, everything)]] = kind
    kinds[ord("\n")] = _LETTER
    return kinds


def _bare_and_punctuated(text: str) -> list[str]:
    """Returns two versions of the text: one with only its letters, and one with its letters and punctuation."""
    kinds = _kinds_of_characters()
    if text.isascii():  # Bytes are several times as quick.
        dropped = (np.flatnonzero(kinds[:128] > kind).tolist() for kind in (_LETTER, _PUNCTUATION))
        return [text.encode().translate(None, bytes(codes)).decode() for codes in dropped]
    codes = _codes_of(text)
    kinds = kinds.take(codes)
    return [_text_of(codes.compress(kinds <= kind)) for kind in (_LETTER, _PUNCTUATION)]


def _codes_of(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _text_of(codes: np.ndarray) -> str:
    return codes.tobytes().decode("utf-32-le", "surrogatepass")


def _pattern_of(text: str) -> bytes:
    """Returns the index at which each of the text's first characters first occurs: 0, 1, 1, 0 for "abba"."""
    start = text[:_PATTERN_LENGTH]
    return bytes(map(start.find, start))


def _patterns_of(lines: Sequence[str]) -> list[bytes]:
    """Returns `_pattern_of` for many lines at once. A short line is padded, so the caller must trim its pattern."""
    starts = np.array(lines, f"<U{_PATTERN_LENGTH}").view("<u4").reshape(-1, _PATTERN_LENGTH)
    columns = starts.T.copy()  # [places, lines]
    firsts = np.empty(columns.shape, np.uint8)
    for place in reversed(range(_PATTERN_LENGTH)):
        firsts[place] = place
        np.copyto(firsts[place:], place, where=columns[place:] == columns[place])
    patterns: list[bytes] = firsts.T.copy().view(f"V{_PATTERN_LENGTH}").ravel().tolist()
    return patterns


def digests_of(lines: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.blake2b(line, digest_size=8).digest() for line in lines]), "<u8")


def combined(*parts: np.ndarray) -> np.ndarray:
    """Combines arrays of fingerprints into one, element by element. The result depends on the order of `parts`."""
    result = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        result = (result ^ part) * ODD
        result ^= result >> np.uint64(29)
    return result
