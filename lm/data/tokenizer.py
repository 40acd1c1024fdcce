"""Splits text into words. The only file that knows torchtext."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from io import StringIO

from lm.data.config import DataConfig
from lm.data.vocabulary import EOS
from lm.system.errors import UserError

_NEEDS = {"moses": "sacremoses", "toktok": "nltk", "spacy": "spacy", "revtok": "revtok", "subword": "revtok"}


class Tokenizer:
    def __init__(self, config: DataConfig) -> None:
        self._lowercase = config.lowercase
        self._keep_blank_lines = config.keep_blank_lines
        self._split = str.split if config.tokenizer == "whitespace" else _from_torchtext(config.tokenizer)

    def words(self, line: str) -> list[str]:
        return self._split(line.lower() if self._lowercase else line)

    def stream(self, pieces: Iterable[str]) -> Iterator[list[str]]:
        """The tokens of each piece from `read_text`, with <eos> at every line's end."""
        line_has_words = False
        for piece in pieces:
            tokens: list[str] = []
            if self._lowercase:
                piece = piece.lower()
            *lines, unfinished = piece.split("\n")
            for words in map(self._split, lines):
                if words or line_has_words or self._keep_blank_lines:
                    tokens += words
                    tokens.append(EOS)
                line_has_words = False
            if words := self._split(unfinished):
                tokens += words
                line_has_words = True
            yield tokens


def _from_torchtext(name: str) -> Callable[[str], list[str]]:
    try:
        from torchtext.data.utils import get_tokenizer

        with redirect_stdout(StringIO()):  # it prints advice before it raises
            tokenize = get_tokenizer(name, language="blank:en" if name == "spacy" else "en")
    except ImportError as error:
        package = _NEEDS.get(name, "torchtext==0.6.0")
        raise UserError(f"data.tokenizer={name} needs {error.name}; run `pip install {package}`") from error

    def split(line: str) -> list[str]:
        tokens = tokenize(" ".join(line.split()))
        return " ".join(tokens).split()  # tokens must hold no whitespace: vocab.txt has one a line

    return split
