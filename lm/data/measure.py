"""Encodes a text, and takes its `TextMeasure` on the way."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from lm.data.answers import MARK_ID
from lm.data.text_measure import TextMeasure
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS, UNK, Vocabulary
from lm.text.scripts import straighten_quotes


def ids_of(tokens: list[str], tokenizer: Tokenizer, vocabulary: Vocabulary) -> np.ndarray:
    """Returns the tokens' ids, with MARK_ID for each answer mark."""
    ids = np.array(vocabulary.encode(tokens), np.int32)
    if tokenizer.answer_mark is not None:
        ids[np.array([token == tokenizer.answer_mark for token in tokens], bool)] = MARK_ID
    return ids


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
            yield ids_of(tokens, self._tokenizer, self._vocabulary)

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
