"""`data.tokenizer=characters`: a token for each character, and one for each run of whitespace within a line."""

import re
from collections.abc import Iterable, Iterator

from lm.data.splitters.base import Span, Splitter
from lm.data.vocabulary import EOS, UNK

SPACE = "<space>"  # a token cannot be whitespace itself


class CharacterSplitter(Splitter):
    def __init__(self, answer_mark: str | None = None) -> None:
        """Treats `answer_mark` and any space after it as one token, so that the space is not taken for the answer."""
        mark = "" if answer_mark is None else rf"{re.escape(answer_mark)}\s*|"
        self._token = re.compile(rf"{mark}{EOS}|{UNK}|\S|\s+")

    def split(self, line: str) -> list[str]:
        return self.split_unfinished(line.rstrip())

    def split_unfinished(self, start: str) -> list[str]:
        return [token.strip() or SPACE for token in self._token.findall(start.lstrip())]

    def spans(self, line: str) -> list[Span]:
        """Gives a space the place of the character before it, so that a word pays for its own end."""
        matches = self._token.finditer(line, len(line) - len(line.lstrip()), len(line.rstrip()))
        return [(match.start() - 1, match.start()) if match[0].isspace() else match.span() for match in matches]

    def join(self, tokens: Iterable[str]) -> Iterator[str]:
        return ({SPACE: " ", EOS: "\n"}.get(token, token) for token in tokens)
