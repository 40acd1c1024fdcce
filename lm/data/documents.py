"""Chooses the documents among the files of a folder or a glob."""

import functools
import mimetypes
import re
import sys
from collections.abc import Iterable
from pathlib import Path, PurePath

from lm.data.config import DataConfig
from lm.system.cache import cache_folder
from lm.system.errors import UserError
from lm.text import kinds
from lm.text.archives import AnyPath, Member
from lm.text.reading import BinaryFileError, read_text

# These files describe a data set. From `data.rules=3` on, they are not read as text.
_ABOUT = re.compile(r"(readme|licen[cs]e|copying)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_BESIDE_TABLES = {".md", ".py"}
_FIRST_MARKUP = {".html", ".htm", ".xml", ".css", ".js", ".yaml", ".rtf"}  # what `data.rules=1` leaves out
_SIGNS_OF_A_RUN = [{".lock", "config.yaml"}, {"results.json", "config.yaml"}, {"sweep.yaml"}, {"multirun.yaml"}]
_SIGNS_OF_A_MODEL = [{"weights.safetensors", "config.json"}, {"model.safetensors", "tokenizer.json"}]
_PARTS_OF_A_RUN = re.compile(
    r"checkpoints|snapshots|source(-until-step-\d+)?|tensorboard|csv|wandb|mlflow"
    r"|train\.log|\w+\.yaml|(results|trace)\.json"
)
_KINDS = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine


def documents_in(folder: AnyPath, config: DataConfig) -> tuple[AnyPath, ...]:
    files = _files_in(folder)
    if config.has_first_rules and isinstance(folder, Path):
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
            f"Leaving out {len(others)} files of {folder} that are not text, such as {others[0].name}",
            file=sys.stderr,
        )
    return tuple(documents)


def has_text(path: AnyPath, config: DataConfig) -> bool:
    """Returns whether the path is a document or a folder that holds one. A table counts only with `data.column`."""
    files = (file for file in (_files_in(path) if path.is_dir() else [path]) if _is_text(file, config))
    return any(config.column is not None or not kinds.TABLES & _suffixes(file) for file in files)


def is_about_the_text(path: AnyPath, config: DataConfig) -> bool:
    """Returns whether the file only describes the data set, as a README or a licence does."""
    is_no_table = config.column is not None and kinds.extension_of(path) in _BESIDE_TABLES
    return config.rules >= 3 and (is_no_table or _ABOUT.fullmatch(path.name) is not None)


def parts_below(folder: AnyPath, path: AnyPath) -> tuple[str, ...]:
    return PurePath(str(path)).relative_to(str(folder)).parts


def _files_in(folder: AnyPath) -> list[AnyPath]:
    files = folder.files() if isinstance(folder, Member) else (path for path in folder.rglob("*") if path.is_file())
    paths = without_outputs(files, folder)
    return [path for path in paths if not any(map(kinds.LITTER.fullmatch, parts_below(folder, path)))]


def without_outputs(paths: Iterable[AnyPath], root: AnyPath) -> list[AnyPath]:
    """Sorts files under `root`, and leaves out what wordlm has written: runs, sweeps, models and the cache.

    A run may have been started in `root` itself, or above it, and so beside the text.
    """

    @functools.cache
    def has(folder: AnyPath, *names: str) -> bool:
        return all((folder / name).exists() for name in names)

    def is_in_cache(path: AnyPath) -> bool:
        return isinstance(path, Path) and cache in path.absolute().parents

    def is_output(path: AnyPath) -> bool:
        for folder in path.parents:
            if any(has(folder, *signs) for signs in _SIGNS_OF_A_MODEL):
                return True
            is_run = any(has(folder, *signs) for signs in _SIGNS_OF_A_RUN)
            if is_run and (root in folder.parents or _PARTS_OF_A_RUN.fullmatch(parts_below(folder, path)[0])):
                return True
        return is_in_cache(path) and not is_in_cache(root)

    cache = cache_folder().absolute() / "corpora"
    return sorted(path for path in paths if not is_output(path))


def _suffixes(path: AnyPath) -> set[str]:
    return {suffix.lower() for suffix in PurePath(path.name).suffixes}


def _is_text(path: AnyPath, config: DataConfig) -> bool:
    if is_about_the_text(path, config):
        return False
    if kinds.extension_of(path) == kinds.PARQUET:
        return config.rules >= 3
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
