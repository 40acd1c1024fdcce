"""Counts a rare word once for each distinct context, so that an edited copy of its sentence does not count again."""

from collections.abc import Iterable

import numpy as np

from lm.data.fingerprints import combined

_MOST_RARE = 20  # occurrences
_CONTEXT_TOKENS = 4  # on each side


def counts_in_distinct_contexts(blocks: Iterable[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """Lowers `counts` where a rare word recurs between the same tokens. `blocks` are the text's word numbers."""
    is_rare = (counts > 1) & (counts <= _MOST_RARE)
    words = []
    contexts = []
    for block in blocks:
        places = np.flatnonzero(is_rare[block])
        padded = np.pad(block, _CONTEXT_TOKENS).astype(np.uint64)
        words.append(block[places])
        contexts.append(combined(*(padded[places + offset] for offset in range(2 * _CONTEXT_TOKENS + 1))))
    _, firsts = np.unique(np.concatenate(contexts), return_index=True)
    distinct = np.bincount(np.concatenate(words)[firsts], minlength=len(counts))
    return np.where(is_rare, np.minimum(counts, distinct), counts)
