"""Turns a corpus into files of word ids, in memory that follows the vocabulary alone.

The text is read once, numbering words as they first appear. The vocabulary is then chosen from
the training split's counts, and the numbers are translated into its ids.
"""

import hashlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TypedDict

import numpy as np
from tqdm import tqdm

from lm.data.config import SPLITS, DataConfig
from lm.data.reading import read_text
from lm.data.sources import WHOLE
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS, EOS_ID, UNK, UNK_ID, Vocabulary
from lm.system import memory
from lm.system.errors import UserError

ID = np.dtype("<i4")
_BLOCK = 1 << 22
_RESERVED = 2  # <eos> and <unk>
_BYTES_PER_WORD = 200  # what choosing the vocabulary adds for each distinct word
_FEWEST_LINES = 20  # for 5% of them to be a line


class SplitSummary(TypedDict):
    tokens: int
    unknown: int
    hash: str


def encode_corpus(
    sources: Mapping[str, Path | bytes], config: DataConfig, vocabulary: Vocabulary | None, folder: Path
) -> dict[str, SplitSummary]:
    """Writes SPLIT.ids, counts.ids and vocab.txt. Returns each split's size, unknowns and hash."""
    with tempfile.TemporaryFile(dir=folder) as file:
        words, spans = _number_words(sources, config, file)
        if WHOLE in spans:
            spans = _split_by_lines(file, spans[WHOLE])
        counts = np.zeros(len(words), np.int64)
        for block in _blocks(file, spans["train"]):
            counts += np.bincount(block, minlength=len(words))
        vocabulary = vocabulary or _choose_vocabulary(words, counts, config)
        ids = np.array(vocabulary.encode(words), ID)
        vocabulary.save(folder / "vocab.txt")
        counts_by_id = np.bincount(ids, counts, len(vocabulary))
        counts_by_id.astype("<i8").tofile(folder / "counts.ids")
        return {split: _write_split(file, span, ids, folder / f"{split}.ids") for split, span in spans.items()}


def _write_split(file: IO[bytes], span: range, ids: np.ndarray, path: Path) -> SplitSummary:
    """`ids` has the vocabulary's id for each word number in `file`."""
    unknown = 0
    digest = hashlib.sha256()
    with path.open("wb") as out:
        for numbers in _blocks(file, span):
            block = ids[numbers]
            unknown += int(np.count_nonzero(block == UNK_ID))
            digest.update(block.data)
            out.write(block.data)
    return SplitSummary(tokens=len(span), unknown=unknown, hash=digest.hexdigest())


def _number_words(
    sources: Mapping[str, Path | bytes], config: DataConfig, file: IO[bytes]
) -> tuple[list[str], dict[str, range]]:
    tokenizer = Tokenizer(config)
    numbers = defaultdict(itertools.count(_RESERVED).__next__, {EOS: EOS_ID, UNK: UNK_ID})
    splits = (WHOLE,) if WHOLE in sources else SPLITS
    spans = {}
    total = 0
    with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, leave=False, disable=None) as progress:
        for split in splits:
            first = total
            has_words = False
            for tokens in tokenizer.stream(read_text(sources[split], config.encoding)):
                block = np.fromiter(map(numbers.__getitem__, tokens), ID, len(tokens))
                file.write(block.data)
                total += len(block)
                has_words = has_words or bool(block.any())  # <eos> is 0
                progress.update(len(block))
                what = f"a vocabulary of over {len(numbers):,} words"
                memory.require(len(numbers) * _BYTES_PER_WORD, what, "use less text, or data.tokenizer=basic_english")
            if not has_words:
                raise UserError(f"{sources[split]!s} is empty; give a file with some words in it")
            spans[split] = range(first, total)
    return list(numbers), spans


def _blocks(file: IO[bytes], span: range) -> Iterator[np.ndarray]:
    for first in span[::_BLOCK]:
        file.seek(first * ID.itemsize)
        yield np.frombuffer(file.read(min(_BLOCK, span.stop - first) * ID.itemsize), ID)


def _split_by_lines(file: IO[bytes], span: range) -> dict[str, range]:
    """90/5/5 by contiguous lines; by tokens when there are too few lines for that."""
    lines = sum(int(np.count_nonzero(block == EOS_ID)) for block in _blocks(file, span))
    if lines >= _FEWEST_LINES:
        train_end, valid_end = _ends_of_lines(file, span, [lines * 90 // 100, lines * 95 // 100])
    else:
        train_end = len(span) * 90 // 100
        valid_end = len(span) * 95 // 100
    return {"train": range(train_end), "valid": range(train_end, valid_end), "test": range(valid_end, len(span))}


def _ends_of_lines(file: IO[bytes], span: range, line_numbers: list[int]) -> list[int]:
    """The position after each line's <eos>. Lines count from 1."""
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


def _choose_vocabulary(words: list[str], counts: np.ndarray, config: DataConfig) -> Vocabulary:
    by_frequency = np.argsort(-counts[_RESERVED:], kind="stable") + _RESERVED
    kept = by_frequency[counts[by_frequency] >= config.min_count]
    if config.max_vocab is not None:
        kept = kept[: config.max_vocab - _RESERVED]
    if not len(kept) and config.min_count > 1:
        raise UserError(f"no word occurs data.min_count={config.min_count} times in the training text; lower it")
    return Vocabulary([EOS, UNK, *(words[number] for number in kept)])
