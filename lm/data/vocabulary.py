"""The words that a model knows, and what it needs to read the others."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from lm.data.spelling import SpellingModel
from lm.system import atomic

EOS = "<eos>"
UNK = "<unk>"
EOS_ID = 0
UNK_ID = 1
TOKENIZER_FILE = "tokenizer.model"
SPELLING_FILE = "spelling.txt"
EXTRA_FILES = (TOKENIZER_FILE, SPELLING_FILE)


class Vocabulary:
    """Maps words to ids, in the order <eos>, <unk>, then the training text's words from the most frequent down.

    `extras` has the content of those EXTRA_FILES that go with it: a SentencePiece model and, from a folder of
    format 3, the words that its spelling model learns from in place of the vocabulary's own.
    """

    def __init__(self, words: Sequence[str], extras: Mapping[str, bytes] | None = None) -> None:
        self.words = list(words)
        self.ids = {word: index for index, word in enumerate(self.words)}
        self.extras = dict(extras or {})
        if self.words[:2] != [EOS, UNK] or len(self.ids) != len(self.words):
            raise ValueError(f"a vocabulary starts with {EOS} and {UNK} and has no word twice")

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Iterable[str]) -> list[int]:
        find = self.ids.get
        return [find(word, UNK_ID) for word in words]

    @property
    def tokenizer_model(self) -> bytes | None:
        return self.extras.get(TOKENIZER_FILE)

    def without_other_words(self) -> "Vocabulary":
        """Returns this vocabulary without SPELLING_FILE.

        Its spelling model then learns from the vocabulary's own words alone, as that of every new model does.
        """
        if SPELLING_FILE not in self.extras:
            return self
        return Vocabulary(self.words, {name: content for name, content in self.extras.items() if name != SPELLING_FILE})

    @property
    def _spelling_examples(self) -> list[str]:
        if SPELLING_FILE in self.extras:
            return self.extras[SPELLING_FILE].decode().split()
        return self.words[2:]

    @cached_property
    def _spelling(self) -> SpellingModel:
        return SpellingModel(self._spelling_examples, self.words)

    def spelling_nats(self, words: Sequence[str]) -> np.ndarray:
        """Returns the nats that each word costs beyond its token: 0 if it is known, or is a literal <unk>."""
        nats = np.zeros(len(words))
        unknown = [place for place, word in enumerate(words) if word not in self.ids]
        if unknown:
            nats[unknown] = self._spelling.nats([words[place] for place in unknown])
        return nats

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.words).encode()).hexdigest()

    def extra_hashes(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.extras.items()}

    def is_same(self, other: "Vocabulary") -> bool:
        return self.words == other.words and self.extras == other.extras

    def save(self, path: Path) -> None:
        """Writes the words to `path`, one a line, and the extra files beside it."""
        atomic.write_text(path, "\n".join(self.words) + "\n")
        for name, content in self.extras.items():
            with atomic.replacing(path.with_name(name)) as file:
                file.write(content)

    @classmethod
    def load(cls, path: Path, extra_files: Iterable[str] = ()) -> "Vocabulary":
        extras = {name: path.with_name(name).read_bytes() for name in extra_files}
        return cls(path.read_text(encoding="utf-8").split(), extras)
