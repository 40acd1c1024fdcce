"""Turns text into tokens, and tokens back into text, as a data configuration asks."""

from collections.abc import Iterable, Iterator

from lm.data.config import DataConfig
from lm.data.splitters.base import Span, Splitter
from lm.data.splitters.characters import CharacterSplitter
from lm.data.splitters.pieces import PieceSplitter
from lm.data.splitters.torchtext import TorchtextSplitter
from lm.data.splitters.words import WordSplitter
from lm.data.tidying import Tidier
from lm.data.vocabulary import EOS


def _splitter(name: str, model: bytes | None) -> Splitter:
    if name == "whitespace":
        return Splitter()
    if name == "words":
        return WordSplitter()
    if name == "characters":
        return CharacterSplitter()
    if name == "sentencepiece":
        if model is None:
            raise ValueError("a sentencepiece tokenizer needs its vocabulary's tokenizer_model")
        return PieceSplitter(model)
    return TorchtextSplitter(name)


def tidier_for(config: DataConfig, keeps_marks: bool = False) -> Tidier:
    return Tidier(marks=not keeps_marks, italics=config.is_prose or config.tokenizer == "words")


class Tokenizer:
    """Splits text into tokens, and joins tokens into text.

    `words` and `spans` tidy their line. `stream` takes text that `tidier` has been through, or that needs no tidying.
    """

    def __init__(self, config: DataConfig, model: bytes | None = None, keeps_marks: bool = False) -> None:
        self.tidier = tidier_for(config, keeps_marks)
        self._lowercase = config.lowercase
        self._keep_blank_lines = config.keep_blank_lines and not config.is_prose
        self._splitter = _splitter(config.tokenizer, model)
        self.has_characters = config.tokenizer == "characters"
        self.folds_case = config.lowercase or self._splitter.folds_case

    def words(self, line: str) -> list[str]:
        line = self.tidier.line(line)
        return self._splitter.split(line.lower() if self._lowercase else line)

    def spans(self, line: str) -> list[Span] | None:
        """Returns where in `line` each of its tokens is, or None for torchtext's tokenizers, which cannot tell."""
        text = self.tidier.line(line)
        if text == line and not self._lowercase:
            return self._splitter.spans(line)
        places = self.tidier.places(line)
        if self._lowercase:
            places = [place for place, character in zip(places, text, strict=True) for _ in character.lower()]
            text = text.lower()  # which may be longer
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
                piece = piece.lower()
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
