"""Chooses a vocabulary: from the words' counts, from a SentencePiece model, or by adding to an older one."""

from pathlib import Path

import numpy as np

from lm.data.config import DataConfig
from lm.data.splitters import pieces
from lm.data.text import CorpusText
from lm.data.tokenizer import lower_case, special_capitals
from lm.data.vocabulary import EOS, UNK, Vocabulary
from lm.system.errors import UserError

_RESERVED = [EOS, UNK]


def choose_vocabulary(
    words: list[str], counts: np.ndarray, distinct_counts: np.ndarray, is_closed: bool, config: DataConfig
) -> Vocabulary:
    """Keeps the words that are frequent enough, from the most frequent down. `words` start with <eos> and <unk>.

    `counts` are theirs in the training split, and `distinct_counts` those with a copied passage taken once.
    `is_closed` says that the user's own splits have no word which training lacks.
    """
    first = len(_RESERVED)
    least = _least_count(config, is_closed)
    by_frequency = np.argsort(-counts[first:], kind="stable") + first
    is_frequent = (distinct_counts if least > 1 else counts)[by_frequency] >= least
    kept = [words[number] for number in by_frequency[is_frequent]]
    if config.max_vocab is not None:
        kept = kept[: config.max_vocab - first]
    if not kept and least > 1:
        raise UserError(
            f"no word occurs {least} times in the training text, with copies counted once; "
            "add text, lower data.min_count, or use data.tokenizer=sentencepiece"
        )
    return Vocabulary(_RESERVED + kept)


def _least_count(config: DataConfig, is_closed: bool) -> int:
    """Returns how often a word must occur to enter the vocabulary.

    By default a word that is seen once stays out: that trains <unk>, and keeps the word out of the model's folder.
    """
    if config.min_count is not None:
        return config.min_count
    keeps_all = not config.is_prose if config.has_first_rules else is_closed
    return 1 if keeps_all else 2


def piece_vocabulary(text: CorpusText, config: DataConfig) -> Vocabulary:
    if config.tokenizer_model is not None:
        return pieces.vocabulary_of(pieces.read_model(Path(config.tokenizer_model)))
    sample = text.distinct_training()
    if config.lowercase:
        sample = (lower_case(piece, special_capitals(config)) for piece in sample)
    least_count = 1 if config.has_first_rules else 2  # a character can be a whole word
    return pieces.vocabulary_of(pieces.train_model(sample, config.max_vocab, least_count))


def grown_vocabulary(old: Vocabulary, new: Vocabulary, max_vocab: int | None) -> Vocabulary:
    """Returns `old` with the words that only `new` has appended, up to `max_vocab`. The old words keep their ids."""
    added = [word for word in new.words if word not in old.ids]
    if max_vocab is not None:
        if max_vocab <= len(old):
            raise UserError(
                f"data.max_vocab={max_vocab} leaves no room beside the model's {len(old):,} words; raise it"
            )
        added = added[: max_vocab - len(old)]
    return Vocabulary(old.words + added)
