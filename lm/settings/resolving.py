"""Turns what Hydra has composed into the settings of one run: a new one, or one that follows an earlier run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from lm.cluster.slurm import is_first_process
from lm.runs import migrations, model_folder, provenance
from lm.runs.settings import Settings, may_change
from lm.settings import arguments, cells, first_model, own_code, rerunning, resuming, unused_keys
from lm.settings.composing import Request, one_line_hydra_errors
from lm.system import credentials
from lm.system.errors import UserError


class _Start(NamedTuple):
    """Holds a run's settings, and the earlier run whose code it must share."""

    settings: Settings
    earlier_run: Path | None = None
    shared_code: Sequence[str] = ()  # import paths


def run_settings(request: Request, continues: bool = False) -> Settings:
    """Returns the request's settings, with what `resume=`, `rerun=` or `init_from=` brings.

    With `continues`, the same request has begun the run that is in its folder.
    """
    given = _as_plain_data(request.composed)
    typed = [arguments.key_of(override) for override in request.overrides]
    given_classes = own_code.classes_named(given)
    if given["resume"] is not None or continues:
        start = _resumed(given, request)
    elif given["rerun"] is not None:
        start = _repeated(given, request, typed)
    elif given["init_from"] is not None:
        start = _from_a_model(given, typed)
    else:
        start = _new(given, request, typed)

    settings = start.settings
    own_code.import_classes(settings, given_classes, settings["resume"] or settings["rerun"] or settings["init_from"])
    if not settings["allow_changes"]:
        provenance.check_unchanged(start.earlier_run, start.shared_code, rerunning.WAY_ROUND)
    if is_first_process():
        unused_keys.warn_of(typed, settings)
    hidden: Settings = credentials.hide("", settings)
    return hidden


def _as_plain_data(composed: DictConfig) -> Settings:
    """Resolves the interpolations, and makes each path whole. The configuration may be an old run's config.yaml."""
    with one_line_hydra_errors():
        resolved: Any = OmegaConf.to_container(composed, resolve=True)
    settings: Settings = {"rerun": None, "allow_changes": False} | resolved
    if not isinstance(settings.get("model"), dict):
        raise UserError("model must be a mapping of keys to values; choose a preset, as in model=small")
    _make_absolute(settings, "init_from")
    _make_absolute(settings, "rerun")
    if isinstance(settings.get("data"), dict):
        data = settings["data"] = migrations.data_section(settings["data"])
        _make_absolute(data, "path")
        _make_absolute(data, "tokenizer_model")
        if type(data.get("column")) is int:  # a column may be called 2024
            data["column"] = str(data["column"])
    return settings


def _resumed(given: Settings, request: Request) -> _Start:
    keys = resuming.keys_set_by(request.overrides)
    if given["resume"] is None:  # a sweep or a job has come back to its run, which keeps its recipe
        given["resume"] = str(request.folder)
        keys = ["resume", *filter(may_change, keys)]
    given_cell = given["model"].get("cell")
    settings = resuming.resumed_settings(request.folder, given, keys)
    cells.confirm_saved_cell(settings["model"], given_cell, request.folder)
    code = own_code.import_paths(settings)
    if settings["model"].get("cell_equations") is not None:  # they serve in place of its file
        code.remove(settings["model"]["cell"])
    return _Start(settings, request.folder, code)


def _repeated(given: Settings, request: Request, typed: list[str]) -> _Start:
    settings = rerunning.rerun_settings(Path(given["rerun"]), given, resuming.keys_set_by(request.overrides))
    if "init_from" in typed and settings["init_from"] is not None:
        first_model.adopt_architecture(settings, typed)
    return _Start(settings)  # `rerun_settings` has checked the code, more strictly


def _from_a_model(settings: Settings, typed: list[str]) -> _Start:
    given_cell = settings["model"].get("cell")
    first_model.adopt_architecture(settings, typed)
    cells.confirm_saved_cell(settings["model"], given_cell, settings["init_from"])
    its_run = model_folder.run_of(model_folder.locate(settings["init_from"]))
    return _Start(settings, its_run, own_code.model_paths(settings))


def _new(settings: Settings, request: Request, typed: list[str]) -> _Start:
    """Starts afresh. If the configuration is a run's config.yaml, the code must still be that run's."""
    saved_equations = settings["model"].pop("cell_equations", None)
    cells.import_cell(settings["model"])
    if "model.cell" not in typed and not settings["allow_changes"]:
        cells.check_same_equations(settings["model"], saved_equations)
    return _Start(settings, request.config_folder, own_code.import_paths(settings))


def _make_absolute(section: Settings, key: str) -> None:
    if section.get(key) is not None:
        section[key] = os.path.abspath(os.path.expanduser(str(section[key])))
