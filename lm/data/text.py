"""The text of a corpus's splits, ready to be tokenised, and read as often as needed."""

import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from lm.data.config import DataConfig
from lm.data.fingerprints import STOCK_PHRASE, Likeness
from lm.data.first_split import deal_characters, deal_passages
from lm.data.holding_out import hold_out
from lm.data.overlap import COMPARING, find_overlaps
from lm.data.second_split import LikenessOfBytes
from lm.data.sources import WHOLE, Source, files_of
from lm.data.spool import LONGEST_WHOLE_LINE, Spool
from lm.data.tokenizer import Tokenizer, tidier_for
from lm.system import progress
from lm.system.errors import UserError
from lm.text import kinds, misreading
from lm.text.files import TextFile
from lm.text.layout import NEWEST_RULES, Layout
from lm.text.reading import name_of, read_text, whole_lines

FEWEST_LINES = 20  # for 5% of them to be a line
_HELD_OUT = ("valid", "test")
_COUNTING_COPIES = "Counting the copies"
_SAMPLING = "Sampling the text"
_LINE = re.compile(r"[^\n]*\n")
_WORD = re.compile(r"\s*\S+[^\S\n]*")

Reader = Callable[[], Iterator[str]]  # each call gives a text's pieces anew, as `read_text` does


@dataclass(frozen=True)
class CorpusText:
    readers: Mapping[str, Reader]  # by split; with `data.rules=1` there may be just one, for WHOLE
    names: Mapping[str, str]  # what messages call the text of each reader
    distinct_training: Reader  # what a tokenizer may learn from
    training_copies: Reader = lambda: iter(())  # the rest of the training split
    overlap: dict[str, float] = field(default_factory=dict)  # the share of a held-out split that training has too
    # like `overlap`, but without short lines, which repeat by chance
    copied: dict[str, float] = field(default_factory=dict)


def _documents(source: Source, config: DataConfig) -> Iterator[Iterator[str]]:
    """Yields the pieces of each file in turn. The first file's start is checked for signs of another layout."""
    layout = Layout(config.is_prose, config.column, config.keyed, config.language, config.training_rules)
    as_written = config.as_written or config.has_first_rules
    is_new_run = config.rules == NEWEST_RULES  # A run with older rules has passed the checks of its own release.
    with progress.task("Reading the text", _size_of(source, config), "B") as task:
        for number, path in enumerate(files_of(source)):
            file = TextFile(path, config.encoding, misreading.KEYS, as_written, config.rules)
            pieces = _counted(file.text(layout, checks_look=number == 0 and is_new_run), task.update)
            yield pieces if config.has_first_rules else tidier_for(config).pieces(pieces)


def _size_of(source: Source, config: DataConfig) -> int | None:
    """Returns about how many bytes of text the source has, or None if its files' sizes do not tell."""
    files = files_of(source)
    plain = [file for file in files if isinstance(file, Path) and not kinds.is_compressed(file)]
    if config.column is not None or config.encoding != "utf-8" or len(plain) < len(files):
        return None
    return sum(file.stat().st_size for file in plain)


def _counted(pieces: Iterable[str], add_bytes: Callable[[int], object]) -> Iterator[str]:
    for piece in pieces:
        yield piece
        add_bytes(len(piece.encode(errors="surrogatepass")))


def _pieces(source: Source, config: DataConfig) -> Iterator[str]:
    return itertools.chain.from_iterable(_documents(source, config))


def _name(source: Source) -> str:
    first, *others = files_of(source)
    return f"{name_of(first)} (with {len(others)} other files)" if others else name_of(first)


def _filled_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yields the lines that have words. A very long line comes in parts."""
    return (line for piece in pieces for line in re.findall(r"\S[^\n]*\n?", piece))


def _has_few_lines(pieces: Iterable[str]) -> bool:
    line_ends = (line for line in _filled_lines(pieces) if line.endswith("\n"))
    return len(list(itertools.islice(line_ends, FEWEST_LINES))) < FEWEST_LINES


def _first_nine_tenths(whole: Reader) -> Iterator[str]:
    """Yields the first 90% of the lines, which will train, for a tokenizer to learn from before tokens are split."""
    count = sum(line.endswith("\n") for line in _filled_lines(whole())) * 90 // 100
    for line in _filled_lines(whole()):
        if not count:
            return
        yield line
        count -= line.endswith("\n")


@contextmanager
def corpus_text(sources: Mapping[str, Source], config: DataConfig, scratch: Path | None) -> Iterator[CorpusText]:
    """Splits the text if need be, and finds its copies. It keeps temporary files under `scratch`."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        if config.has_first_rules:
            yield _by_first_rules(sources, config, Path(folder))
            return
        source = sources[WHOLE if WHOLE in sources else "train"]
        _check_start(source, config)
        cuts_every_line = not config.is_prose and _has_few_lines(_pieces(source, config))
        likeness = LikenessOfBytes() if config.rules == 2 else Likeness()
        with Path(folder, "spool").open("w+b") as file:
            spool = Spool(_documents(source, config), file, 0 if cuts_every_line else LONGEST_WHOLE_LINE, likeness)
            yield _split_here(spool, sources, config) if WHOLE in sources else _split_by_user(spool, sources, config)


def _check_start(source: Source, config: DataConfig) -> None:
    start = next(filter(str.strip, _pieces(source, config)), None)
    if start is None:
        raise UserError(f"{_name(source)} is empty; give a file with some words in it")
    if config.tokenizer not in ("words", "sentencepiece", "characters") and not config.as_written:
        misreading.check_segmented(start, _name(source))


def _split_here(spool: Spool, sources: Mapping[str, Source], config: DataConfig) -> CorpusText:
    """Holds out validation and test splits from the text.

    If the user has supplied one of the two, everything that is held out goes to the other.
    """
    name = _name(sources[WHOLE])
    masks, overlap = hold_out(spool, config.is_prose, name, config.rules)
    readers: dict[str, Reader] = {
        split: partial(spool.pieces, mask, f"Tokenising {split}") for split, mask in masks.items()
    }
    names = dict.fromkeys(masks, name)
    distinct = partial(spool.pieces, masks["train"] & ~spool.is_copy)
    for given, missing in (_HELD_OUT, _HELD_OUT[::-1]):
        if given in sources:
            readers[missing] = partial(spool.pieces, masks["valid"] | masks["test"], f"Tokenising {missing}")
            readers[given] = partial(_pieces, sources[given], config)
            names[given] = _name(sources[given])
            held_out = [whole_lines(readers[split]()) for split in _HELD_OUT]
            found = find_overlaps(spool.likeness, distinct(COMPARING), spool.fingerprints[masks["train"]], held_out)
            overlap = {split: each.share() for split, each in zip(_HELD_OUT, found, strict=True)}
    copies = partial(spool.pieces, masks["train"] & spool.is_copy, _COUNTING_COPIES)
    return CorpusText(readers, names, partial(distinct, _SAMPLING), copies, overlap)


def _split_by_user(training: Spool, sources: Mapping[str, Source], config: DataConfig) -> CorpusText:
    readers: dict[str, Reader] = {split: partial(_pieces, sources[split], config) for split in _HELD_OUT}
    distinct = partial(training.pieces, ~training.is_copy)
    held_out = [whole_lines(readers[split]()) for split in _HELD_OUT]
    found = find_overlaps(training.likeness, distinct(COMPARING), training.fingerprints, held_out)
    overlaps = dict(zip(_HELD_OUT, found, strict=True))
    return CorpusText(
        readers=readers | {"train": partial(training.pieces, np.ones_like(training.is_copy), "Tokenising train")},
        names={split: _name(source) for split, source in sources.items()},
        distinct_training=partial(distinct, _SAMPLING),
        training_copies=partial(training.pieces, training.is_copy, _COUNTING_COPIES),
        overlap={split: overlap.share() for split, overlap in overlaps.items()},
        copied={split: overlap.share(STOCK_PHRASE) for split, overlap in overlaps.items()},
    )


def _by_first_rules(sources: Mapping[str, Source], config: DataConfig, folder: Path) -> CorpusText:
    readers: dict[str, Reader] = {split: partial(_pieces, source, config) for split, source in sources.items()}
    names = {split: _name(source) for split, source in sources.items()}
    if WHOLE not in sources:
        return CorpusText(readers, names, readers["train"])
    whole = readers[WHOLE]
    if config.is_prose:
        paths = deal_passages(whole(), folder, names[WHOLE])
    elif config.tokenizer in ("words", "sentencepiece") and _has_few_lines(whole()):
        paths = deal_characters(whole(), folder, names[WHOLE])
    else:
        return CorpusText(readers, names, partial(_first_nine_tenths, whole))
    readers = {split: partial(read_text, path) for split, path in paths.items()}
    return CorpusText(readers, dict.fromkeys(paths, names[WHOLE]), readers["train"])


def text_between(pieces: Iterable[str], sizes: Sequence[int], tokenizer: Tokenizer, span: range) -> Iterator[str]:
    """Yields the text of the tokens in `span`, to the nearest word. `sizes` has each piece's number of tokens."""
    first = 0
    for piece, size in zip(pieces, sizes, strict=False):
        if first >= span.stop:
            return
        if first + size > span.start:
            start = _end_of_tokens(piece, span.start - first, tokenizer) if span.start > first else 0
            stop = _end_of_tokens(piece, span.stop - first, tokenizer) if span.stop < first + size else len(piece)
            yield piece[start:stop]
        first += size


def _end_of_tokens(piece: str, count: int, tokenizer: Tokenizer) -> int:
    """Returns where the first `count` tokens of `piece` end, taking whole lines while they fit and then words."""
    end = 0
    for unit in (_LINE, _WORD):
        while count and (match := unit.match(piece, end)):
            (tokens,) = tokenizer.stream([match[0]])
            if len(tokens) > count:
                break
            count -= len(tokens)
            end = match.end()
    return end
