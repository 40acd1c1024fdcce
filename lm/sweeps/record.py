"""Records a sweep's overrides in its folder, and turns `resume=SWEEP` or `rerun=SWEEP` back into them."""

import glob
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from lm.cluster.slurm import is_first_process
from lm.runs import key_table, study_record
from lm.runs.finding import HYDRAS_RECORD, SWEEP_RECORD, is_being_written, is_sweep, run_folders
from lm.runs.migrations import settings as migrations
from lm.runs.settings import key_of, labs_conf_folder
from lm.settings import arguments, attempts
from lm.settings.arguments import CommandLine
from lm.sweeps import config_folders, presets, sweeper
from lm.sweeps.trust import may_name_code
from lm.system import atomic
from lm.system.errors import UserError, newer_format, one_line_errors

FORMAT_VERSION = 4
_NOT_RECORDED = (  # each start sets them anew
    "hydra.run.dir",
    "hydra.mode",
    "hydra.searchpath",
    "hydra.sweep.dir",
    "hydra.callbacks.record.resumed",
    "hydra.callbacks.summary.original",
    "hydra.job.config.override_dirname.exclude_keys",
)


def expand_resume(line: CommandLine) -> CommandLine:
    """Expands `resume=SWEEP` into the command line that finishes that sweep. For a run, it only resolves the path.

    If `resume=latest` finds a trial of a sweep, the whole sweep is resumed.
    """
    folder = arguments.path_given("resume", line.overrides)
    if folder is None:
        return line
    given = [override for override in line.overrides if key_of(override) != "resume"]
    if "resume=latest" in line.overrides and is_sweep(folder.parent):
        folder = folder.parent
    if not is_sweep(folder):
        return replace(line, overrides=[*given, f"resume={arguments.quote(str(folder))}"])
    arguments.check_conf_is_outside(folder)
    if any(key_of(override) in ("hydra.run.dir", "hydra.sweep.dir") for override in given):
        raise UserError("resume= continues in the sweep's own folder; drop hydra.run.dir and hydra.sweep.dir")
    overrides = _merged(read(folder)["overrides"], given, folder, _checked_change)
    place = [f"hydra.sweep.dir={arguments.quote(str(folder))}", "hydra.callbacks.record.resumed=true"]
    return replace(
        line, overrides=[*overrides, *place, *_search_path(line, folder, prefers_saved=False)], multirun=True
    )


def expand_rerun(line: CommandLine) -> CommandLine:
    """Returns the command line that repeats a sweep in a new folder, if `rerun=` names one. Any key may change."""
    folder = arguments.path_given("rerun", line.overrides)
    if folder is None or not is_sweep(folder) or "resume" in map(key_of, line.overrides):
        return line
    arguments.check_conf_is_outside(folder)
    record = read(folder)
    not_repeated = ("hydra.sweeper.storage", "hydra.sweeper.sampler.seed")  # The old trials would steer the new ones.
    saved = [
        _moved(word, record.get("folder"), folder) for word in record["overrides"] if key_of(word) not in not_repeated
    ]
    if record.get("sampler_seed") is not None:
        saved.append(f"hydra.sweeper.sampler.seed={record['sampler_seed']}")
    given = [override for override in line.overrides if key_of(override) != "rerun"]
    overrides = _merged(saved, given, folder, lambda saved, given: given)
    if not any(key_of(override).partition(".")[0] in ("data", "init_from", "allow_changes") for override in given):
        overrides.append(f"hydra.callbacks.summary.original={arguments.quote(str(folder))}")
    return replace(line, overrides=[*overrides, *_search_path(line, folder, prefers_saved=True)], multirun=True)


def _moved(override: str, former_folder: str | None, folder: Path) -> str:
    """Rewrites an override's paths for a sweep whose folder has moved, keeping them relative to that folder.

    The override is left as it is unless all the new paths exist.
    """
    if not former_folder or not key_table.is_path(key_of(override)) or may_name_code(override):
        return override
    paths = arguments.paths_in(override)
    moved = [os.path.abspath(folder / os.path.relpath(path, former_folder)) for path in paths]
    if not paths or not all(os.path.exists(path) or glob.glob(path, recursive=True) for path in moved):
        return override
    return f"{override.partition('=')[0]}={','.join(map(arguments.quote, moved))}"


def _search_path(line: CommandLine, folder: Path, prefers_saved: bool) -> list[str]:
    """Returns the override that finds the sweep's own presets, unless the user has said where they are."""
    if line.names_other_config or "hydra.searchpath" in map(key_of, line.overrides):
        return []
    places = config_folders.remembered(folder)
    labs = [f"file://{labs_conf}"] if (labs_conf := labs_conf_folder()) else []
    own_folders = [Path(place.removeprefix("file://")) for place in places + labs]
    saved = presets.trusted_place(folder, own_folders, prefers_saved)
    if saved is not None:
        places = [f"file://{saved}", *places, *labs] if prefers_saved else [*places, *labs, f"file://{saved}"]
    return [f"hydra.searchpath=[{','.join(map(arguments.quote, places))}]"] if places else []


def _merged(saved: list[str], given: list[str], folder: Path, change: Callable[[str | None, str], str]) -> list[str]:
    """Merges the given overrides into the saved ones, keeping the saved order because it numbers the trials."""
    unused = {key_of(override): override for override in given}
    merged = []
    for override in saved:
        key = key_of(override)
        if key in unused:
            merged.append(change(override, unused.pop(key)))
        elif any(key.startswith(f"{section}.") for section in unused if section not in ("model", "data")):
            continue  # The user has replaced the whole section, as in +callbacks.mine=null.
        elif may_name_code(override):
            raise UserError(f"{folder} was started with {override}, which could run code; give that override again")
        else:
            merged.append(override)
    return merged + [change(None, override) for override in unused.values()]


def _checked_change(saved: str | None, given: str) -> str:
    if saved is not None and arguments.are_alike(saved, given):
        return saved
    key = key_of(given)
    varies = arguments.varies(given) or (saved is not None and arguments.varies(saved))
    if not key_table.may_change(key) or varies:
        raise UserError(
            f"resume= finishes a sweep as it began, so {key} cannot change; "
            "drop it, give resume= one trial's folder, or start a new sweep"
        )
    return given


def read(folder: Path) -> dict[str, Any]:
    path = folder / SWEEP_RECORD if (folder / SWEEP_RECORD).exists() else folder / HYDRAS_RECORD
    try:
        record = yaml.safe_load(path.read_bytes())
        if path.name == HYDRAS_RECORD:
            record = _record_of(record["hydra"]["overrides"]) | {"format_version": 1}
        version = int(record["format_version"])
        if not all(isinstance(override, str) for override in record["overrides"]):
            raise TypeError("overrides")
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or is not wordlm's; restore it, resume each unfinished trial by its folder, "
            "or give a new sweep another hydra.sweep.dir"
        ) from error
    if version > FORMAT_VERSION:
        raise newer_format(path, version, FORMAT_VERSION)
    return migrations.sweep_record(record)


def _record_of(overrides: dict[str, list[str]]) -> dict[str, Any]:
    """Builds a sweep's record from the `overrides` section of Hydra's configuration."""
    kept = [word for word in [*overrides["task"], *overrides["hydra"]] if key_of(word) not in _NOT_RECORDED]
    return {"format_version": FORMAT_VERSION, "overrides": kept}


def _check_unused(folder: Path) -> None:
    for name in ("optimization_results.yaml", "optuna.log", study_record.FILE, presets.FOLDER):
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists, and a sweep would write there; give another hydra.sweep.dir")


def _settle_search(options: DictConfig, record: dict[str, Any]) -> None:
    """Sets the search's name and sampler seed in both the record and the sweeper's options.

    The saved seed comes first, then the configured one. Without either, a new seed is drawn.
    """
    seeds = (record.get("sampler_seed"), options.sampler.seed, secrets.randbelow(2**31))
    record["sampler_seed"] = next(seed for seed in seeds if seed is not None)
    record.setdefault("name", secrets.token_hex(4))
    with read_write(options):
        options.sampler.seed = record["sampler_seed"]
        options.sweep_name = record["name"]


class SweepRecord(Callback):
    def __init__(self, resumed: bool) -> None:
        self._resumed = resumed

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        is_search = "sweep_name" in config.hydra.sweeper
        if not is_first_process() and not is_search:
            return
        folder = Path(config.hydra.sweep.dir)
        overrides: Any = OmegaConf.to_container(config.hydra.overrides, resolve=False)
        slurm_job = attempts.slurm_job(overrides["task"])
        job = None if slurm_job is None else slurm_job.name
        with one_line_errors():  # Hydra would turn an exception into a warning
            is_new = not is_sweep(folder)
            if is_new:
                _check_unused(folder)
                record = {"job": job, "folder": str(folder.absolute())}
            else:
                record = read(folder)
                self._check_may_continue(folder, is_same_job=job is not None and record.get("job") == job)
            if is_search:
                _settle_search(config.hydra.sweeper, record)
                sweeper.check(config, overrides["task"])
            if is_new:
                presets.save(folder, config, [*overrides["task"], *overrides["hydra"]])
            text = yaml.safe_dump(record | _record_of(overrides), allow_unicode=True)
            atomic.write_text(folder / SWEEP_RECORD, text)
            config_folders.remember(folder, config)

    def _check_may_continue(self, folder: Path, is_same_job: bool) -> None:
        if not self._resumed and not (is_same_job and attempts.is_taken_up_again(folder)):
            raise UserError(f"{folder} already holds a sweep; use resume={folder}, or another hydra.sweep.dir")
        live = [trial for trial in run_folders(folder) if is_being_written(trial)]
        if live:
            raise UserError(f"another process is writing {live[0]}; wait for it, or stop it")
