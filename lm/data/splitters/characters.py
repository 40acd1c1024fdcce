"""`data.tokenizer=characters`: a token for each character, and one for each run of whitespace within a line."""

import re
from collections.abc import Iterable, Iterator

from lm.data.splitters.base import Span, Splitter
from lm.data.vocabulary import EOS, UNK

SPACE = "<space>"  # a token cannot be whitespace itself
_TOKEN = re.compile(rf"{EOS}|{UNK}|\S|\s+")


class CharacterSplitter(Splitter):
    def split(self, line: str) -> list[str]:
        return self.split_unfinished(line.rstrip())

    def split_unfinished(self, start: str) -> list[str]:
        return [SPACE if token.isspace() else token for token in _TOKEN.findall(start.lstrip())]

    def spans(self, line: str) -> list[Span]:
        """Gives a space the place of the character before it, so that a word pays for its own end."""
        matches = _TOKEN.finditer(line, len(line) - len(line.lstrip()), len(line.rstrip()))
        return [(match.start() - 1, match.start()) if match[0].isspace() else match.span() for match in matches]

    def join(self, tokens: Iterable[str]) -> Iterator[str]:
        return ({SPACE: " ", EOS: "\n"}.get(token, token) for token in tokens)
