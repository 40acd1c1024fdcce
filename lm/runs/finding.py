"""Finds the folders of runs and sweeps."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from lm.system.errors import UserError

OUTPUTS = Path("outputs")
NUMBERED = re.compile(r"(\d+)-[a-z0-9]{3}(_.*)?$")  # the default name of a run's or a sweep's folder
LOCK = ".lock"
SWEEP_RECORD = "sweep.yaml"
HYDRAS_RECORD = "multirun.yaml"  # the only record that a grid sweep of wordlm 0.1 has


def is_being_written(run: Path) -> bool:
    """Returns whether a process holds the run's lock. Unlike taking a `FileLock`, this changes no file."""
    try:
        with (run / LOCK).open("rb") as lock:
            return not _can_lock(lock.fileno())
    except FileNotFoundError:
        return False
    except OSError:
        return True


def _can_lock(descriptor: int) -> bool:
    """Tries to take a shared lock on the file. If a writer holds it, this raises OSError (False on Windows).

    filelock has only exclusive locks, which NFS refuses for a read-only file and two readers would fight over.
    """
    try:
        import fcntl
    except ImportError:  # Windows
        return filelock.lock_descriptor(descriptor, blocking=False)
    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return True


def run_folders(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders.sort()
        if "results.json" in files:
            yield Path(parent)


def short_name(folder_name: str) -> str:
    """Returns the number of a folder that has a default name, or else its whole name."""
    match = NUMBERED.match(folder_name)
    return match[1] if match else folder_name


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_RECORD).is_file() or (folder / HYDRAS_RECORD).is_file()


def named_folder(name: str | os.PathLike[str], with_model: bool = False) -> Path:
    """Returns the folder that the user means by `name`, which is a path or `latest`.

    `latest` is the run under outputs/ that was last started or resumed, unless a folder has that very name.

    With `with_model`, runs that have saved none are passed over, if any has.
    """
    path = Path(name).expanduser()
    if os.fspath(name) != "latest" or path.exists():
        return path
    runs = [run for run in run_folders(OUTPUTS) if (run / "config.yaml").is_file()]
    if not runs:
        raise UserError(f"latest names the newest run, but {OUTPUTS.absolute()} has none; give a run's folder")
    if with_model:
        runs = [run for run in runs if (run / "model").is_dir()] or runs
    newest = max(runs, key=lambda run: (run / "config.yaml").stat().st_mtime_ns)
    print(f"latest is {newest}", file=sys.stderr)
    return newest
