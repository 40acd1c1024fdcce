"""A tokenised corpus: memory-mapped ids, cached by the text's content and the options."""

import dataclasses
import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from lm.data.config import SPLITS, DataConfig
from lm.data.encoding import ID, encode_corpus
from lm.data.published import digest
from lm.data.sources import find_sources
from lm.data.vocabulary import Vocabulary
from lm.system import atomic
from lm.system.cache import cache_folder
from lm.system.errors import UserError

_CACHE_VERSION = 1
_FILES = ("vocab.txt", "counts.ids", "splits.json", *(f"{split}.ids" for split in SPLITS))


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    ids: dict[str, np.ndarray]  # by split
    counts: np.ndarray  # of each word in the training split
    unknown: dict[str, int]
    token_hashes: dict[str, str]
    file_hashes: dict[str, str]

    def summary(self) -> list[str]:
        return [
            f"{split:<5} {len(ids):>13,} tokens   vocabulary {len(self.vocabulary):,}"
            f"   unknown {self.unknown[split] / max(len(ids), 1):.2%}"
            for split, ids in self.ids.items()
        ]


def load_corpus(config: DataConfig, vocabulary: Vocabulary | None = None) -> Corpus:
    """With `vocabulary`, words get its ids in place of those that the training split would give."""
    corpus = _load(config, None)
    return corpus if vocabulary is None or vocabulary.words == corpus.vocabulary.words else _load(config, vocabulary)


def _load(config: DataConfig, vocabulary: Vocabulary | None) -> Corpus:
    sources, file_hashes = find_sources(config)
    options = dataclasses.asdict(config) | {"path": None}
    key = json.dumps([_CACHE_VERSION, file_hashes, options, vocabulary and vocabulary.digest()], sort_keys=True)
    folder = cache_folder() / "corpora" / hashlib.sha256(key.encode()).hexdigest()[:24]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write {folder.parent} ({error.strerror}); set WORDLM_CACHE to another folder"
        ) from error
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                atomic.write_json(folder / "splits.json", encode_corpus(sources, config, vocabulary, folder))
                atomic.write_json(folder / "manifest.json", _hashes(folder))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        splits = json.loads((folder / "splits.json").read_bytes())
        return Corpus(
            Vocabulary.load(folder / "vocab.txt"),
            {s: np.memmap(folder / f"{s}.ids", ID, "r") if splits[s]["tokens"] else np.zeros(0, ID) for s in SPLITS},
            np.fromfile(folder / "counts.ids", "<i8"),
            {split: splits[split]["unknown"] for split in SPLITS},
            {split: splits[split]["hash"] for split in SPLITS},
            file_hashes,
        )


def _hashes(folder: Path) -> dict[str, str]:
    return {name: digest(folder / name) for name in _FILES}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "manifest.json").read_bytes()) == _hashes(folder))
    except (OSError, ValueError):
        return False
