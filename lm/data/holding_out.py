"""Splits a text by its content, so that nothing which is held out is also trained on.

The text without its copies is cut into passages, which are sorted by a pseudo-random number (their "lot"). The first
passages become the test split, and the last become validation. Each of the two gets 5% of the text, up to a limit.

A copy goes to the same split as its original. The held-out splits then drop their copies, and any line that training
has with small changes.
"""

from typing import NamedTuple

import numpy as np

from lm.data.fingerprints import combined
from lm.data.overlap import COMPARING, Overlap, find_overlaps
from lm.data.spool import Spool
from lm.system.errors import UserError

_TRAIN, _VALID, _TEST = range(3)
_HELD_OUT_SHARE = 0.05
_WANTED_PASSAGES = 400
_LONGEST_WANTED = 8_000  # in essential characters (see `Likeness`), like all sizes here
_MOST_HELD_OUT = 1_000_000  # for each held-out split; about 300,000 tokens of English
# Passages are this short once that limit applies. They differ in difficulty, so a precise estimate needs many.
_WANTED_AT_THE_LIMIT = 1_000
_OVERRUN = 5  # a paragraph stays whole unless it is so many times as long as a passage should be
_LEAST_LEFT = 0.05
_LONGEST_SHARED = 100  # a held-out line may share so much with training, if that is less than half of it


class _Sizes(NamedTuple):
    held_out: float  # the size of each held-out split
    passage: float  # the mean size of a passage
    longest_paragraph: float  # A longer paragraph may be cut into several passages.


def hold_out(spool: Spool, is_prose: bool, name: str, rules: int) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Returns each split as a mask of the spool's units, and the share of each held-out split that training has too."""
    sides = _sides(spool, is_prose, name, rules)
    training = sides == _TRAIN
    masks = {"valid": (sides == _VALID) & ~spool.is_copy, "test": (sides == _TEST) & ~spool.is_copy}
    held_out = [spool.units(mask) for mask in masks.values()]
    distinct = spool.pieces(training & ~spool.is_copy, COMPARING)
    overlaps = find_overlaps(spool.likeness, distinct, spool.fingerprints[training], held_out)
    shares = {}
    for (split, mask), overlap in zip(masks.items(), overlaps, strict=True):
        is_new = _is_new(overlap, rules)
        mask[mask] = is_new
        shares[split] = Overlap(*(part[is_new] for part in overlap)).share()
    return {"train": training, **masks}, shares


def _is_new(overlap: Overlap, rules: int) -> np.ndarray:
    """Returns a mask of the held-out lines to keep, which leaves out those that training has with small changes.

    If that would leave almost nothing, or only a few stock phrases, the lines follow one template, and all are kept.
    """
    is_new = (2 * overlap.copied <= overlap.sizes) & (overlap.copied <= _LONGEST_SHARED)
    left = overlap.sizes[is_new].sum()
    is_templated = left <= _LEAST_LEFT * overlap.sizes.sum()
    if rules >= 3:
        is_templated |= 2 * left < overlap.sizes.sum() and 2 * overlap.in_runs[is_new].sum() > left
    return np.asarray(is_new | is_templated)


def _wanted_sizes(text_size: int, rules: int) -> _Sizes:
    held_out = _HELD_OUT_SHARE * text_size
    if rules >= 3 and held_out > _MOST_HELD_OUT:
        return _Sizes(_MOST_HELD_OUT, _WANTED_AT_THE_LIMIT, _OVERRUN * _WANTED_AT_THE_LIMIT)
    passage = text_size / _WANTED_PASSAGES
    if passage >= _LONGEST_WANTED:
        return _Sizes(held_out, _LONGEST_WANTED, _OVERRUN * _LONGEST_WANTED)
    return _Sizes(held_out, passage, max(_OVERRUN * passage, held_out / 2))


def _sides(spool: Spool, is_prose: bool, name: str, rules: int) -> np.ndarray:
    is_blank = spool.sizes == 0
    distinct = np.flatnonzero(~is_blank & ~spool.is_copy)
    sizes = spool.sizes[distinct]
    lots = spool.lots(distinct)
    paragraphs = np.cumsum(is_blank)[distinct] if is_prose else distinct
    wanted = _wanted_sizes(int(sizes.sum()), rules)
    starts = _passage_starts(sizes, lots, paragraphs, wanted) if len(distinct) else distinct
    if len(starts) < 3:
        raise UserError(
            f"{name} has too little distinct text to hold some out for validation and the test; "
            "add text, or give a folder with train.txt, valid.txt and test.txt"
        )

    passage_sizes = np.add.reduceat(sizes, starts)
    order = np.argsort(combined(lots[starts]), kind="stable")
    side_of_passage = np.full(len(starts), _TRAIN, np.int8)
    side_of_passage[_first_share(order, passage_sizes, wanted.held_out)] = _TEST
    side_of_passage[_first_share(order[::-1], passage_sizes, wanted.held_out)] = _VALID

    sides = np.full(len(is_blank), _TRAIN, np.int8)
    sides[distinct] = np.repeat(side_of_passage, np.diff(starts, append=len(distinct)))
    last_filled = np.maximum.accumulate(np.where(is_blank, 0, np.arange(len(is_blank))))
    sides = sides[spool.originals[last_filled]]  # a blank line goes with the line before it
    return np.asarray(sides)


def _passage_starts(sizes: np.ndarray, lots: np.ndarray, paragraphs: np.ndarray, wanted: _Sizes) -> np.ndarray:
    """Returns the indices of the units that start a passage.

    A paragraph starts a passage with a probability in proportion to its size. Its first unit's lot is the random draw.
    """
    is_first = np.diff(paragraphs, prepend=-1) > 0
    paragraph_sizes = np.add.reduceat(sizes, np.flatnonzero(is_first))
    candidates = np.flatnonzero(is_first | (paragraph_sizes > wanted.longest_paragraph)[np.cumsum(is_first) - 1])
    is_drawn = lots[candidates] / 2.0**64 < np.add.reduceat(sizes, candidates) / wanted.passage
    is_drawn[0] = True
    return np.asarray(candidates[is_drawn])


def _first_share(order: np.ndarray, sizes: np.ndarray, wanted: float) -> np.ndarray:
    """Returns as many passages from the start of `order` as come nearest to the `wanted` size.

    It takes at least one passage, and at most a third of them.
    """
    totals = np.cumsum(sizes[order[: len(order) // 3]])
    return order[: int(np.abs(totals - wanted).argmin()) + 1]
