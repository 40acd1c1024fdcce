"""A tokenised corpus: memory-mapped ids, cached by the text's content and the options."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock

from lm.data.config import SPLITS, DataConfig
from lm.data.encoding import ID, SplitSummary, encode_corpus
from lm.data.measure import TextMeasure
from lm.data.published import digest
from lm.data.sources import Source, find_sources
from lm.data.splitters import pieces
from lm.data.vocabulary import EXTRA_FILES, Vocabulary
from lm.system import atomic
from lm.system.cache import cache_folder
from lm.system.errors import UserError

_CACHE_VERSION = 4
_FILES = ("vocab.txt", "counts.ids", "splits.json", *(f"{split}.ids" for split in SPLITS))


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    ids: dict[str, np.ndarray]  # by split
    counts: np.ndarray  # how often each word occurs in the training split
    unknown: dict[str, int]
    token_hashes: dict[str, str]
    file_hashes: dict[str, str]
    literal_unknown: dict[str, int] = field(default_factory=dict)
    measures: dict[str, TextMeasure] = field(default_factory=dict)  # for the validation and test splits
    overlap: dict[str, float] = field(default_factory=dict)  # the share of each of those that training has too

    def unknown_rates(self) -> dict[str, float]:
        return {split: self.unknown[split] / max(len(ids), 1) for split, ids in self.ids.items()}

    def summary(self) -> list[str]:
        lines = []
        for split, ids in self.ids.items():
            line = f"{split:<5} {len(ids):>13,} tokens   vocabulary {len(self.vocabulary):,}"
            line += f"   unknown {self.unknown_rates()[split]:.2%}"
            if split in self.overlap:
                line += f"   also in train {self.overlap[split]:.2%}"
            lines.append(line)
        return lines


def load_corpus(config: DataConfig, vocabulary: Vocabulary | None = None) -> Corpus:
    """Returns the corpus that `config` names from the cache, tokenising it first if the cache lacks it.

    With `vocabulary`, words get its ids in place of those that the training split would give.
    """
    sources, file_hashes = find_sources(config)
    if vocabulary is not None:
        vocabulary = vocabulary.without_other_words()
    if vocabulary is not None and config.tokenizer_model is None:  # a tokenizer file that is named may have gone
        own = _cache_entry(config, None, file_hashes)
        if _is_whole(own) and (corpus := _read_entry(own, file_hashes)).vocabulary.is_same(vocabulary):
            return corpus
    folder = _cache_entry(config, vocabulary, file_hashes)
    if _is_whole(folder):  # reading a complete entry needs no lock, so a warm cache may be read-only
        return _read_entry(folder, file_hashes)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except OSError as error:
        raise UserError(
            f"cannot write {folder.parent} ({error.strerror}); set WORDLM_CACHE to another folder"
        ) from error
    with lock:
        if not _is_whole(folder):
            _write_entry(folder, sources, config, vocabulary)
        return _read_entry(folder, file_hashes)


def _cache_entry(config: DataConfig, vocabulary: Vocabulary | None, file_hashes: dict[str, str]) -> Path:
    options = dataclasses.asdict(config) | {"path": None, "tokenizer_model": None}
    given: object = None
    if vocabulary is not None:
        given = [vocabulary.digest(), vocabulary.extra_hashes()]
    elif config.tokenizer_model is not None:
        given = digest(pieces.read_model(Path(config.tokenizer_model)))
    key = json.dumps([_CACHE_VERSION, file_hashes, options, given], sort_keys=True)
    return cache_folder() / "corpora" / hashlib.sha256(key.encode()).hexdigest()[:24]


def _write_entry(
    folder: Path, sources: Mapping[str, Source], config: DataConfig, vocabulary: Vocabulary | None
) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        splits = encode_corpus(sources, config, vocabulary, folder)
        atomic.write_json(folder / "splits.json", splits)
        atomic.write_json(folder / "manifest.json", _hashes(folder))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _read_entry(folder: Path, file_hashes: dict[str, str]) -> Corpus:
    splits: dict[str, SplitSummary] = json.loads((folder / "splits.json").read_bytes())
    return Corpus(
        vocabulary=Vocabulary.load(folder / "vocab.txt", _extra_files(folder)),
        ids={split: _map_ids(folder / f"{split}.ids", splits[split]["tokens"]) for split in SPLITS},
        counts=np.fromfile(folder / "counts.ids", "<i8"),
        unknown={split: splits[split]["unknown"] for split in SPLITS},
        token_hashes={split: splits[split]["hash"] for split in SPLITS},
        file_hashes=file_hashes,
        literal_unknown={split: splits[split]["literal_unknown"] for split in SPLITS},
        measures={
            split: TextMeasure(**summary["measure"]) for split, summary in splits.items() if "measure" in summary
        },
        overlap={split: summary["overlap"] for split, summary in splits.items() if "overlap" in summary},
    )


def _extra_files(folder: Path) -> list[str]:
    return [name for name in EXTRA_FILES if (folder / name).exists()]


def _map_ids(path: Path, tokens: int) -> np.ndarray:
    if not tokens:  # an empty file cannot be mapped
        return np.zeros(0, ID)
    return np.memmap(path, ID, "r")


def _hashes(folder: Path) -> dict[str, str]:
    return {name: digest(folder / name) for name in [*_FILES, *_extra_files(folder)]}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "manifest.json").read_bytes()) == _hashes(folder))
    except (OSError, ValueError):
        return False
