"""Guards the output files that the user names: unless forced, a command replaces only a file of the kind it writes."""

import mmap
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lm.system import atomic
from lm.system.errors import UserError


class Kind(NamedTuple):
    """Describes the files that one verb writes, so that they can be recognised later."""

    name: str  # as in "a plot by wordlm compare"
    starts: tuple[bytes, ...]  # each begins with one of these
    mark: bytes  # and holds this

    def has_written(self, path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content[:64].startswith(self.starts) and content.find(self.mark) >= 0


class Output:
    """A file to be written. The constructor refuses a file that must not be replaced, so call it before long work."""

    def __init__(self, path: Path, kind: Kind, force: bool) -> None:
        self.path = path.expanduser()
        self.kind = kind
        self._force = force
        self._check()

    def replacing(self) -> AbstractContextManager[BinaryIO]:
        """Opens the file as `atomic.replacing` does. A link stays, and its target is replaced."""
        self._check()
        return atomic.replacing(self.path.resolve())

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise UserError(f"{self.path} is a folder or a device; give the name of a file")
        if not self._force and self.path.stat().st_size and not self.kind.has_written(self.path):
            raise UserError(f"{self.path} exists, and is not {self.kind.name}; give another name, or add --force")
