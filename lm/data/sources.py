"""Finds the text that a data configuration names."""

import re
from collections.abc import Mapping
from pathlib import Path

from lm.data import published
from lm.data.config import DataConfig
from lm.system.errors import UserError

WHOLE = "all"  # the key of a single file, which is split after it is read

_NAMES = {"train": {"train", "training"}, "valid": {"valid", "val", "dev", "validation"}, "test": {"test"}}
_EXTENSIONS = {"txt", "text", "tokens", "raw", "gz"}
# An archive is often kept beside the text unpacked from it, so these count only where a split has no other file.
_ARCHIVE_EXTENSIONS = {"bz2", "xz", "zst"}


def find_sources(config: DataConfig) -> tuple[Mapping[str, Path | bytes], dict[str, str]]:
    """The text of each split, or of WHOLE, and its SHA-256."""
    if config.path is None:
        if config.name == "text":
            raise UserError("data=text needs data.path=FILE_OR_FOLDER")
        fetch = published.penn_treebank if config.name == "ptb" else published.wikitext2
        return fetch(), published.HASHES[config.name]
    path = Path(config.path)
    if not path.is_dir() and not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"data.path={path} {problem}; give a text file, or a folder with train, valid and test files")
    sources = _find_splits(path) if path.is_dir() else {WHOLE: path}
    hashes = {split: published.digest(source) for split, source in sources.items()}
    if config.name != "text" and hashes != published.HASHES[config.name]:
        raise UserError(f"{path} does not hold the published {config.name} files; use data=text for your own text")
    return sources, hashes


def _names_split(path: Path, split: str, extensions: set[str]) -> bool:
    """Reads train.txt, ptb.train.txt, wiki.train.tokens, Train.TXT, news_train.txt.gz and the like."""
    parts = re.split(r"[._\- ]", path.name.lower())
    while len(parts) > 1 and parts[-1] in extensions:
        parts.pop()
    return parts[-1] in _NAMES[split]


def _find_splits(folder: Path) -> dict[str, Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    found = {}
    for split in _NAMES:
        candidates = [path for path in files if _names_split(path, split, _EXTENSIONS)]
        if not candidates:
            candidates = [path for path in files if _names_split(path, split, _EXTENSIONS | _ARCHIVE_EXTENSIONS)]
        if not candidates:
            raise UserError(f"{folder} has no {split} split; add {split}.txt, or give a single file as data.path")
        if len(candidates) > 1:
            names = " and ".join(path.name for path in candidates)
            raise UserError(f"{folder} has more than one {split} split, {names}; keep only one")
        found[split] = candidates[0]
    return found
