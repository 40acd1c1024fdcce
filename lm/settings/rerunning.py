"""Builds the settings for `rerun=`, and refuses to repeat a run whose code or first weights have changed."""

import sys
from pathlib import Path

from lm.cluster.slurm import is_first_process
from lm.data.config import DataConfig
from lm.rnn import naming
from lm.rnn.definition import DefinedCell
from lm.runs import model_folder, provenance
from lm.runs.results import read_results
from lm.runs.settings import Settings, preset, saved_settings
from lm.settings import cells, own_code, saved_run
from lm.system import validation
from lm.system.digests import hash_of_file
from lm.system.errors import UserError
from lm.training.config import Config

ALLOW_CHANGES = "allow_changes=true"
_DECISIVE_PACKAGES = ("wordlm", "torch")


def rerun_settings(run: Path, composed: Settings, overridden: list[str]) -> Settings:
    """Returns the run's saved settings, with the keys in `overridden` taken from `composed`."""
    saved = saved_settings(run)
    if saved_run.names_own_preset(saved, composed) and _preset_names_code(composed):
        # The user gave the preset only to allow its code to be imported.
        overridden = [key for key in overridden if key != "model"]
    settings = saved_run.overridden_settings(saved, composed, overridden, "rerun")
    results = read_results(run)
    if not composed["allow_changes"]:
        _check_was_one_recipe(run, results)
        if "init_from" not in overridden:
            _check_same_first_weights(run, settings["init_from"])
    _settle_what_the_machine_chose(settings, results, overridden)
    _choose_cell(run, settings["model"], composed["model"].get("cell"))
    own_code.check_no_code_is_named(run, settings, composed)
    _note_other_versions(run)
    return settings


def _preset_names_code(composed: Settings) -> bool:
    model = preset(composed["model"].get("name")) or composed["model"]
    others = [str(model.get(key)) for key in ("cell", "optimizer")]
    return bool(own_code.classes_named({"model": model})) or any(map(naming.is_import_path, others))


def saved_data(run: Path) -> DataConfig:
    """Returns the `data` section that the run was trained with."""
    return validation.parse(DataConfig, saved_settings(run)["data"], "data")


def _check_was_one_recipe(run: Path, results: Settings) -> None:
    if changed := results.get("changed_on_resuming"):
        raise UserError(
            f"{run} was resumed with another {changed[0]['key']}, so one run cannot repeat it; "
            f"give the commands in its results.json again, or add {ALLOW_CHANGES} to run its last settings"
        )


def check_same_code(run: Path, config: Config) -> None:
    """Refuses any change to the user's files. A cell's file may be missing if the run has saved its equations."""
    for path in config.import_paths:
        has_equations = path == config.model.cell and config.model.cell_equations is not None
        for change in provenance.changes(run, [path], strictly=True):
            if not has_equations or change.file is not None:
                raise UserError(f"{change.describe(run)}, or add {ALLOW_CHANGES}")


def _check_same_first_weights(run: Path, init_from: str | None) -> None:
    record = provenance.read(run)
    if init_from is None or record is None or record.first_weights is None:
        return
    weights = model_folder.locate(init_from) / model_folder.WEIGHTS
    if hash_of_file(weights) != record.first_weights:
        raise UserError(f"{weights} has changed since {run} started from it; restore it, or add {ALLOW_CHANGES}")


def _settle_what_the_machine_chose(settings: Settings, results: Settings, overridden: list[str]) -> None:
    """Fixes what the clock and the number of cores decided, so that they cannot decide otherwise."""
    if "minutes" in overridden:
        settings["model"]["cuts"] = []
    else:
        settings["minutes"] = None
    if settings["threads"] is None and "threads" not in overridden and "trainer.devices" not in overridden:
        settings["threads"] = results.get("threads")
    trainer = settings["trainer"]
    if results["status"] == "finished" and "trainer.max_time" not in overridden:
        trainer["max_time"] = None
        if results.get("timed_out") and "trainer.max_steps" not in overridden:
            trainer["max_steps"] = results["steps"]


def _choose_cell(run: Path, model: Settings, given: object) -> None:
    """Imports the user's cell if they have named it. Otherwise its saved equations must serve."""
    name = model["cell"]
    if given == name:
        model.pop("cell_equations", None)
        cells.import_cell(model)
        return
    cells.confirm_saved_cell(model, given, run)
    if naming.is_import_path(name):
        cell = naming.known_cell(name, model["cell_equations"])
        if isinstance(cell, DefinedCell) and cell.vectors:
            raise UserError(f"the first values of {name}'s vectors are not among its equations; give model.cell={name}")


def _note_other_versions(run: Path) -> None:
    record = provenance.read(run)
    if record is None or not is_first_process():
        return
    for name in _DECISIVE_PACKAGES:
        then, now = record.packages.get(name), provenance.installed_packages().get(name)
        if then != now:
            print(f"{run} had {name} {then}, and this is {now}, so the last digits may differ.", file=sys.stderr)
