"""`data.tokenizer=words`: Unicode's word boundaries (UAX 29). Every character but whitespace is in a token."""

import functools
from collections.abc import Iterable, Iterator

import regex
from unicode_segmentation_rs import split_word_bounds

from lm.data.splitters.base import RESERVED_WORDS, Span, Splitter, spans_of
from lm.data.vocabulary import EOS
from lm.text.scripts import UNSPACED, straighten_quotes

_LONGEST_REMEMBERED = 40
_CLINGS_TO_PREVIOUS = regex.compile(r"[.,;:!?%/\u2026\p{Pe}\p{Pf}\p{Pd}\p{Terminal_Punctuation}]")
_CLINGS_TO_NEXT = regex.compile(r"[/#\u00a1\u00bf\p{Ps}\p{Pi}\p{Pd}\p{Sc}]")


def _split_chunk(chunk: str) -> list[str]:
    tokens: list[str] = []
    for part in RESERVED_WORDS.split(straighten_quotes(chunk)):
        tokens += [part] if RESERVED_WORDS.fullmatch(part) else split_word_bounds(part)
    return tokens


_split_short_chunk = functools.lru_cache(1 << 16)(_split_chunk)


class WordSplitter(Splitter):
    def split(self, line: str) -> list[str]:
        tokens = []
        for chunk in line.split():
            if chunk.isascii() and chunk.isalpha():
                tokens.append(chunk)
            elif len(chunk) <= _LONGEST_REMEMBERED:
                tokens += _split_short_chunk(chunk)
            else:
                tokens += _split_chunk(chunk)
        return tokens

    def spans(self, line: str) -> list[Span]:
        return spans_of(self.split(line), straighten_quotes(line))

    def join(self, tokens: Iterable[str]) -> Iterator[str]:
        """Yields the text that each token adds. Tokens hold no spacing, so it is set as in English and Chinese."""
        previous = EOS
        open_quotes: set[str] = set()
        for token in tokens:
            if token == EOS:
                open_quotes.clear()
                yield "\n"
            else:
                is_possessive = token == "'" and previous.endswith("s") and token not in open_quotes
                closes = token in open_quotes or is_possessive
                clings = closes or previous in open_quotes or _clings(previous, token)
                yield token if clings else f" {token}"
                if token in ('"', "'") and not is_possessive:
                    open_quotes ^= {token}
            previous = token


def _clings(previous: str, token: str) -> bool:
    if previous == EOS or _CLINGS_TO_NEXT.fullmatch(previous) or _CLINGS_TO_PREVIOUS.fullmatch(token):
        return True
    return bool(UNSPACED.match(previous) and UNSPACED.match(token))
