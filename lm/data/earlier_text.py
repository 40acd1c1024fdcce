"""Adds the training text of the `init_from` model to the overlap that is reported as "also in train"."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from lm.data.corpus import Corpus
from lm.data.fingerprints import Likeness
from lm.data.overlap import find_overlaps
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import UNK_ID
from lm.text.reading import whole_lines

_HELD_OUT = ("valid", "test")
_BLOCK = 1 << 18


def with_earlier_texts(corpus: Corpus, tokenizer: Tokenizer, earlier: Sequence[np.ndarray], known_words: int) -> Corpus:
    """Returns the corpus with `overlap` measured against both its own training split and the `earlier` texts.

    The texts share the ids of the corpus's first `known_words` words. Any later word is compared as <unk>.
    """
    words = corpus.vocabulary.words
    spellings = np.array(["".join(tokenizer.join([word])) for word in words], object)
    spellings[known_words:] = spellings[UNK_ID]

    def pieces(*texts: np.ndarray) -> Iterator[str]:
        for ids in texts:
            for first in range(0, len(ids), _BLOCK):
                yield "".join(spellings[ids[first : first + _BLOCK]])
            yield "\n"

    def lines(*texts: np.ndarray) -> Iterator[list[str]]:
        return whole_lines(part for piece in pieces(*texts) for part in _cut_after_last_line(piece))

    likeness = Likeness()
    training = [corpus.ids["train"], *earlier]
    training_lines = np.concatenate([likeness.fingerprints(likeness.essentials(batch)) for batch in lines(*training)])
    held_out = [lines(corpus.ids[split]) for split in _HELD_OUT]
    overlaps = find_overlaps(likeness, pieces(*training), training_lines, held_out)
    shares = {
        split: max(overlap.share(), corpus.overlap.get(split, 0.0))
        for split, overlap in zip(_HELD_OUT, overlaps, strict=True)
    }
    return dataclasses.replace(corpus, overlap=shares)


def _cut_after_last_line(piece: str) -> tuple[str, str]:
    end = piece.rfind("\n") + 1
    return piece[:end], piece[end:]
