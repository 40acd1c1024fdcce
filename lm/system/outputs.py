"""Protects the files and folders that the user names as outputs.

Unless it is forced, a command replaces only what it wrote itself and nobody has edited since. To recognise that, it
ends each file with a checksum of the content, called a seal. A folder gets a list of its files' checksums.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lm.system import atomic
from lm.system.digests import hash_of_file
from lm.system.errors import UserError

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_LIST = "wordlm.sha256"  # in the form that sha256sum checks


class Seal(NamedTuple):
    """Says how to store a checksum at the end of a file format, in a place that the format's readers ignore."""

    ending: Callable[[str], bytes]  # returns the file's last bytes for a checksum; their length is always the same
    usual_ending: bytes = b""  # the format's normal last bytes, which `ending` replaces


def _png_ending(digest: str) -> bytes:
    text = f"Comment\0wordlm sha256 {digest}".encode()
    chunk = b"tEXt" + text
    return len(text).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + _PNG_END


MARKUP = Seal(lambda digest: f"\n<!-- wordlm sha256 {digest} -->\n".encode())
JSON = Seal(lambda digest: f',\n  "sha256": "{digest}"\n}}\n'.encode(), b"\n}")
PERCENT_COMMENT = Seal(lambda digest: f"% wordlm sha256 {digest}\n".encode())  # in PDF and in LaTeX
PNG = Seal(_png_ending, _PNG_END)


class Kind(NamedTuple):
    """Describes the files that one command writes, so that they can be recognised later."""

    name: str  # as in "a plot by wordlm compare"
    seal: Seal

    def sealed(self, content: bytes) -> bytes:
        body = content.removesuffix(self.seal.usual_ending)
        return body + self._ending_for(body)

    def has_written(self, path: Path) -> bool:
        """Returns whether the file is of this kind, and unchanged."""
        length = len(self._ending_for(b""))
        with path.open("rb") as file:
            body_length = path.stat().st_size - length
            file.seek(max(body_length, 0))
            ending = file.read()
            # This check avoids reading all of a large file that has no seal.
            if body_length < 0 or b"sha256" not in ending:
                return False
            file.seek(0)
            return ending == self._ending_for(file.read(body_length))

    def _ending_for(self, body: bytes) -> bytes:
        digest = hashlib.sha256(self.name.encode())
        digest.update(body)
        return self.seal.ending(digest.hexdigest())


class Output:
    """A file to be written. The constructor refuses a file that must not be replaced, so call it before long work."""

    def __init__(self, path: Path, kind: Kind, force: bool) -> None:
        self.path = path.expanduser()
        self.kind = kind
        self._force = force
        self._check()

    def write(self, content: bytes) -> None:
        """Writes the file with its seal. If the path is a symbolic link, the link's target is replaced."""
        self._check()
        with atomic.replacing(self.path.resolve()) as file:
            file.write(self.kind.sealed(content))

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise UserError(f"{self.path} is a folder or a device; give the name of a file")
        if not self._force and self.path.stat().st_size and not self.kind.has_written(self.path):
            raise UserError(
                f"{self.path} exists, and is not {self.kind.name} or may have been edited; "
                "give another name, or add --force"
            )


class OutputFolder:
    """A folder to be written. Unrelated files in it are kept. As with `Output`, the constructor may refuse it."""

    def __init__(self, path: Path, name: str, force: bool) -> None:
        self.path = path
        self._name = name
        self._force = force
        self._check([])

    def take(self, finished: Path) -> None:
        """Moves the files of `finished` into this folder. Both must be on the same file system."""
        hashes = {file.name: hash_of_file(file) for file in sorted(finished.iterdir())}
        atomic.write_text(finished / _LIST, "".join(f"{digest}  {name}\n" for name, digest in hashes.items()))
        self._check(list(hashes))
        outdated = [name for name, digest in self._listed().items() if name not in hashes and self._has(name, digest)]
        move_files(finished, self.path)
        for name in outdated:
            (self.path / name).unlink()

    def _listed(self) -> dict[str, str]:
        """Returns the hash that each file had when it was written."""
        if not (self.path / _LIST).is_file():
            return {}
        rows = (line.partition("  ") for line in (self.path / _LIST).read_text(errors="replace").splitlines())
        present = os.listdir(self.path)
        return {name: digest for digest, _, name in rows if name in present}

    def _has(self, name: str, digest: str | None) -> bool:
        return (self.path / name).is_file() and hash_of_file(self.path / name) == digest

    def _check(self, new_names: list[str]) -> None:
        if self._force or not any(self.path.glob("*")):
            return
        listed = self._listed()
        if not listed:
            raise UserError(
                f"{self.path} holds something other than {self._name}, or lacks its {_LIST}; "
                "give a new folder, or add --force"
            )
        for name in dict.fromkeys([*listed, *new_names]):
            if (self.path / name).exists() and not self._has(name, listed.get(name)):
                why = "has been edited" if name in listed else "is not wordlm's"
                raise UserError(f"{self.path / name} {why}, and would be replaced; move it aside, or add --force")


def move_files(source: Path, folder: Path) -> None:
    """Moves the files of `source` into `folder`. An existing `folder` is not replaced, since a shell may be in it."""
    if not folder.exists():
        os.replace(source, folder)
        return
    for file in sorted(source.iterdir()):
        os.replace(file, folder / file.name)
