"""Keeps a text in a temporary file as units, and finds which are copies. A unit is a line, or part of a long one."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import regex

from lm.data.fingerprints import STOCK_PHRASE, Likeness, combined
from lm.system import progress
from lm.text.scripts import UNSPACED

LONGEST_WHOLE_LINE = 10_000  # characters
_WORD = regex.compile(rf"\s*(?:{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})\S)+)\s*")
_WORDS_A_UNIT = 16  # on average, in a line that is cut
_LONGEST_UNIT = 500  # words; only a text that repeats itself goes on so long without a cut
_PIECE_BYTES = 1 << 20


class Spool:
    """Holds a text's units in a file, and describes them in arrays that have an entry for each unit."""

    def __init__(
        self, documents: Iterable[Iterable[str]], file: IO[bytes], longest_whole_line: int, likeness: Likeness
    ) -> None:
        """Writes the documents to `file`. Each document is an iterable of pieces, as `read_text` gives them."""
        self._file = file
        self.likeness = likeness
        lengths = [np.zeros(0, np.int64)]
        sizes = [np.zeros(0, np.int64)]
        fingerprints = [np.zeros(0, np.uint64)]
        patterns = [np.zeros(0, np.uint64)]
        document_numbers = [np.zeros(0, np.int32)]
        for number, pieces in enumerate(documents):
            for units in _units(pieces, longest_whole_line, likeness):
                encoded = [unit.encode() for unit in units]
                file.write(b"".join(encoded))
                essential = likeness.essentials([unit.removesuffix("\n") for unit in units])
                lengths.append(np.fromiter(map(len, encoded), np.int64))
                sizes.append(np.fromiter(map(len, essential), np.int64))
                fingerprints.append(likeness.fingerprints(essential))
                patterns.append(likeness.patterns(essential))
                document_numbers.append(np.full(len(units), number, np.int32))
        self._edges = np.concatenate([[0], np.cumsum(np.concatenate(lengths))])
        self.sizes = np.concatenate(sizes)  # essential characters; a blank line has none
        self.fingerprints = np.concatenate(fingerprints)
        self._patterns = np.concatenate(patterns)
        # `originals` indexes each unit's first occurrence. `_keys` are fingerprints that tell the originals apart.
        self.originals, self._keys = _find_originals(self.sizes, self.fingerprints, np.concatenate(document_numbers))
        self.is_copy = self.originals != np.arange(len(self.sizes))

    def lots(self, originals: np.ndarray) -> np.ndarray:
        """Returns a pseudo-random number for each unit in `originals`. The same text always gives the same numbers."""
        return self.likeness.lots(self._patterns[originals], self._keys[originals])

    def pieces(self, chosen: np.ndarray, purpose: str) -> Iterator[str]:
        """Yields the text of the units in the mask `chosen`. Where the rest of a line is left out, the line ends.

        If this takes long, a progress bar with the title `purpose` appears.
        """
        parts: list[bytes] = []
        size = 0
        with progress.task(purpose, int(np.diff(self._edges)[chosen].sum())) as task:
            for first, last, goes_on in self._stretches(chosen):
                part = self._read(first, last)
                parts.append(part if goes_on or part.endswith(b"\n") else part + b"\n")
                size += len(part)
                if size >= _PIECE_BYTES:
                    yield b"".join(parts).decode()
                    task.update(size)
                    parts = []
                    size = 0
        yield b"".join(parts).decode()

    def units(self, chosen: np.ndarray) -> Iterator[list[str]]:
        """Yields the units in the mask `chosen`, a batch at a time, without their line ends."""
        for first, last, _ in self._stretches(chosen):
            part = self._read(first, last)
            edges = (self._edges[first : last + 1] - self._edges[first]).tolist()
            yield [part[start:end].decode().removesuffix("\n") for start, end in itertools.pairwise(edges)]

    def _stretches(self, chosen: np.ndarray) -> Iterator[tuple[int, int, bool]]:
        """Yields ranges of chosen units, of a bounded size, each with whether the next range follows it directly."""
        changes = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist()
        for first, end in zip(changes[::2], changes[1::2], strict=True):
            while first < end:
                last = min(end, int(np.searchsorted(self._edges, self._edges[first] + _PIECE_BYTES)))
                yield first, last, last < end
                first = last

    def _read(self, first: int, last: int) -> bytes:
        self._file.seek(self._edges[first])
        return self._file.read(self._edges[last] - self._edges[first])


def _units(pieces: Iterable[str], longest_whole_line: int, likeness: Likeness) -> Iterator[list[str]]:
    """Yields the units that each piece completes. Joined, they are the text, and do not depend on where pieces end."""
    unfinished = ""
    is_being_cut = False  # whether `unfinished` belongs to a long line
    for piece in pieces:
        *lines, unfinished = (unfinished + piece).split("\n")
        units = []
        for line in lines:
            if is_being_cut or len(line) > longest_whole_line:
                units += _cut(line + "\n", likeness)
            else:
                units.append(line + "\n")
            is_being_cut = False
        if len(unfinished) > longest_whole_line:
            *whole, unfinished = _cut(unfinished, likeness)
            units += whole
            is_being_cut = True
        yield units


def _cut(line: str, likeness: Likeness) -> list[str]:
    """Cuts a line into units between words. The nearby words decide each cut, so a copy is cut at the same places."""
    words = _WORD.findall(line) or [line]
    essential = likeness.essentials([word.strip() for word in words])
    units = []
    first = 0
    for place in range(1, len(words)):
        is_chosen = place - first >= 2 and likeness.lot_of_words(essential[place - 2 : place + 1]) % _WORDS_A_UNIT == 0
        if is_chosen or place - first == _LONGEST_UNIT:
            units.append("".join(words[first:place]))
            first = place
    return [*units, "".join(words[first:])]


def _find_originals(
    sizes: np.ndarray, fingerprints: np.ndarray, documents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of each unit's first occurrence, and a fingerprint that tells the originals apart.

    A short unit is a copy only if the two units before it, or the two after it, are copied with it.
    """
    filled = np.flatnonzero(sizes)
    own = fingerprints[filled]
    document = documents[filled]

    def neighbours(distance: int) -> np.ndarray:
        places = np.arange(len(own)) + distance
        is_there = (places >= 0) & (places < len(own)) & (document.take(places, mode="clip") == document)
        return np.where(is_there, own.take(places, mode="clip"), np.uint64(0))

    is_short = sizes[filled] < STOCK_PHRASE
    with_earlier = np.where(is_short, combined(own, neighbours(-1), neighbours(-2)), own)
    with_later = np.where(is_short, combined(own, neighbours(1), neighbours(2)), own)
    first = np.minimum(_first_places(with_earlier), _first_places(with_later))
    while (first[first] != first).any():  # a copy of a copy
        first = first[first]

    originals = np.arange(len(sizes))
    originals[filled] = filled[first]
    keys = fingerprints.copy()
    keys[filled] = with_earlier
    return originals, keys


def _first_places(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])
