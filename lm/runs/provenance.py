"""A run's source/ folder, which records what made the run: the user's own code, their repository, and the packages.

The code is kept as text, to be read and compared. It is never run, and none of this goes into a model's folder.
"""

import functools
import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from lm.runs.finding import is_sweep
from lm.system import atomic, package, sources, validation
from lm.system.digests import hash_of_file, hash_of_object, short_hash
from lm.system.errors import UserError

FOLDER = "source"
_RECORD = "record.json"
_GIT_SECONDS = 10

ModuleName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*$"), "the name of a module"]


@dataclass(frozen=True)
class Record:
    """The content of source/record.json."""

    code: dict[str, list[ModuleName]]  # for each import path, its module and those that this imports
    git: dict[str, Any] | None
    packages: dict[str, str]
    first_weights: str | None  # a hash of the model that `init_from` named


class Change(NamedTuple):
    module: str
    file: Path | None  # None if it is no longer there
    saved: Path

    def describe(self, run: Path) -> str:
        what = f"{self.file} has changed" if self.file else f"the module {self.module} has gone"
        return f"{what} since {run} was trained; restore it from {self.saved}"


def _copy_of(run: Path, module: str) -> Path:
    return run / FOLDER / f"{module}.py.txt"


def write(run: Path, import_paths: Sequence[str], first_weights: Path | None) -> Record:
    behind = {path: sources.files_behind(path) for path in import_paths}
    files = {module: file for modules in behind.values() for module, file in modules.items()}
    for module, file in files.items():
        with atomic.replacing(_copy_of(run, module)) as copy:
            copy.write(sources.text_in_use(module, file))
    record = Record(
        code={path: list(modules) for path, modules in behind.items() if modules},
        git=_repository_state([*(file.parent for file in files.values()), Path.cwd()]),
        packages=installed_packages(),
        first_weights=None if first_weights is None else hash_of_file(first_weights),
    )
    atomic.write_json(run / FOLDER / _RECORD, asdict(record))
    return record


def read(run: Path) -> Record | None:
    """Returns the run's record, or None for a run from before there were any."""
    path = run / FOLDER / _RECORD
    if not path.exists():
        return None
    try:
        return validation.parse(Record, json.loads(path.read_bytes()))
    except (ValueError, UserError) as error:
        raise UserError(f"{path} is damaged; restore it, or delete it to go on unchecked") from error


def saved_code_hashes(run: Path, record: Record) -> dict[str, str]:
    """Computes `code_hash` from the run's saved copies of the code. An import path with a missing copy is skipped."""
    hashes = {}
    for path, modules in record.code.items():
        copies = {module: _copy_of(run, module) for module in modules}
        if all(copy.is_file() for copy in copies.values()):
            texts = {module: copy.read_bytes() for module, copy in copies.items()}
            hashes[path] = short_hash(sources.statements_behind(path, texts))
    return hashes


def code_hash(import_path: str) -> str | None:
    """Returns a hash of the code behind an import path, or None if that code is not the user's.

    Comments and unrelated definitions do not affect the hash.
    """
    module, _, name = import_path.rpartition(".")
    # The main script also launches the runs, so only the named object is hashed, not the whole file.
    files = {} if module == "__main__" else sources.files_behind(import_path)
    if files:
        texts = {each: sources.text_in_use(each, file) for each, file in files.items()}
        return short_hash(sources.statements_behind(import_path, texts))
    return hash_of_object(getattr(sys.modules[module], name, None)) if sources.is_users(module) else None


def changes(
    run: Path, import_paths: Sequence[str], strictly: bool = False, moved_to: str | None = None
) -> list[Change]:
    """Returns the files behind these import paths that no longer do what the run's copies do.

    With `strictly` any difference counts, even one in a comment. `moved_to` is the module that they now lie in.
    """
    record = read(run) if import_paths else None
    if record is None:
        return []
    found: dict[str, Change] = {}
    for path in import_paths:
        own_module, _, name = path.rpartition(".")
        for module in record.code.get(path, []):
            if module == "__main__":  # today's is another program
                continue
            now = moved_to if module == own_module and moved_to else module
            change = Change(module, sources.file_of(now), _copy_of(run, module))
            if not _is_unchanged(change, [name] if module == own_module else None, strictly):
                found[module] = change
    return list(found.values())


def _is_unchanged(change: Change, names: list[str] | None, strictly: bool) -> bool:
    if change.file is None:
        return False
    if not change.saved.is_file():
        raise UserError(f"{change.saved} is missing; restore it, or delete {change.saved.parent} to go on unchecked")
    old, new = change.saved.read_bytes(), change.file.read_bytes()
    return old.splitlines() == new.splitlines() if strictly else sources.do_the_same(old, new, names)


def check_unchanged(run: Path | None, import_paths: Sequence[str], how_to_allow: str) -> None:
    """Refuses code that has changed since the run was trained. `how_to_allow` names the option that skips this."""
    if run is not None and (found := changes(run, import_paths)):
        raise UserError(f"{found[0].describe(run)}, or add {how_to_allow}")


def check_stands_for(run: Path | None, recorded: str, supplied: str, how_to_allow: str) -> None:
    """Refuses a class that the user supplies for the one that the run had, unless it is the same code."""
    record = None if run is None else read(run)
    if run is None or record is None or recorded not in record.code:
        return
    module, _, name = supplied.rpartition(".")
    if name != recorded.rpartition(".")[2]:
        raise UserError(f"{run} was trained with {recorded}, not {supplied}; name that one, or add {how_to_allow}")
    if sources.file_of(module) and (found := changes(run, [recorded], moved_to=module)):
        raise UserError(f"{found[0].describe(run)}, or add {how_to_allow}")


@functools.cache
def installed_packages() -> dict[str, str]:
    """Returns the version of every package. Of two with one name, the first on the path counts."""
    headers = [distribution.metadata for distribution in importlib.metadata.distributions()]
    versions = {each["Name"]: each["Version"] for each in reversed(headers) if "Name" in each}
    versions["wordlm"] = package.VERSION  # pip's record of a checkout stays as it was when that was installed
    return dict(sorted(versions.items()))


def _repository_state(places: list[Path]) -> dict[str, Any] | None:
    """Describes the git repository that holds the first of these folders to be in one."""
    for place in places:
        for folder in (place, *place.parents):
            if ((folder / "results.json").exists() and (folder / "config.yaml").exists()) or is_sweep(folder):
                break  # git would obey the settings of a repository that came with a run
            if (folder / ".git").exists():
                return _git_status(folder)
    return None


def _git_status(repository: Path) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.run(command, cwd=repository, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    lines = output.decode(errors="replace").splitlines()
    headers = dict(line.removeprefix("# ").split(" ", 1) for line in lines if line.startswith("#"))
    fields_before_the_name = {"1": 8, "2": 9, "u": 10}
    changed = [line.split(" ", fields_before_the_name[line[0]])[-1] for line in lines if not line.startswith("#")]
    return {
        "repository": str(repository),
        "commit": headers.get("branch.oid"),
        "branch": headers.get("branch.head"),
        "changed_files": changed,
    }
