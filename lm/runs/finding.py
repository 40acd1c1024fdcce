"""Finds the runs under some folders, and reads them without writing anything."""

import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from lm.runs.results import LOCK, read_results, shown_status
from lm.runs.settings import learning_settings, saved_settings
from lm.system.errors import UserError

OUTPUTS = Path("outputs")
NUMBERED = re.compile(r"(\d+)-[a-z0-9]{3}(_.*)?$")  # the default name of a run's or a sweep's folder
SWEEP_RECORD = "sweep.yaml"
HYDRAS_RECORD = "multirun.yaml"  # the only record that a grid sweep of wordlm 0.1 has
TEXT_KEY = "text_hash"  # stands among a run's settings, since a file can change while its path stays


@dataclass
class Run:
    path: Path
    status: str  # that of results.json, or `diverged`, or `unreadable`
    results: dict[str, Any]
    settings: dict[str, Any]  # by dotted key

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "diverged")

    def figure(self, name: str) -> float | None:
        value = self.results.get(name)
        return value if isinstance(value, int | float) and not math.isnan(value) else None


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


def read_run(path: Path) -> Run:
    is_live = is_being_written(path)  # asked first, or a run that ends meanwhile would look killed
    try:
        results = read_results(path)
        settings = learning_settings(saved_settings(path))
    except (UserError, OSError) as error:
        print(f"warning: cannot read {path}: {str(error).splitlines()[0]}", file=sys.stderr)
        return Run(path, "unreadable", {}, {})
    if "token_hashes" in results:
        tokens = json.dumps([results["token_hashes"], results.get("vocabulary_hash")], sort_keys=True)
        settings[TEXT_KEY] = hashlib.sha256(tokens.encode()).hexdigest()[:8]
    was_killed = results["status"] == "running" and not is_live  # a killed run cannot update its status
    return Run(path, "interrupted" if was_killed else shown_status(results), results, settings)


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
