"""The text of a corpus's splits, ready to be tokenised, and read as often as needed."""

import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lm.data.config import DataConfig
from lm.data.layout import Layout
from lm.data.passages import deal_characters, deal_passages
from lm.data.reading import name_of, read_text
from lm.data.sources import WHOLE, Source, files_of
from lm.data.tokenizer import Tokenizer

FEWEST_LINES = 20  # for 5% of them to be a line
_LINE = re.compile(r"[^\n]*\n")
_WORD = re.compile(r"\s*\S+[^\S\n]*")


@dataclass(frozen=True)
class CorpusText:
    sources: Mapping[str, Source]
    encoding: str
    layout: Layout

    def pieces(self, split: str) -> Iterator[str]:
        """As `read_text` gives them. `split` is a key of `sources`."""
        for file in files_of(self.sources[split]):
            yield from self.layout.text(read_text(file, self.encoding), name_of(file))

    def name(self, split: str) -> str:
        first, *others = files_of(self.sources[split])
        return f"{name_of(first)} (with {len(others)} other files)" if others else name_of(first)

    def training_pieces(self) -> Iterator[str]:
        """For learning a tokenizer, before which a single file's split can only be foreseen."""
        if WHOLE not in self.sources:
            return self.pieces("train")
        lines = sum(line.endswith("\n") for line in self._lines())
        return _first_lines(self._lines(), lines * 90 // 100)

    def has_few_lines(self) -> bool:
        line_ends = (line for line in self._lines() if line.endswith("\n"))
        return len(list(itertools.islice(line_ends, FEWEST_LINES))) < FEWEST_LINES

    def _lines(self) -> Iterator[str]:
        """Those with words. A very long one comes in parts."""
        return (line for piece in self.pieces(WHOLE) for line in re.findall(r"\S[^\n]*\n?", piece))


def _first_lines(lines: Iterable[str], count: int) -> Iterator[str]:
    for line in lines:
        if not count:
            return
        yield line
        count -= line.endswith("\n")


@contextmanager
def corpus_text(sources: Mapping[str, Source], config: DataConfig, scratch: Path | None) -> Iterator[CorpusText]:
    """Text that is split before it is tokenised goes into temporary files under `scratch`."""
    text = CorpusText(sources, config.encoding, Layout(config.is_prose, config.column, config.keyed))
    deal = _dealer(text, config)
    if deal is None:
        yield text
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield CorpusText(deal(text.pieces(WHOLE), Path(folder), text.name(WHOLE)), "utf-8", Layout())


def _dealer(text: CorpusText, config: DataConfig) -> Callable[[Iterable[str], Path, str], dict[str, Path]] | None:
    if WHOLE not in text.sources:
        return None
    if config.is_prose:
        return deal_passages
    # The other tokenizers keep the split by tokens that saved runs were trained on.
    if config.tokenizer in ("words", "sentencepiece") and text.has_few_lines():
        return deal_characters
    return None


def text_between(pieces: Iterable[str], sizes: Sequence[int], tokenizer: Tokenizer, span: range) -> Iterator[str]:
    """The text of the tokens in `span`, to the nearest word. `sizes` has the tokens of each piece."""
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
    """Takes whole lines while they fit, and then words."""
    end = 0
    for unit in (_LINE, _WORD):
        while count and (match := unit.match(piece, end)):
            (tokens,) = tokenizer.stream([match[0]])
            if len(tokens) > count:
                break
            count -= len(tokens)
            end = match.end()
    return end
