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
from typing import IO, Any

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
_BYTES_PER_WORD = 200  # what choosing the vocabulary adds for each distinct word
_FEWEST_LINES = 20  # for 5% of them to be a line


def encode_corpus(
    sources: Mapping[str, Path | bytes], config: DataConfig, vocabulary: Vocabulary | None, folder: Path
) -> dict[str, Any]:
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
        np.bincount(ids, counts, len(vocabulary)).astype("<i8").tofile(folder / "counts.ids")

        summary = {}
        for split, span in spans.items():
            unknown, digest = 0, hashlib.sha256()
            with (folder / f"{split}.ids").open("wb") as out:
                for block in _blocks(file, span):
                    block = ids[block]
                    unknown += int(np.count_nonzero(block == UNK_ID))
                    digest.update(block.data)
                    out.write(block.data)
            summary[split] = {"tokens": len(span), "unknown": unknown, "hash": digest.hexdigest()}
    return summary


def _number_words(
    sources: Mapping[str, Path | bytes], config: DataConfig, file: IO[bytes]
) -> tuple[list[str], dict[str, range]]:
    tokenizer = Tokenizer(config)
    numbers = defaultdict(itertools.count(2).__next__, {EOS: EOS_ID, UNK: UNK_ID})
    spans, total = {}, 0
    with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, leave=False) as progress:
        for split in [WHOLE] if WHOLE in sources else SPLITS:
            first, has_words = total, False
            for tokens in tokenizer.stream(read_text(sources[split], config.encoding)):
                block = np.fromiter(map(numbers.__getitem__, tokens), ID, len(tokens))
                file.write(block.data)
                total, has_words = total + len(block), has_words or bool(block.any())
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
    cuts = [len(span) * 90 // 100, len(span) * 95 // 100]
    if lines >= _FEWEST_LINES:
        wanted, cuts, seen = [lines * 90 // 100, lines * 95 // 100], [], 0
        for first, block in zip(span[::_BLOCK], _blocks(file, span), strict=True):
            ends = np.flatnonzero(block == EOS_ID)
            cuts += [first + int(ends[n - seen - 1]) + 1 for n in wanted if seen < n <= seen + len(ends)]
            seen += len(ends)
    return {split: range(a, b) for split, (a, b) in zip(SPLITS, itertools.pairwise([0, *cuts, len(span)]), strict=True)}


def _choose_vocabulary(words: list[str], counts: np.ndarray, config: DataConfig) -> Vocabulary:
    order = np.argsort(-counts[2:], kind="stable") + 2
    kept = order[counts[order] >= config.min_count][: config.max_vocab and config.max_vocab - 2]
    if not len(kept) and config.min_count > 1:
        raise UserError(f"no word occurs data.min_count={config.min_count} times in the training text; lower it")
    return Vocabulary([EOS, UNK, *(words[number] for number in kept)])
