"""Holds what is needed to turn a perplexity into bits per byte: the text's size, and its unknown words' cost."""

import math
from dataclasses import dataclass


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
