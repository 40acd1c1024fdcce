"""Has Hydra compose a request from overrides, for `lm.fit` and `lm.compose`, and shortens its errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, InstantiationException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lm.runs.finding import is_sweep
from lm.runs.monitor import Monitor
from lm.runs.settings import conf_folder, key_of
from lm.settings import arguments, folder_names
from lm.system.errors import UserError


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("direction", lambda *monitor: f"{Monitor(*monitor).mode}imize", replace=True)
    OmegaConf.register_new_resolver("label", folder_names.label, replace=True)
    OmegaConf.register_new_resolver("short_label", folder_names.short_label, replace=True)
    OmegaConf.register_new_resolver("new_folder", folder_names.new_folder, replace=True, use_cache=True)


@contextmanager
def one_line_hydra_errors() -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        raise UserError(f"a configuration file is not valid YAML: {' '.join(str(error).split())}; mend it") from error
    except (HydraException, OmegaConfBaseException) as error:
        first_line = str(error).strip().splitlines()[0]
        needs_plugin = "hydra/sweeper" in first_line or "hydra/launcher" in first_line
        cure = "install the `sweeps` extra" if needs_plugin else "see train.py --help"
        if first_line.startswith("Could not override 'extra."):
            cure = "add a key of your own with a +, as in +extra.NAME=1"
        if isinstance(error, InstantiationException) and error.__cause__ is not None:
            first_line = f"{first_line} {error.__cause__}"
        raise UserError(f"{first_line}; {cure}") from error


class Request(NamedTuple):
    """What Hydra makes of a command line, or of one trial of it."""

    composed: DictConfig
    overrides: list[str]  # without Hydra's own
    folder: Path
    config_folder: Path | None = None  # where the main configuration file is, which may be a run's
    flags: Sequence[str] = ()  # the command-line flags that name the user's own configuration files


def compose_request(overrides: Sequence[str]) -> Request:
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(f"{override!r} is not an override; give each as a string of its own, as in 'seed=2'")
        if override.startswith("-"):
            raise UserError(f"{override} is a flag of train.py; give only key=value here, and loop in Python to sweep")
    resumed = arguments.path_given("resume", overrides)
    if resumed is not None and (is_sweep(resumed) or ("resume=latest" in overrides and is_sweep(resumed.parent))):
        raise UserError("resume= names a sweep, or a trial of one; finish it with train.py, or give one run's folder")
    if resumed is not None:  # so that `latest` is looked for once
        overrides = [word for word in overrides if key_of(word) != "resume"]
        overrides.append(f"resume={arguments.quote(str(resumed))}")
    line = arguments.prepare(arguments.CommandLine(arguments.as_meant(overrides)))
    register_resolvers()
    with one_line_hydra_errors(), _own_hydra():
        composed = hydra.compose("config", line.overrides, return_hydra_config=True)
        folder = Path(composed.hydra.run.dir).absolute()
        own: Any = OmegaConf.to_container(composed.hydra.overrides.task, resolve=False)
        with open_dict(composed):
            del composed["hydra"]
        return Request(composed, own, folder)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Gives Hydra our configuration folder within the block. It allows only one, and the caller may have its own."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(conf_folder()), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
