"""Chooses the documents among the files of a folder or a glob."""

import functools
import mimetypes
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from lm.data.config import DataConfig
from lm.system.cache import cache_folder
from lm.system.errors import UserError
from lm.text import kinds
from lm.text.reading import BinaryFileError, read_text

_LITTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|Thumbs\.db|desktop\.ini")  # left by systems and editors
_FIRST_MARKUP = {".html", ".htm", ".xml", ".css", ".js", ".yaml", ".rtf"}  # what `data.rules=1` leaves out
_SIGNS_OF_A_RUN = [{".lock", "config.yaml"}, {"results.json", "config.yaml"}, {"sweep.yaml"}, {"multirun.yaml"}]
_SIGNS_OF_A_MODEL = [{"weights.safetensors", "config.json"}, {"model.safetensors", "modeling_wordlm.py"}]
_PARTS_OF_A_RUN = re.compile(
    r"checkpoints|snapshots|source(-until-step-\d+)?|tensorboard|csv|wandb|mlflow"
    r"|train\.log|\w+\.yaml|(results|trace)\.json"
)
_KINDS = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine


def documents_in(folder: Path, config: DataConfig) -> tuple[Path, ...]:
    files = _files_in(folder)
    if config.has_first_rules:
        locked = {lock.parent for lock in folder.rglob(".lock")} - {folder}
        files = [path for path in files if locked.isdisjoint(path.parents)]
    readable = [path for path in files if _is_text(path, config)]
    if config.column is None:
        documents = [path for path in readable if not kinds.TABLES & _suffixes(path)] or readable
    else:
        documents = readable
    if not documents:
        found = f", only files such as {files[0].name}" if files else ""
        raise UserError(f"{folder} has no text{found}; add train.txt, valid.txt and test.txt, or plain documents")
    if others := sorted(set(files) - set(documents)):
        print(
            f"Leaving out {len(others)} files of {folder} that are not text, such as {others[0].name}", file=sys.stderr
        )
    return tuple(documents)


def _files_in(folder: Path) -> list[Path]:
    paths = without_outputs((path for path in folder.rglob("*") if path.is_file()), folder)
    return [path for path in paths if not any(map(_LITTER.fullmatch, path.relative_to(folder).parts))]


def without_outputs(paths: Iterable[Path], root: Path) -> list[Path]:
    """Sorts files under `root`, and leaves out what wordlm has written: runs, sweeps, models and the cache.

    A run may have been started in `root` itself, or above it, and so beside the text.
    """

    @functools.cache
    def has(folder: Path, *names: str) -> bool:
        return all((folder / name).exists() for name in names)

    def is_output(path: Path) -> bool:
        for folder in path.parents:
            if any(has(folder, *signs) for signs in _SIGNS_OF_A_MODEL):
                return True
            is_run = any(has(folder, *signs) for signs in _SIGNS_OF_A_RUN)
            if is_run and (root in folder.parents or _PARTS_OF_A_RUN.fullmatch(path.relative_to(folder).parts[0])):
                return True
        return cache in path.absolute().parents and cache not in root.absolute().parents

    cache = cache_folder().absolute() / "corpora"
    return sorted(path for path in paths if not is_output(path))


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def _is_text(path: Path, config: DataConfig) -> bool:
    if config.has_first_rules:
        if _FIRST_MARKUP & _suffixes(path):
            return False
    elif kinds.extension_of(path) in kinds.UNREADABLE:
        return False
    elif kinds.extension_of(path) in kinds.TABLES:
        return True
    kind, _ = _KINDS.guess_type(path.name.lower())
    if kind is not None:
        return kind.startswith("text/") or kind == "application/json"
    try:
        next(read_text(path, config.encoding), "")
    except BinaryFileError:
        return False
    return True
