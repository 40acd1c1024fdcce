"""From what Hydra has composed to the settings of one run."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lm.launch import arguments
from lm.runs.settings import Settings, conf_folder
from lm.system.errors import UserError


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("label", arguments.label, replace=True)


@contextmanager
def one_line_hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        first_line = str(error).strip().splitlines()[0]
        needs_plugin = "hydra/sweeper" in first_line or "hydra/launcher" in first_line
        cure = "install the `sweeps` extra" if needs_plugin else "see train.py --help"
        raise UserError(f"{first_line}; {cure}") from error


def compose_run(overrides: Sequence[str], started: float | None = None) -> tuple[Settings, Path]:
    """The settings and the folder of one run, without Hydra's command line."""
    started = time.monotonic() if started is None else started
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(f"{override!r} is not an override; give each as a string of its own, as in 'seed=2'")
        if override.startswith("-"):
            raise UserError(f"{override} is a flag of train.py; give only key=value here, and loop in Python to sweep")
    line = arguments.prepare(overrides)
    register_resolvers()
    with one_line_hydra_errors(), _own_hydra():
        composed = hydra.compose("config", line.overrides, return_hydra_config=True)
        folder = Path(composed.hydra.run.dir).absolute()
        with open_dict(composed):
            del composed["hydra"]
        return run_settings(composed, line.overrides, folder, started), folder


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra allows a process one configuration folder at a time, and the caller may be using its own."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(conf_folder()), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def run_settings(composed: DictConfig, overrides: Sequence[str], folder: Path, started: float) -> Settings:
    """Resolved, with whole paths, and with what `resume=`, `init_from=` or `minutes=` brings."""
    from lm.launch import cells, resuming  # they import torch, which --help does not need
    from lm.launch.budget import planning

    resolved: Any = OmegaConf.to_container(composed, resolve=True)
    settings: Settings = resolved
    _make_absolute(settings, "init_from")
    if isinstance(settings.get("data"), dict):
        _make_absolute(settings["data"], "path")
    overridden = [arguments.key_of(override) for override in overrides]
    if not isinstance(settings.get("model"), dict):
        raise UserError("model must be a mapping of keys to values; choose a preset, as in model=small")
    given_cell = settings["model"].get("cell")
    if settings["resume"] is not None:
        settings = resuming.resumed_settings(folder, settings, resuming.keys_set_by(overrides))
        cells.confirm_saved_cell(settings["model"], given_cell, folder)
    elif settings["init_from"] is not None:
        resuming.adopt_architecture(settings, overridden)
        cells.confirm_saved_cell(settings["model"], given_cell, settings["init_from"])
    else:
        cells.import_cell(settings["model"])
    if settings.get("minutes") is not None and settings["resume"] is None:
        planning.fit_to_minutes(settings, overridden, started)
    return settings


def _make_absolute(section: Settings, key: str) -> None:
    if section.get(key) is not None:
        section[key] = os.path.abspath(os.path.expanduser(str(section[key])))
