"""Chooses the part of the training split that `data.fraction` asks for."""

import numpy as np

from lm.data.vocabulary import EOS_ID

_PASSAGE_TOKENS = 1000
_FEWEST_PASSAGES = 10
_MOST_PASSAGES = 1000
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples, modulo 1, are evenly spread however many are taken.


def passages_of(ids: np.ndarray, fraction: float, by_line: bool) -> list[slice]:
    """Returns passages from all over the text, in order. A smaller fraction selects a subset of the same tokens."""
    count = min(max(len(ids) // _PASSAGE_TOKENS, _FEWEST_PASSAGES), _MOST_PASSAGES)
    line_starts = np.unique(np.concatenate([[0], np.flatnonzero(ids == EOS_ID) + 1, [len(ids)]]))
    keeps_lines_whole = by_line or len(line_starts) > 10 * count

    def cut_at(place: float) -> int:
        return int(line_starts[np.searchsorted(line_starts, place)]) if keeps_lines_whole else int(np.ceil(place))

    edges = [cut_at(place) for place in np.linspace(0, len(ids), count + 1)]
    wanted = fraction * len(ids)
    passages = []
    for number in np.argsort(np.arange(count) * _GOLDEN_RATIO % 1):
        if wanted <= 0:
            break
        start = edges[number]
        stop = cut_at(min(start + wanted, edges[number + 1]))
        passages.append(slice(start, stop))
        wanted -= stop - start
    return sorted(passages, key=lambda passage: passage.start)
