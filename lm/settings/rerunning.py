"""Builds the settings for `rerun=`, and refuses to repeat a run whose code or first weights have changed."""

import sys
from pathlib import Path

from lm.cluster.slurm import is_first_process
from lm.rnn import naming
from lm.rnn.definition import DefinedCell
from lm.runs import model_folder, provenance
from lm.runs.results import read_results
from lm.runs.settings import Settings
from lm.settings import cells, own_code, resuming
from lm.system.errors import UserError

WAY_ROUND = "allow_changes=true"
_DECISIVE_PACKAGES = ("wordlm", "torch")


def rerun_settings(run: Path, composed: Settings, overridden: list[str]) -> Settings:
    """Returns the run's saved settings, with the keys in `overridden` taken from `composed`."""
    settings = resuming.overridden_settings(run, composed, overridden, "rerun")
    results = read_results(run)
    if not composed["allow_changes"]:
        _check_was_one_recipe(run, results)
        _check_same_code(run, settings, composed)
        if "init_from" not in overridden:
            _check_same_first_weights(run, settings["init_from"])
    _settle_what_the_machine_chose(settings, results, overridden)
    _choose_cell(run, settings["model"], composed["model"].get("cell"))
    own_code.check_no_code_is_named(run, settings, composed)
    _note_other_versions(run)
    return settings


def _check_was_one_recipe(run: Path, results: Settings) -> None:
    if changed := results.get("changed_on_resuming"):
        raise UserError(
            f"{run} was resumed with another {changed[0]}, so one run cannot repeat it; "
            f"give the commands in its results.json again, or add {WAY_ROUND} to run its last settings"
        )


def _check_same_code(run: Path, settings: Settings, composed: Settings) -> None:
    cell = settings["model"]["cell"]
    for path in own_code.import_paths(settings):
        for change in provenance.changes(run, [path], strictly=True):
            has_equations = path == cell and settings["model"].get("cell_equations") is not None
            equations_serve = has_equations and change.file is None and composed["model"].get("cell") != cell
            if not equations_serve:
                raise UserError(f"{change.describe(run)}, or add {WAY_ROUND}")


def _check_same_first_weights(run: Path, init_from: str | None) -> None:
    record = provenance.read(run)
    if init_from is None or record is None or record.first_weights is None:
        return
    weights = model_folder.locate(init_from) / model_folder.WEIGHTS
    if provenance.hash_of(weights) != record.first_weights:
        raise UserError(f"{weights} has changed since {run} started from it; restore it, or add {WAY_ROUND}")


def _settle_what_the_machine_chose(settings: Settings, results: Settings, overridden: list[str]) -> None:
    """Fixes what the clock and the number of cores decided, so that they cannot decide otherwise."""
    if "minutes" in overridden:
        settings["model"]["cuts"] = []
    else:
        settings["minutes"] = None
    if settings["threads"] is None and "threads" not in overridden and "trainer.devices" not in overridden:
        settings["threads"] = results.get("threads")
    trainer = settings["trainer"]
    if trainer["max_time"] and results["status"] == "finished" and "trainer.max_time" not in overridden:
        trainer["max_time"] = None
        if "trainer.max_steps" not in overridden:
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
