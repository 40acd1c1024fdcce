"""The words that a model knows."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from lm.system import atomic

EOS = "<eos>"
UNK = "<unk>"
EOS_ID = 0
UNK_ID = 1


class Vocabulary:
    """<eos>, <unk>, then the training text's words from the most frequent down."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.ids = {word: index for index, word in enumerate(self.words)}
        if self.words[:2] != [EOS, UNK] or len(self.ids) != len(self.words):
            raise ValueError(f"a vocabulary starts with {EOS} and {UNK} and has no word twice")

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Iterable[str]) -> list[int]:
        find = self.ids.get
        return [find(word, UNK_ID) for word in words]

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.words).encode()).hexdigest()

    def save(self, path: Path) -> None:
        atomic.write_text(path, "\n".join(self.words) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        return cls(path.read_text(encoding="utf-8").split())
