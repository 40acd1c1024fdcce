"""Turns text into tokens, and tokens back into text, as a data configuration asks."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping

from lm.data.config import DataConfig
from lm.data.splitters.base import Span, Splitter
from lm.data.splitters.characters import CharacterSplitter
from lm.data.splitters.pieces import PieceSplitter
from lm.data.splitters.torchtext import TorchtextSplitter
from lm.data.splitters.words import WordSplitter
from lm.data.tidying import Tidier
from lm.data.vocabulary import EOS
from lm.text.languages import own_lower_case

_LINE_BREAK = re.compile(r"\r\n?|\n")


def _splitter(name: str, model: bytes | None, answer_mark: str | None) -> Splitter:
    if name == "whitespace":
        return Splitter()
    if name == "words":
        return WordSplitter()
    if name == "characters":
        return CharacterSplitter(answer_mark)
    if name == "sentencepiece":
        if model is None:
            raise ValueError("a sentencepiece tokenizer needs its vocabulary's tokenizer_model")
        return PieceSplitter(model)
    return TorchtextSplitter(name)


def tidier_for(config: DataConfig, keeps_marks: bool = False) -> Tidier:
    return Tidier(marks=not keeps_marks, italics=config.is_prose or config.tokenizer == "words")


def special_capitals(config: DataConfig) -> dict[str, str]:
    """Maps each capital that `str.lower` gets wrong in the text's language to its lower-case letter."""
    return own_lower_case(config.language) if config.rules >= 3 else {}


def lower_case(text: str, special: Mapping[str, str]) -> str:
    for capital, small in special.items():
        text = text.replace(capital, small)
    return text.lower()


class Tokenizer:
    """Splits text into tokens, and joins tokens into text.

    `words` and `spans` tidy their line. `stream` takes text that `tidier` has been through, or that needs no tidying.
    """

    def __init__(self, config: DataConfig, model: bytes | None = None, keeps_marks: bool = False) -> None:
        self.tidier = tidier_for(config, keeps_marks)
        self._keep_blank_lines = config.keep_blank_lines and not config.is_prose
        self.has_characters = config.tokenizer == "characters"
        self.lower = functools.partial(lower_case, special=special_capitals(config))
        self.answer_mark = (
            self.lower(config.answer_mark) if config.answer_mark and config.lowercase else config.answer_mark
        )
        self._splitter = _splitter(config.tokenizer, model, self.answer_mark)
        self.folds_case = config.lowercase or self._splitter.folds_case
        self._lowercase = config.lowercase or (self.folds_case and config.rules >= 3)

    def words_of_lines(self, text: str) -> list[str]:
        """Returns the tokens of one or more lines, with <eos> between the lines. Answer marks are kept."""
        if "\n" not in text and "\r" not in text:
            return self.words(text)
        lines = map(self.words, _LINE_BREAK.split(text.rstrip("\r\n")))
        return [word for line in lines if line or self._keep_blank_lines for word in [*line, EOS]][:-1]

    def words(self, line: str) -> list[str]:
        line = self.tidier.line(line)
        return self._splitter.split(self.lower(line) if self._lowercase else line)

    def unmarked(self, tokens: list[str]) -> list[str]:
        """Returns the tokens without the answer marks, which a model never reads."""
        return tokens if self.answer_mark is None else [token for token in tokens if token != self.answer_mark]

    def spans(self, line: str) -> list[Span] | None:
        """Returns where in `line` each `unmarked` token is, or None for torchtext's tokenizers, which cannot tell."""
        spans = self._spans(line)
        if spans is None or self.answer_mark is None:
            return spans
        return [span for span, token in zip(spans, self.words(line), strict=True) if token != self.answer_mark]

    def _spans(self, line: str) -> list[Span] | None:
        text = self.tidier.line(line)
        if text == line and not self._lowercase:
            return self._splitter.spans(line)
        places = self.tidier.places(line)
        if self._lowercase:
            places = [place for place, character in zip(places, text, strict=True) for _ in self.lower(character)]
            text = self.lower(text)  # Lower-casing can lengthen the text.
        spans = self._splitter.spans(text)
        if spans is None:
            return None
        places.append(len(line))
        return [(places[start], places[end - 1] + 1 if end > start else places[start]) for start, end in spans]

    def join(self, tokens: Iterable[str]) -> Iterator[str]:
        """Yields the text that each token adds, with a line break for each <eos>."""
        return self._splitter.join(tokens)

    def stream(self, pieces: Iterable[str]) -> Iterator[list[str]]:
        """Yields the tokens of each piece from `read_text`, with <eos> at every line's end."""
        split = self._splitter.split
        line_has_words = False
        for piece in pieces:
            tokens: list[str] = []
            if self._lowercase:
                piece = self.lower(piece)
            *lines, unfinished = piece.split("\n")
            for words in map(split, lines):
                if words or line_has_words or self._keep_blank_lines:
                    tokens += words
                    tokens.append(EOS)
                line_has_words = False
            if words := self._splitter.split_unfinished(unfinished):
                tokens += words
                line_has_words = True
            yield tokens
