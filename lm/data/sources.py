"""Finds the text that a data configuration names."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path

from lm.data import published
from lm.data.config import DataConfig
from lm.data.documents import documents_in, without_outputs
from lm.system.errors import UserError

WHOLE = "all"  # the key of text that is split after it is read
Source = Path | bytes | tuple[Path, ...]

_NAMES = {"train": {"train", "training"}, "valid": {"valid", "val", "dev", "validation"}, "test": {"test"}}
_EXTENSIONS = {"txt", "text", "tokens", "raw", "gz"}
# An archive or a table is often kept beside the text taken from it, so these count only where a split has no other.
_ARCHIVE_EXTENSIONS = {"bz2", "xz", "zst"}
_TABLE_EXTENSIONS = {"csv", "tsv", "jsonl", "json"}
_CONVERTED_EXTENSIONS = {"xlsx", "conllu"}
_SIZED_FOLDER = re.compile(r"([a-z]+)[_-]\d+[kmb]")  # as BabyLM's train_10M


def find_sources(config: DataConfig) -> tuple[Mapping[str, Source], dict[str, str]]:
    """Returns the source of each split, or of WHOLE if the text is yet to be split, and the SHA-256 of each."""
    if config.path is None:
        if not config.is_published:
            raise UserError(f"data={config.name} needs data.path=FILE_OR_FOLDER")
        fetch = published.penn_treebank if config.name == "ptb" else published.wikitext2
        return fetch(), published.HASHES[config.name]
    path = Path(config.path)
    sources = _sources_at(path, config)
    hashes = {split: _digest(source) for split, source in sources.items()}
    if config.is_published and hashes != published.HASHES[config.name]:
        raise UserError(f"{path} does not hold the published {config.name} files; use data=text for your own text")
    return sources, hashes


def files_of(source: Source) -> tuple[Path | bytes, ...]:
    return source if isinstance(source, tuple) else (source,)


def _digest(source: Source) -> str:
    if isinstance(source, tuple):
        return published.digest("".join(map(published.digest, source)).encode())
    return published.digest(source)


def _sources_at(path: Path, config: DataConfig) -> dict[str, Source]:
    if path.is_file():
        return {WHOLE: path}
    if path.is_dir():
        return _find_splits(path, config) or {WHOLE: documents_in(path, config)}
    if path.exists():
        problem = "is not a regular file"
    elif matches := _matches(path):
        return {WHOLE: matches}
    else:
        problem = "matches no file" if glob.has_magic(str(path)) else "does not exist"
    raise UserError(f"data.path={path} {problem}; give a text file, a folder or a glob")


def _matches(pattern: Path) -> tuple[Path, ...]:
    root = next(parent for parent in pattern.parents if parent.is_dir())  # its own name may hold a [
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return tuple(without_outputs((root / name for name in names if (root / name).is_file()), root))


def _name_parts(path: Path, extensions: set[str]) -> list[str]:
    parts = re.split(r"[._\- ]", path.name.lower())
    while len(parts) > 1 and parts[-1] in extensions:
        parts.pop()
    return parts


def _candidates(entries: list[Path], split: str) -> list[Path]:
    """Finds train.txt, ptb.train.txt, wiki.train.tokens, Train.TXT, news_train.txt.gz and the like, or else train/."""
    extensions: set[str] = set()
    for more in (_EXTENSIONS, _ARCHIVE_EXTENSIONS, _TABLE_EXTENSIONS, _CONVERTED_EXTENSIONS):
        extensions |= more
        files = [path for path in entries if path.is_file() and _name_parts(path, extensions)[-1] in _NAMES[split]]
        if files:
            return files
    folders = [path for path in entries if path.is_dir()]
    named = [path for path in folders if path.name.lower() in _NAMES[split]]
    return named or [path for path in folders if _SIZED_FOLDER.sub(r"\1", path.name.lower()) in _NAMES[split]]


def _find_splits(folder: Path, config: DataConfig) -> dict[str, Source] | None:
    """Returns the source of each split in `folder`, or None if it is a folder of documents.

    One name that looks like a split's is not always enough: a document may well be called night_train.txt.
    """
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    candidates = {split: _candidates(entries, split) for split in _NAMES}
    has_plain_name = any(path.name.lower().partition(".")[0] in _NAMES["train"] for path in candidates["train"])
    are_most_entries = 2 * sum(map(len, candidates.values())) > len(entries)
    are_complete = all(candidates.values()) and not config.is_prose
    if not (has_plain_name or are_most_entries or are_complete):
        return None
    found: dict[str, Source] = {}
    for split, paths in candidates.items():
        if not paths:
            raise UserError(f"{folder} has no {split} split; add {split}.txt, or give a file or a glob as data.path")
        if len(paths) > 1 and all(path.is_file() and path.suffix[1:] in _NAMES[split] for path in paths):
            found[split] = tuple(paths)  # such as childes.train and wiki.train
            continue
        if len(paths) > 1:
            names = " and ".join(path.name for path in paths)
            raise UserError(f"{folder} has more than one {split} split, {names}; keep only one")
        found[split] = _text_of_split(paths[0], config)
    return found


def _text_of_split(path: Path, config: DataConfig) -> Source:
    if path.is_file():
        return path
    kaldis = path / "text"  # in a Kaldi folder, this file stands beside wav.scp and others
    return kaldis if kaldis.is_file() else documents_in(path, config)
