"""Chooses a vocabulary: from the words' counts, from a SentencePiece model, or by adding to an older one."""

from pathlib import Path

import numpy as np

from lm.data.config import DataConfig
from lm.data.misreading import is_unsegmented
from lm.data.spelling import examples_among
from lm.data.splitters import pieces
from lm.data.text import CorpusText
from lm.data.vocabulary import EOS, UNK, Vocabulary, spelling_extras
from lm.system.errors import UserError

_RESERVED = [EOS, UNK]


def choose_vocabulary(words: list[str], counts: np.ndarray, config: DataConfig) -> Vocabulary:
    """`words` start with <eos> and <unk>, and `counts` are theirs in the training split."""
    first = len(_RESERVED)
    by_frequency = np.argsort(-counts[first:], kind="stable") + first
    seen = [words[number] for number in by_frequency[counts[by_frequency] > 0]]
    kept = seen[: np.count_nonzero(counts[first:] >= config.min_count)]
    if config.max_vocab is not None:
        kept = kept[: config.max_vocab - first]
    if not kept and config.min_count > 1:
        cure = "lower it"
        if is_unsegmented(seen[:1000]):
            cure = "the text has no spaces between its words, so use data.tokenizer=sentencepiece"
        raise UserError(f"no word occurs data.min_count={config.min_count} times in the training text; {cure}")
    extras = {} if len(kept) == len(seen) else spelling_extras(examples_among(seen))
    return Vocabulary(_RESERVED + kept, extras)


def piece_vocabulary(text: CorpusText, config: DataConfig) -> Vocabulary:
    if config.tokenizer_model is not None:
        return pieces.vocabulary_of(pieces.read_model(Path(config.tokenizer_model)))
    sample = (piece.lower() if config.lowercase else piece for piece in text.training_pieces())
    return pieces.vocabulary_of(pieces.train_model(sample, config.max_vocab))


def grown_vocabulary(old: Vocabulary, new: Vocabulary, max_vocab: int | None) -> Vocabulary:
    """The old words keep their ids."""
    added = [word for word in new.words if word not in old.ids]
    if max_vocab is not None:
        if max_vocab <= len(old):
            raise UserError(
                f"data.max_vocab={max_vocab} leaves no room beside the model's {len(old):,} words; raise it"
            )
        added = added[: max_vocab - len(old)]
    examples = list(dict.fromkeys([*old.spelling_examples, *new.spelling_examples]))
    return Vocabulary(old.words + added, spelling_extras(examples_among(examples)))
