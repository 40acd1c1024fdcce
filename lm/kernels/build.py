"""Compiles a shared library once, and finds it again by its sources and its toolchain."""

import dataclasses
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from lm.kernels.abi import SOURCES
from lm.system import atomic
from lm.system.cache import cache_folder
from lm.system.errors import BuildError


class CompilerError(BuildError):
    """A compiler has failed. `output` is what it printed, and `log` the file that holds that."""

    output: str
    log: Path


@dataclass(frozen=True)
class BuildPlan:
    name: str
    sources: Sequence[Path]
    compile: Sequence[str]  # followed by: -IFOLDER -c SOURCE -o OBJECT
    link: Sequence[str]  # followed by: OBJECTS -o LIBRARY, then `libraries`
    libraries: Sequence[str]
    toolchain: str  # changes with the compiler's version and the machine's instructions
    cell: str = ""  # generated source, which the sources include as generated_cell.h


def for_cell(main: BuildPlan, cell_source: Path, cell: str) -> BuildPlan:
    """Returns the plan for a cell's own library, with the toolchain of the main one."""
    return dataclasses.replace(main, name=f"{main.name}-cell", sources=[cell_source], cell=cell)


def library_path(recipe: BuildPlan) -> Path:
    settings = (recipe.compile, recipe.link, recipe.libraries, recipe.toolchain, recipe.cell)
    digest = hashlib.sha256(repr(settings).encode())
    headers = sorted(SOURCES.rglob("*.h"))
    for path in [*recipe.sources, *headers]:
        digest.update(path.read_bytes())
    return cache_folder() / "kernels" / f"{recipe.name}-{digest.hexdigest()[:20]}.so"


def is_built(recipe: BuildPlan) -> bool:
    return _is_whole(library_path(recipe))


def build(recipe: BuildPlan) -> Path:
    path = library_path(recipe)
    if _is_whole(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its holder dies, so a killed build blocks nobody.
        with FileLock(path.with_suffix(".lock")):
            if not _is_whole(path):
                name = recipe.name.replace("-", " ")
                print(f"Compiling the fused {name} kernels (first use only)...", file=sys.stderr, flush=True)
                start = time.perf_counter()
                _compile(recipe, path)
                print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr, flush=True)
    except OSError as error:
        raise BuildError(
            f"cannot build the fused kernels in {path.parent} ({error.strerror}); "
            "set WORDLM_CACHE to a folder you can write"
        ) from error
    return path


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_whole(path: Path) -> bool:
    """Returns whether the library exists and matches its checksum. Loading a truncated one would crash the process."""
    try:
        return path.with_suffix(".sha256").read_bytes() == _checksum(path)
    except OSError:
        return False


def _compile(plan: BuildPlan, path: Path) -> None:
    def run(command: list[str]) -> None:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            log = path.with_suffix(".log")
            log.write_text(f"{' '.join(command)}\n{done.stdout}{done.stderr}", encoding="utf-8")
            error = CompilerError(f"{command[0]} could not build the fused kernels; see {log}")
            error.output = done.stdout + done.stderr
            error.log = log
            raise error

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, "generated_cell.h").write_text(plan.cell, encoding="utf-8")
        objects = []
        commands = []
        for source in plan.sources:
            object_file = f"{folder}/{source.name}.o"
            objects.append(object_file)
            commands.append([*plan.compile, f"-I{folder}", "-c", str(source), "-o", object_file])
        with ThreadPoolExecutor() as pool:
            list(pool.map(run, commands))
        linked = f"{folder}/library.so"
        run([*plan.link, *objects, "-o", linked, *plan.libraries])
        os.replace(linked, path)
    with atomic.replacing(path.with_suffix(".sha256")) as file:
        file.write(_checksum(path))
