"""The base class of the splitters, which cut a line into tokens. By itself, it splits at whitespace."""

import re
from collections.abc import Iterable, Iterator

from lm.data.vocabulary import EOS, UNK

Span = tuple[int, int]  # as in line[start:end]
RESERVED_WORDS = re.compile(f"({EOS}|{UNK})")


class Splitter:
    folds_case = False

    def split(self, line: str) -> list[str]:
        """Returns the line's tokens. No token may hold whitespace, because vocab.txt has one token a line."""
        return line.split()

    def split_unfinished(self, start: str) -> list[str]:
        """Returns the tokens of a line's start, which more of the line follows."""
        return self.split(start)

    def spans(self, line: str) -> list[Span] | None:
        """Returns each token's start and end in `line`, or None if the tokens are not parts of the line."""
        return spans_of(self.split(line), line)

    def join(self, tokens: Iterable[str]) -> Iterator[str]:
        """Yields the text that each token adds."""
        return spaced(tokens)


def spans_of(tokens: Iterable[str], line: str) -> list[Span]:
    spans = []
    end = 0
    for token in tokens:
        start = line.index(token, end)
        end = start + len(token)
        spans.append((start, end))
    return spans


def spaced(words: Iterable[str]) -> Iterator[str]:
    """Yields the words with spaces between them, and a line break for each <eos>."""
    previous = EOS
    for word in words:
        if word == EOS:
            yield "\n"
        elif previous == EOS:
            yield word
        else:
            yield f" {word}"
        previous = word
