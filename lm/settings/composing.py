"""From what Hydra has composed to the settings of one run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lm.cluster.slurm import is_first_process
from lm.runs import migrations
from lm.runs.finding import is_sweep
from lm.runs.settings import Settings, conf_folder, may_change
from lm.settings import arguments, folder_names, unused_keys
from lm.system import credentials
from lm.system.errors import UserError


def register_resolvers() -> None:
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
        raise UserError(f"{first_line}; {cure}") from error


class Request(NamedTuple):
    """What Hydra makes of a command line, or of one trial of it."""

    composed: DictConfig
    overrides: list[str]  # without Hydra's own
    folder: Path
    config_folder: Path | None = None  # where the main configuration file is, which may be a run's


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
        overrides = [word for word in overrides if arguments.key_of(word) != "resume"]
        overrides.append(f"resume={arguments.quote(str(resumed))}")
    line = arguments.prepare(overrides)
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


def run_settings(request: Request, continues: bool = False) -> Settings:
    """Returns the request's settings: resolved, with whole paths, and with what `resume=` or `init_from=` brings.

    With `continues`, the same request has begun the run that is in its folder.
    """
    # These import torch, which --help does not need.
    from lm.runs import model_folder, provenance
    from lm.settings import cells, first_model, own_code, rerunning, resuming

    composed, overrides, folder, config_folder = request
    with one_line_hydra_errors():
        resolved: Any = OmegaConf.to_container(composed, resolve=True)
    settings: Settings = {"rerun": None, "allow_changes": False} | resolved  # an old run's config.yaml lacks them
    _make_absolute(settings, "init_from")
    _make_absolute(settings, "rerun")
    if isinstance(settings.get("data"), dict):
        # The configuration may be an old run's config.yaml.
        settings["data"] = migrations.data_section(settings["data"])
        _make_absolute(settings["data"], "path")
        _make_absolute(settings["data"], "tokenizer_model")
        if type(settings["data"].get("column")) is int:  # a column may be called 2024
            settings["data"]["column"] = str(settings["data"]["column"])
    overridden = [arguments.key_of(override) for override in overrides]
    if not isinstance(settings.get("model"), dict):
        raise UserError("model must be a mapping of keys to values; choose a preset, as in model=small")
    given_cell = settings["model"].get("cell")
    given_classes = own_code.classes_named(settings)
    earlier_run: Path | None  # the run whose code this one must have
    if settings["resume"] is not None or continues:
        keys = resuming.keys_set_by(overrides)
        if settings["resume"] is None:
            settings["resume"] = str(folder)
            keys = ["resume", *filter(may_change, keys)]
        settings = resuming.resumed_settings(folder, settings, keys)
        cells.confirm_saved_cell(settings["model"], given_cell, folder)
        earlier_run, its_code = folder, own_code.import_paths(settings)
        if settings["model"].get("cell_equations") is not None:
            its_code.remove(settings["model"]["cell"])
    elif settings["rerun"] is not None:
        settings = rerunning.rerun_settings(Path(settings["rerun"]), settings, resuming.keys_set_by(overrides))
        if "init_from" in overridden and settings["init_from"] is not None:
            first_model.adopt_architecture(settings, overridden)
        earlier_run, its_code = None, []  # it has checked them
    elif settings["init_from"] is not None:
        first_model.adopt_architecture(settings, overridden)
        cells.confirm_saved_cell(settings["model"], given_cell, settings["init_from"])
        earlier_run = model_folder.run_of(model_folder.locate(settings["init_from"]))
        its_code = own_code.model_paths(settings)
    else:
        saved_equations = settings["model"].pop("cell_equations", None)
        cells.import_cell(settings["model"])
        if "model.cell" not in overridden and not settings["allow_changes"]:
            cells.check_same_equations(settings["model"], saved_equations)
        earlier_run, its_code = config_folder, own_code.import_paths(settings)
    own_code.import_classes(settings, given_classes, settings["resume"] or settings["rerun"] or settings["init_from"])
    if not settings["allow_changes"]:
        provenance.check_unchanged(earlier_run, its_code, rerunning.WAY_ROUND)
    if is_first_process():
        unused_keys.warn_of(overridden, settings)
    hidden: Settings = credentials.hide("", settings)
    return hidden


def _make_absolute(section: Settings, key: str) -> None:
    if section.get(key) is not None:
        section[key] = os.path.abspath(os.path.expanduser(str(section[key])))
