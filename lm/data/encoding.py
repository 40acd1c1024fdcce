"""Turns a corpus into files of word ids. Memory use grows with the vocabulary and the number of lines.

The text is read once, numbering words as they first appear. The vocabulary is then chosen from
the training split's counts, and the numbers are translated into its ids.
"""

import dataclasses
import hashlib
import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from lm.data.answers import MARK_ID
from lm.data.choosing import choose_vocabulary, piece_vocabulary
from lm.data.config import SPLITS, DataConfig
from lm.data.contexts import counts_in_distinct_contexts
from lm.data.measure import ids_of, measure_text
from lm.data.sources import WHOLE, Source
from lm.data.text import FEWEST_LINES, CorpusText, corpus_text, text_between
from lm.data.text_measure import TextMeasure
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS, EOS_ID, UNK, UNK_ID, Vocabulary
from lm.system import memory
from lm.system.errors import UserError

ID = np.dtype("<i4")
_BLOCK = 1 << 22
_RESERVED = 2  # <eos> and <unk>
_BYTES_PER_WORD = 200  # what choosing the vocabulary adds for each distinct word


class SplitSummary(TypedDict):
    tokens: int
    unknown: int
    literal_unknown: int  # those of `unknown` that the text writes as <unk>
    hash: str
    measure: NotRequired[dict[str, Any]]  # a TextMeasure, for validation and the test
    overlap: NotRequired[float]  # the share of such a split that training has too


class _Numbered(NamedTuple):
    words: list[str]
    spans: dict[str, range]  # where each split is in the file of word numbers
    piece_sizes: list[int]


def encode_corpus(
    sources: Mapping[str, Source], config: DataConfig, vocabulary: Vocabulary | None, folder: Path
) -> dict[str, SplitSummary]:
    """Writes SPLIT.ids, counts.ids and the vocabulary's files. Returns each split's size, unknowns and hash."""
    with corpus_text(sources, config, folder) as text, tempfile.TemporaryFile(dir=folder) as file:
        if vocabulary is None and config.has_pieces:
            vocabulary = piece_vocabulary(text, config)
        tokenizer = Tokenizer(config, None if vocabulary is None else vocabulary.tokenizer_model)
        numbered = _number_words(text, tokenizer, file)
        counts = np.zeros(len(numbered.words), np.int64)
        for block in _blocks(file, numbered.spans["train"]):
            counts += np.bincount(block, minlength=len(counts))
        if vocabulary is None:
            distinct_counts = counts
            if not config.has_first_rules:
                without_copies = counts - _counts_in(text.training_copies(), tokenizer, numbered.words)
                distinct_counts = counts_in_distinct_contexts(_blocks(file, numbered.spans["train"]), without_copies)
            is_closed = WHOLE not in sources and _is_closed(counts, numbered.spans, text.copied)
            is_word = np.array([word != tokenizer.answer_mark for word in numbered.words])
            vocabulary = choose_vocabulary(
                numbered.words, counts * is_word, distinct_counts * is_word, is_closed, config
            )
        ids = ids_of(numbered.words, tokenizer, vocabulary).astype(ID)
        vocabulary.save(folder / "vocab.txt")
        counts_by_id = np.bincount(ids[ids != MARK_ID], counts[ids != MARK_ID], len(vocabulary))
        counts_by_id.astype("<i8").tofile(folder / "counts.ids")
        splits = {name: _write_split(file, span, ids, folder / f"{name}.ids") for name, span in numbered.spans.items()}
        for split in ("valid", "test"):
            splits[split]["measure"] = dataclasses.asdict(_measure(text, split, numbered, tokenizer, vocabulary))
        for split, share in text.overlap.items():
            splits[split]["overlap"] = share
        return splits


def _is_closed(counts: np.ndarray, spans: Mapping[str, range], copied: Mapping[str, float]) -> bool:
    """Returns whether the vocabulary is closed: validation and the test have no word that training lacks.

    Splits that have no new word only because they are tiny, or copied from training, do not count as closed.
    """
    if not counts[_RESERVED:].all():
        return False
    seen_once = np.count_nonzero(counts[_RESERVED:] == 1)
    if counts[UNK_ID] or seen_once <= 0.1 * len(counts):  # the text's vocabulary was limited beforehand
        return True
    new_tokens = sum(len(spans[split]) * (1 - share) for split, share in copied.items())
    new_words_if_open = new_tokens * seen_once / len(spans["train"])  # Good and Turing's estimate
    return bool(new_words_if_open >= 3)


def _counts_in(pieces: Iterable[str], tokenizer: Tokenizer, words: list[str]) -> np.ndarray:
    counter: Counter[str] = Counter()
    for tokens in tokenizer.stream(pieces):
        counter.update(tokens)
    return np.fromiter(map(counter.__getitem__, words), np.int64, len(words))


def measure_training_split(sources: Mapping[str, Source], config: DataConfig, vocabulary: Vocabulary) -> TextMeasure:
    """Measures the training split for bits per byte. This is seldom wanted, so `encode_corpus` leaves it out."""
    tokenizer = Tokenizer(config, vocabulary.tokenizer_model)
    with corpus_text(sources, config, None) as text, tempfile.TemporaryFile() as file:
        return _measure(text, "train", _number_words(text, tokenizer, file), tokenizer, vocabulary)


def _measure(
    text: CorpusText, split: str, numbered: _Numbered, tokenizer: Tokenizer, vocabulary: Vocabulary
) -> TextMeasure:
    span = numbered.spans[split]
    if WHOLE in text.readers:
        pieces = text_between(text.readers[WHOLE](), numbered.piece_sizes, tokenizer, span)
    else:
        pieces = text.readers[split]()
    return dataclasses.replace(measure_text(pieces, tokenizer, vocabulary), tokens=len(span))


def _write_split(file: IO[bytes], span: range, ids: np.ndarray, path: Path) -> SplitSummary:
    """Writes one split's ids to `path` and returns its summary. `ids` maps each word number in `file` to its id."""
    unknown = 0
    literal = 0
    digest = hashlib.sha256()
    with path.open("wb") as out:
        for numbers in _blocks(file, span):
            block = ids[numbers]
            unknown += int(np.count_nonzero(block == UNK_ID))
            literal += int(np.count_nonzero(numbers == UNK_ID))
            digest.update(block.data)
            out.write(block.data)
    return SplitSummary(tokens=len(span), unknown=unknown, literal_unknown=literal, hash=digest.hexdigest())


def _number_words(text: CorpusText, tokenizer: Tokenizer, file: IO[bytes]) -> _Numbered:
    numbers = defaultdict(itertools.count(_RESERVED).__next__, {EOS: EOS_ID, UNK: UNK_ID})
    splits = (WHOLE,) if WHOLE in text.readers else SPLITS
    spans = {}
    piece_sizes = []
    total = 0
    for split in splits:
        first = total
        has_words = False
        for tokens in tokenizer.stream(text.readers[split]()):
            block = np.fromiter(map(numbers.__getitem__, tokens), ID, len(tokens))
            file.write(block.data)
            piece_sizes.append(len(block))
            total += len(block)
            has_words = has_words or bool(block.any())  # <eos> is 0
            what = f"a vocabulary of over {len(numbers):,} words"
            memory.require(len(numbers) * _BYTES_PER_WORD, what, "use less text, or data.tokenizer=sentencepiece")
        if not has_words:
            raise UserError(f"{text.names[split]} is empty; give a file with some words in it")
        spans[split] = range(first, total)
    if WHOLE in spans:
        spans = _split_by_lines(file, spans[WHOLE])
    return _Numbered(list(numbers), spans, piece_sizes)


def _blocks(file: IO[bytes], span: range) -> Iterator[np.ndarray]:
    for first in span[::_BLOCK]:
        file.seek(first * ID.itemsize)
        yield np.frombuffer(file.read(min(_BLOCK, span.stop - first) * ID.itemsize), ID)


def _split_by_lines(file: IO[bytes], span: range) -> dict[str, range]:
    """Splits as `data.rules=1` does: 90/5/5 by contiguous lines, or by tokens when there are too few lines."""
    lines = sum(int(np.count_nonzero(block == EOS_ID)) for block in _blocks(file, span))
    if lines >= FEWEST_LINES:
        train_end, valid_end = _ends_of_lines(file, span, [lines * 90 // 100, lines * 95 // 100])
    else:
        train_end = len(span) * 90 // 100
        valid_end = len(span) * 95 // 100
    return {"train": range(train_end), "valid": range(train_end, valid_end), "test": range(valid_end, len(span))}


def _ends_of_lines(file: IO[bytes], span: range, line_numbers: list[int]) -> list[int]:
    """Returns the position after the <eos> of each line in `line_numbers`. Lines count from 1."""
    positions = []
    lines_before = 0
    for first, block in zip(span[::_BLOCK], _blocks(file, span), strict=True):
        ends = np.flatnonzero(block == EOS_ID)
        for line in line_numbers:
            index = line - lines_before - 1
            if 0 <= index < len(ends):
                positions.append(first + int(ends[index]) + 1)
        lines_before += len(ends)
    return positions
