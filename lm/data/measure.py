"""Measures what bits per byte needs beyond the tokens' loss: a text's size, and the cost of spelling unknown words."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS, UNK, Vocabulary
from lm.text.scripts import straighten_quotes


@dataclass
class TextMeasure:
    tokens: int = 0
    bytes: int = 0  # a run of whitespace counts as one
    spelled: int = 0  # unknown tokens, other than a literal <unk>
    spelling_nats: float = 0.0
    hash: str = ""  # covers the tokens' characters, so tokenizers that lose none give the same hash
    characters: int = 0  # counted as bytes are, and only for a model of characters

    def _bits(self, perplexity: float) -> float:
        return (self.tokens * math.log(perplexity) + self.spelling_nats) / math.log(2)

    def bits_per_byte(self, perplexity: float) -> float:
        return self._bits(perplexity) / max(self.bytes, 1)

    def bits_per_character(self, perplexity: float) -> float | None:
        return self._bits(perplexity) / self.characters if self.characters else None


class TextMeter:
    """Encodes a text, and measures it on the way."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.measure = TextMeasure()
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary.without_other_words()  # so that the figures of all models compare
        self._characters = hashlib.sha256(b"folded" if tokenizer.folds_case else b"")

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for tokens in self._tokenizer.stream(self._counting_bytes(pieces)):
            self._add(tokens)
            yield np.array(self._vocabulary.encode(tokens), np.int32)

    def _counting_bytes(self, pieces: Iterable[str]) -> Iterator[str]:
        for piece in pieces:
            words = piece.split()
            self.measure.bytes += len("".join(words).encode(errors="surrogatepass")) + len(words)
            if self._tokenizer.has_characters:
                self.measure.characters += sum(map(len, words)) + len(words)
            yield piece

    def _add(self, tokens: list[str]) -> None:
        nats = self._vocabulary.spelling_nats(tokens)
        self.measure.tokens += len(tokens)
        self.measure.spelled += sum(token not in self._vocabulary.ids for token in tokens)
        self.measure.spelling_nats += float(nats.sum())
        text = "".join(self._tokenizer.join(token for token in tokens if token not in (EOS, UNK)))
        self._characters.update(straighten_quotes("".join(text.split())).encode(errors="surrogatepass"))
        self.measure.hash = self._characters.hexdigest()


def measure_text(pieces: Iterable[str], tokenizer: Tokenizer, vocabulary: Vocabulary) -> TextMeasure:
    meter = TextMeter(tokenizer, vocabulary)
    for _ in meter.encode(pieces):
        pass
    return meter.measure
