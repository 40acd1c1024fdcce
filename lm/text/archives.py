"""Presents a zip or tar file as a read-only folder. No member is ever extracted under its own name."""

import shutil
import stat
import tarfile
import tempfile
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import cast

from lm.system.errors import UserError

ARCHIVES = {".zip", ".tar", ".tgz", ".tbz2", ".txz"}
_MOST_GROWTH = 100  # Text compresses to about a third of its size, and hardly ever to a tenth.
_ANY_MAY_HOLD = 100_000_000  # An archive may expand to this many bytes, whatever its compression ratio.


class _Archive:
    """Holds an open zip file, with the entry of each member and the contents of each folder."""

    def __init__(self, store: zipfile.ZipFile, files: dict[PurePosixPath, zipfile.ZipInfo]) -> None:
        self.store = store
        self.files = files
        self.folders: defaultdict[PurePosixPath, set[PurePosixPath]] = defaultdict(set)
        self.folders[PurePosixPath()] = set()
        for path in files:
            for child in (path, *path.parents[:-1]):
                self.folders[child.parent].add(child)


@dataclass(frozen=True, order=True)
class Member:
    """A file or a folder within an archive. It has the methods of `Path` that the readers need."""

    archive_path: Path
    path: PurePosixPath
    _archive: _Archive = field(compare=False)

    def __str__(self) -> str:
        return str(self.archive_path / self.path)

    def __truediv__(self, name: str) -> "Member":
        return self._at(self.path / name)

    def _at(self, path: PurePosixPath) -> "Member":
        return Member(self.archive_path, path, self._archive)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parents(self) -> list["Member"]:
        return [self._at(parent) for parent in self.path.parents]

    def is_file(self) -> bool:
        return self.path in self._archive.files

    def is_dir(self) -> bool:
        return self.path in self._archive.folders

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["Member"]:
        return map(self._at, self._archive.folders[self.path])

    def files(self) -> list["Member"]:
        """Returns the files in this folder and in all below it."""
        return [self._at(path) for path in self._archive.files if self.path in path.parents]

    @contextmanager
    def open(self, mode: str) -> Iterator[zipfile.ZipExtFile]:
        with _refusing_damage(self), self._archive.store.open(self._archive.files[self.path]) as file:
            yield cast(zipfile.ZipExtFile, file)


AnyPath = Path | Member


def open_archive(path: Path) -> Member:
    """Returns the folder that a zip or tar file holds. Symbolic links are left out."""
    with _refusing_damage(path):
        archive = _open_zip(path) if path.suffix.lower() == ".zip" else _open_tar(path)
    return Member(path, PurePosixPath(), archive)


@contextmanager
def _refusing_damage(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The decompressors' errors have no narrower class in common.
        from_system = isinstance(error, OSError) and error.errno is not None
        if from_system or isinstance(error, UserError | MemoryError):
            raise
        raise UserError(f"cannot read {path} ({error}); fetch it again, or unpack it and give its folder") from error


def _check_size(path: Path, size: int) -> None:
    if size > max(_ANY_MAY_HOLD, _MOST_GROWTH * path.stat().st_size):
        raise UserError(
            f"{path} expands to over {_MOST_GROWTH} times its size and over {_ANY_MAY_HOLD // 10**6} MB, "
            "so it may be a decompression bomb; if you trust it, unpack it and give its folder"
        )


def _path_within(name: str) -> PurePosixPath:
    parts = name.replace("\\", "/").split("/")  # Some Windows programs write backslashes.
    return PurePosixPath(*(part for part in parts if part != ".."))


def _open_zip(path: Path) -> _Archive:
    store = zipfile.ZipFile(path)
    entries = [entry for entry in store.infolist() if not stat.S_ISLNK(entry.external_attr >> 16)]
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{path} needs a password; unpack it, and give its folder")
    _check_size(path, sum(entry.file_size for entry in entries))  # zipfile reads no more than an entry declares.
    files = {_path_within(entry.filename): entry for entry in entries if not entry.filename.endswith(("/", "\\"))}
    return _Archive(store, files)


def _open_tar(path: Path) -> _Archive:
    """Copies a tar file's members into a temporary zip file, because a compressed tar can be read only in order."""
    from xopen import xopen

    scratch = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the archive
    files: dict[PurePosixPath, zipfile.ZipInfo] = {}
    size = 0
    with zipfile.ZipFile(scratch, "w") as store, xopen(path, "rb", threads=0) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for number, entry in enumerate(tar):
                linked = files.get(_path_within(entry.linkname)) if entry.islnk() else None
                size += tarfile.BLOCKSIZE + (linked.file_size if linked else entry.size)
                _check_size(path, size)
                if linked:
                    files[_path_within(entry.name)] = linked
                elif entry.isfile() and (content := tar.extractfile(entry)):
                    with store.open(str(number), "w", force_zip64=True) as copy:
                        shutil.copyfileobj(content, copy)
                    files[_path_within(entry.name)] = store.getinfo(str(number))
        while rest := stream.read(1 << 20):  # Reading to the end makes the decompressor verify its checksum.
            size += len(rest)
            _check_size(path, size)
    archive = _Archive(zipfile.ZipFile(scratch), files)
    weakref.finalize(archive, scratch.close)
    return archive
