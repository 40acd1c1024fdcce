"""Turns what Hydra has composed into the settings of one run: a new one, or one that follows an earlier run."""

import os
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lm.cluster.slurm import is_first_process
from lm.runs import migrations, model_folder, provenance
from lm.runs.settings import Settings, may_change
from lm.settings import arguments, cells, first_model, own_code, rerunning, resuming, unused_keys
from lm.settings.composing import Request, one_line_hydra_errors
from lm.system import credentials
from lm.system.errors import UserError


def run_settings(request: Request, continues: bool = False) -> Settings:
    """Returns the request's settings: resolved, with whole paths, and with what `resume=` or `init_from=` brings.

    With `continues`, the same request has begun the run that is in its folder.
    """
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
