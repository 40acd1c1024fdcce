"""Chooses the documents among the files of a folder."""

import mimetypes
import re
from pathlib import Path

from lm.data.config import DataConfig
from lm.data.reading import BinaryFileError, read_text
from lm.system.errors import UserError, warn

_LITTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|Thumbs\.db|desktop\.ini")  # of systems and editors
_MARKUP = {".html", ".htm", ".xml", ".css", ".js", ".yaml", ".rtf"}
_TABLES = {".csv", ".tsv", ".json", ".jsonl"}
_KINDS = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine


def documents_in(folder: Path, config: DataConfig) -> tuple[Path, ...]:
    files = _files_in(folder)
    readable = [path for path in files if _is_text(path, config.encoding)]
    if config.column is None:
        documents = [path for path in readable if not _TABLES & _suffixes(path)] or readable
    else:
        documents = readable
    if not documents:
        raise UserError(
            f"{folder} has no text files; add train.txt, valid.txt and test.txt, or documents as plain text"
        )
    if others := sorted(set(files) - set(documents)):
        warn(f"left out {len(others)} of the files in {folder}, such as {others[0].name}; save them as plain text")
    return tuple(documents)


def _files_in(folder: Path) -> list[Path]:
    """Without litter, or the runs that were started there."""
    runs = {lock.parent for lock in folder.rglob(".lock")} - {folder}
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and runs.isdisjoint(path.parents))
    return [path for path in paths if not any(map(_LITTER.fullmatch, path.relative_to(folder).parts))]


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def _is_text(path: Path, encoding: str) -> bool:
    if _MARKUP & _suffixes(path):
        return False
    kind, _ = _KINDS.guess_type(path.name.lower())
    if kind is not None:
        return kind.startswith("text/") or kind == "application/json"
    try:
        next(read_text(path, encoding), "")
    except BinaryFileError:
        return False
    return True
