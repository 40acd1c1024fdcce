"""A run folder: its lock, its log, and results.json."""

import importlib.metadata
import logging
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from tqdm import tqdm

import lm
from lm.runs.results import FORMAT_VERSION, LOCK, read_results
from lm.system import atomic
from lm.system.errors import UserError

log = logging.getLogger("wordlm")

_FIGURES = ("words_per_sec", "train_ppl", "valid_ppl", "test_ppl", "test_tokens", "vocab_size", "backend", "device")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:  # tracebacks go to the file alone
            tqdm.write(record.getMessage(), file=sys.stderr)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.model = path, path / "checkpoints", path / "model"
        self.results: dict[str, Any] = {"format_version": FORMAT_VERSION, "status": "running"}
        self.results |= {"steps": 0, "epochs": 0, "seconds": 0.0} | dict.fromkeys(_FIGURES)

    @contextmanager
    def locked(self, resuming: bool) -> Iterator[None]:
        """The system releases the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            raise UserError(
                f"another process is writing {self.path}; stop it, or choose another hydra.run.dir"
            ) from None
        try:
            if not resuming and any((self.path / name).exists() for name in ("config.yaml", "model", "checkpoints")):
                raise UserError(f"{self.path} already holds a run; use resume={self.path}, or another hydra.run.dir")
            if resuming and (self.path / "results.json").exists():
                self.results = read_results(self.path)
            yield
        finally:
            lock.release()
            if not (self.path / "config.yaml").exists():
                (self.path / LOCK).unlink(missing_ok=True)

    @contextmanager
    def started(self, settings: dict[str, Any]) -> Iterator[None]:
        """Writes the configuration, and sends the log to train.log and the screen."""
        for leftover in [*self.path.glob(".*.tmp"), *self.checkpoints.glob(".*.tmp")]:
            leftover.unlink()
        self.write_config(settings)
        self.results.pop("error", None)
        self.report(status="running", test_ppl=None, test_tokens=None, versions=_versions(), commit=_commit())
        file = logging.FileHandler(self.path / "train.log", encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.handlers, log.propagate, log.disabled = [file, _AboveProgressBar()], False, False
        log.setLevel(logging.INFO)
        try:
            yield
        finally:
            log.handlers = []
            file.close()

    def write_config(self, settings: dict[str, Any]) -> None:
        text = yaml.safe_dump(settings | {"resume": None}, sort_keys=False, allow_unicode=True)
        atomic.write_text(self.path / "config.yaml", text)

    def report(self, **results: Any) -> None:
        self.results |= results
        atomic.write_json(self.path / "results.json", self.results)


def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "pytorch-lightning", "hydra-core")}
    return {"wordlm": lm.__version__, "python": platform.python_version(), **packages}


def _commit() -> str | None:
    root = Path(lm.__file__).parent.parent
    if not (root / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
