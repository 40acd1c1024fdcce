"""A run folder: its lock, its log, and results.json."""

import functools
import importlib.metadata
import logging
import platform
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from tqdm import tqdm

from lm.runs import experiment
from lm.runs.experiment import Flat
from lm.runs.finding import LOCK
from lm.runs.results import FORMAT_VERSION, read_results
from lm.runs.settings import Settings
from lm.system import atomic, credentials, package
from lm.system.errors import UserError

log = logging.getLogger("wordlm")

_FIGURES = (
    *("words_per_sec", "train_ppl", "valid_ppl", "monitored", "test_ppl", "test_known_ppl", "test_tokens"),
    *("valid_bits_per_byte", "test_bits_per_byte", "vocab_size", "backend", "device"),
)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:  # tracebacks go to the file alone
            with suppress(OSError):  # a terminal that has hung up must not cost the checkpoint
                tqdm.write(record.getMessage(), file=sys.stderr)


class _WithoutPasswords(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return credentials.without_passwords(super().format(record))  # a library's traceback may quote an address


class RunFolder:
    def __init__(self, path: Path, job_name: str | None = None) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.results: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "status": "running",
            "steps": 0,
            "epochs": 0,
            "seconds": 0.0,
            **dict.fromkeys(_FIGURES),
        }
        if job_name is not None:
            self.results["origin"] = job_name
        self.as_used: Flat = {}  # entries that the experiment's record adds to the settings, or overrides
        self._settings: Flat = {}
        self.on_report: Callable[[dict[str, Any]], None] | None = None

    def check_unused(self, loggers: Iterable[str] = ()) -> None:
        """Refuses a folder with files that a new run with these loggers would overwrite or mix with its own."""
        if any((self.path / name).exists() for name in ("config.yaml", "model", "checkpoints")):
            raise UserError(f"{self.path} already holds a run; use resume={self.path}, or another hydra.run.dir")
        names = ["results.json", "snapshots"]
        # If there is a lock file, source/ and the logs are leftovers of a run that was killed as it started.
        if not (self.path / LOCK).exists():
            names += ["source", *loggers]
        for name in names:
            if (self.path / name).exists():
                raise UserError(f"{self.path / name} exists, and a run would write there; give another hydra.run.dir")

    @contextmanager
    def locked(self, resuming: bool) -> Iterator[None]:
        """Holds the run's lock during the block. The system releases the lock if its holder dies.

        A run that never starts leaves nothing behind.
        """
        with removing_unused(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK)
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                raise UserError(
                    f"another process is writing {self.path}; stop it, or choose another hydra.run.dir"
                ) from None
            try:
                if not resuming:
                    self.check_unused()
                elif (self.path / "results.json").exists():
                    self.results = read_results(self.path)
                yield
            finally:
                lock.release()
                if not (self.path / "config.yaml").exists():
                    (self.path / LOCK).unlink(missing_ok=True)

    @contextmanager
    def started(self, settings: Settings) -> Iterator[None]:
        """Writes the configuration, and sends the log to train.log and the screen."""
        for path in (self.path / "config.yaml", self.path / "results.json", self.checkpoints / "*.ckpt"):
            atomic.remove_leftovers(path)
        self.write_config(settings)
        for key in ("error", "diverged"):
            self.results.pop(key, None)
        self.results |= self.results.pop("saved_at", {})
        self.report(status="running", versions=_versions(), commit=_commit())
        with _logging_to(self.path / "train.log"):
            yield

    def write_config(self, settings: Settings) -> None:
        text = yaml.safe_dump(
            settings | {"resume": None, "rerun": None, "allow_changes": False}, sort_keys=False, allow_unicode=True
        )
        atomic.write_text(self.path / "config.yaml", text)
        self._settings = experiment.comparable(settings) | self.as_used
        self.results["own_keys"] = experiment.own_keys(self._settings, self.results.get("commands", []))

    def report(self, **results: Any) -> None:
        """Writes results.json with these results, and with the record of the experiment."""
        self.results |= results
        self.results |= experiment.record(self._settings, self.results)
        atomic.write_json(self.path / "results.json", self.results)
        if self.on_report is not None:
            self.on_report(self.results)


@contextmanager
def removing_unused(path: Path) -> Iterator[None]:
    """Removes `path` and its parents again, as far as the block has made them and left them empty."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        yield
    finally:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(_WithoutPasswords("%(asctime)s %(message)s"))
    handlers = log.handlers
    propagate = log.propagate
    level = log.level
    disabled = log.disabled
    log.handlers = [*handlers, file, _AboveProgressBar()]
    log.propagate = False
    log.setLevel(logging.INFO)
    log.disabled = False
    try:
        yield
    finally:
        log.handlers = handlers
        log.propagate = propagate
        log.setLevel(level)
        log.disabled = disabled
        file.close()


@functools.cache
def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "pytorch-lightning", "hydra-core")}
    return {"wordlm": package.VERSION, "python": platform.python_version(), **packages}


@functools.cache
def _commit() -> str | None:
    """Returns the checkout's commit. It is read once, since a process goes on with the code that it has loaded."""
    root = package.FOLDER.parent
    if not (root / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
