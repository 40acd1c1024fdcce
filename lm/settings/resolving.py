"""Turns Hydra's composed settings into the `Config` of one run, which may be new or based on an earlier run."""

import json
import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lm.cluster.slurm import is_first_process
from lm.model.layers import RECURRENT
from lm.runs import key_table, model_code, model_folder, provenance
from lm.runs.migrations import settings as migrations
from lm.runs.settings import Settings, flatten, key_of, set_key, with_secrets
from lm.settings import cells, first_model, own_code, rerunning, saved_run, unused_keys
from lm.settings.composing import Request, one_line_hydra_errors
from lm.system import credentials
from lm.system.errors import UserError
from lm.training.config import Config


class Resolution:
    """Merges a request's settings with those that `resume=`, `rerun=` or `init_from=` brings. `config` checks them.

    With `continues`, the same request has begun the run that is in its folder.
    """

    def __init__(self, request: Request, continues: bool = False) -> None:
        self._request = request
        self._given_keys = [key_of(override) for override in request.overrides]
        self._first_model: Path | None = None
        given = _as_plain_data(request.composed)
        given_classes = own_code.classes_named(given)
        if given["resume"] is not None or continues:
            settings = self._resumed(given)
        elif given["rerun"] is not None:
            settings = self._repeated(given)
        elif given["init_from"] is not None:
            settings = self._from_a_model(given)
        else:
            settings = self._new(given)
        source = settings["resume"] or settings["rerun"] or settings["init_from"]
        own_code.import_classes(settings, given_classes, source)
        secret_keys = filter(key_table.may_hold_secret, settings)
        self.settings: Settings = settings | {key: credentials.hide(key, settings[key]) for key in secret_keys}

    def config(self) -> Config:
        """Returns the checked configuration. It refuses user code that has changed since the earlier run, if any."""
        config = Config.from_settings(_with_real_extra(self.settings), [*self._request.flags, *self._request.overrides])
        self._check_nothing_given_is_overruled(config)
        if not config.allow_changes:
            self._check_code(config)
        if is_first_process():
            unused_keys.warn_of(self._given_keys, self.settings)
        return config

    def _resumed(self, given: Settings) -> Settings:
        folder = self._request.folder
        keys = saved_run.keys_set_by(self._request.overrides)
        # A resumed sweep or a requeued job is continuing its run, so the recipe must not change.
        if given["resume"] is None:
            given["resume"] = str(folder)
            keys = ["resume", *filter(key_table.may_change, keys)]
        given_cell = given["model"].get("cell")
        settings = saved_run.resumed_settings(folder, given, keys)
        cells.confirm_saved_cell(settings["model"], given_cell, folder)
        return settings

    def _repeated(self, given: Settings) -> Settings:
        settings = rerunning.rerun_settings(Path(given["rerun"]), given, saved_run.keys_set_by(self._request.overrides))
        if "init_from" in self._given_keys and settings["init_from"] is not None:
            first_model.adopt_architecture(settings, model_folder.locate(settings["init_from"]), self._given_keys)
        return settings

    def _from_a_model(self, settings: Settings) -> Settings:
        given_cell = settings["model"].get("cell")
        self._first_model = model_folder.locate(settings["init_from"])
        first_model.adopt_architecture(settings, self._first_model, self._given_keys)
        cells.confirm_saved_cell(settings["model"], given_cell, settings["init_from"])
        return settings

    def _new(self, settings: Settings) -> Settings:
        saved_equations = settings["model"].pop("cell_equations", None)
        cells.import_cell(settings["model"])
        if "model.cell" not in self._given_keys and not settings["allow_changes"]:
            cells.check_same_equations(settings["model"], saved_equations)
        return settings

    def _check_nothing_given_is_overruled(self, config: Config) -> None:
        given = self.settings["model"]
        if "model.block" in self._given_keys and given["block"] != config.model.block:
            raise UserError("model.block=plain holds only recurrent layers, without model.mlp or model.conv; drop it")
        for key in ("mlp", "conv"):
            if f"model.{key}" in self._given_keys and given[key] and config.model.block == "none":
                raise UserError(
                    f"model.block=none adds nothing around a layer, so model.{key} cannot apply; drop one of the two"
                )
        built_in = [name for name in config.model.layer_names if name != RECURRENT and "." not in name]
        if config.model.block == "none" and built_in and config.model.num_layers > 1:
            raise UserError(
                f"{built_in[0]} has no residual connection, so a stack of it would not learn; drop model.block=none"
            )
        if "model.num_layers" in self._given_keys and given["num_layers"] != config.model.num_layers:
            raise UserError(f"model.layer lists {config.model.num_layers} layers; raise model.num_layers, or drop it")

    def _check_code(self, config: Config) -> None:
        if config.resume is not None:
            saved_as_equations = config.model.cell if config.model.cell_equations is not None else None
            paths = [path for path in config.import_paths if path != saved_as_equations]
            provenance.check_unchanged(self._request.folder, paths, rerunning.ALLOW_CHANGES)
        elif config.rerun is not None:
            rerunning.check_same_code(Path(config.rerun), config)
        elif self._first_model is not None:
            description = model_folder.describe(self._first_model)
            model_code.check_unchanged(
                self._first_model, description, config.model.imported_paths, rerunning.ALLOW_CHANGES
            )
        else:  # The main configuration file may be a run's config.yaml.
            provenance.check_unchanged(self._request.config_folder, config.import_paths, rerunning.ALLOW_CHANGES)


def for_worker(config: Config) -> str:
    """Returns the configuration as text, for another process of the same run."""
    return json.dumps(config.as_settings() | {"allow_changes": True})  # This process has checked for changes.


def in_worker(text: str) -> Config:
    """Parses the text from `for_worker`, and imports the user's code that the first process was allowed to import."""
    settings = json.loads(text)
    model = settings["model"]
    if model.get("cell_equations") is None:
        cells.confirm_saved_cell(model, model["cell"], "the run")
    own_code.import_classes(settings, given=own_code.classes_named(settings))
    return Config.from_settings(_with_real_extra(settings))


def _with_real_extra(settings: Settings) -> Settings:
    """Puts the passwords back into `extra`, which the user's own code reads from the configuration."""
    return settings | {"extra": with_secrets("extra", settings.get("extra", {}))}


def _as_plain_data(composed: DictConfig) -> Settings:
    """Resolves the interpolations, and makes each path whole. The configuration may be an old run's config.yaml."""
    with one_line_hydra_errors():
        resolved: Any = OmegaConf.to_container(composed, resolve=True)
    settings: Settings = {"rerun": None, "allow_changes": False} | resolved
    if not isinstance(settings.get("model"), dict):
        raise UserError("model must be a mapping of keys to values; choose a preset, as in model=small")
    settings["model"] = migrations.without_removed_keys(settings["model"])
    if isinstance(settings.get("data"), dict):
        data = settings["data"] = migrations.data_section(settings["data"])
        for key in ("column", "answer_mark"):
            if type(data.get(key)) is int:  # A column may be called 2024.
                data[key] = str(data[key])
        if isinstance(data["also"], dict):
            data["also"] = {name: path for name, path in data["also"].items() if path is not None}
    for key, path in flatten(settings).items():
        if key_table.is_path(key) and path is not None:
            set_key(settings, key, os.path.abspath(os.path.expanduser(str(path))))
    return settings
