"""Records a sweep's overrides in its folder, and turns `resume=SWEEP` back into them.

A resumed sweep runs again from its first trial. A trial that is over only returns its figure, so a seeded Optuna
makes the choices that it made before.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from lm.cluster.slurm import is_first_process
from lm.runs import migrations
from lm.runs.finding import HYDRAS_RECORD, SWEEP_RECORD, is_being_written, is_sweep, run_folders
from lm.runs.settings import may_change
from lm.settings import arguments, attempts
from lm.settings.arguments import key_of
from lm.sweeps import config_folders, studies
from lm.system import atomic
from lm.system.errors import UserError, newer_format, one_line_errors

FORMAT_VERSION = 2
_NOT_RECORDED = (  # each start sets them anew
    "hydra.run.dir",
    "hydra.mode",
    "hydra.searchpath",
    "hydra.sweep.dir",
    "hydra.callbacks.record.resumed",
    "hydra.job.config.override_dirname.exclude_keys",
)
_KEY_OF_A_CLASS = re.compile(r"(module|model\.(cell|layer|head|optimizer))(\..*)?")  # or of an item in its list
# Hydra's other keys can import code, set variables or run a shell. A launcher's values go into a batch script.
_PLAIN_HYDRA_OVERRIDE = re.compile(
    r"\+*(hydra/(launcher|sweeper|sweeper/sampler)=\w+"
    r"|hydra\.sweeper\.(n_trials|n_jobs|max_batch_size|direction|study_name|storage|sampler\.\w+)=.*"
    r"|hydra\.launcher\.(n_jobs|partition|account|qos|constraint|gres|nodes|name|mem_\w+|\w+_per_\w+|timeout_min"
    r"|signal_delay_s|max_num_timeout|array_parallelism)=[\w:.-]+)"
)


def expand_resume(argv: Sequence[str]) -> list[str]:
    """Returns `argv` with `resume=` expanded: to the command line that finishes the sweep, if it names a sweep.

    If `resume=latest` finds a trial of a sweep, the whole sweep is resumed.
    """
    line = arguments.flags_first(argv)
    folder = arguments.path_given("resume", line.overrides)
    if folder is None:
        return list(argv)
    given = [override for override in line.overrides if key_of(override) != "resume"]
    if "resume=latest" in line.overrides and is_sweep(folder.parent):
        folder = folder.parent
    if not is_sweep(folder):
        return [*line.flags, *given, f"resume={arguments.quote(str(folder))}"]
    arguments.check_conf_is_outside(folder)
    if any(key_of(override) in ("hydra.run.dir", "hydra.sweep.dir") for override in given):
        raise UserError("resume= continues in the sweep's own folder; drop hydra.run.dir and hydra.sweep.dir")
    overrides = _merged(_read_record(folder)["overrides"], given, folder)
    place = [f"hydra.sweep.dir={arguments.quote(str(folder))}", "hydra.callbacks.record.resumed=true"]
    names_folders = line.names_other_config or "hydra.searchpath" in map(key_of, given)
    if not names_folders and (places := config_folders.remembered(folder)):
        place.append(f"hydra.searchpath=[{','.join(map(arguments.quote, places))}]")
    return [*line.flags, *([] if line.multirun else ["-m"]), *overrides, *place]


def _merged(saved: list[str], given: list[str], folder: Path) -> list[str]:
    """Merges the given overrides into the saved ones, keeping the saved order because it numbers the trials."""
    unused = {key_of(override): override for override in given}
    merged = []
    for override in saved:
        key = key_of(override)
        if key in unused:
            merged.append(_checked_change(override, unused.pop(key)))
        elif any(key.startswith(f"{section}.") for section in unused):  # as in +callbacks.mine=null
            continue
        elif _may_name_code(override):
            raise UserError(f"{folder} was started with {override}, which could run code; give that override again")
        else:
            merged.append(override)
    return merged + [_checked_change(None, override) for override in unused.values()]


def _checked_change(saved: str | None, given: str) -> str:
    if saved is not None and arguments.are_alike(saved, given):
        return saved
    key = key_of(given)
    varies = arguments.varies(given) or (saved is not None and arguments.varies(saved))
    if not may_change(key) or varies:
        raise UserError(
            f"resume= finishes a sweep as it began, so {key} cannot change; "
            "drop it, give resume= one trial's folder, or start a new sweep"
        )
    return given


def _may_name_code(override: str) -> bool:
    """Returns whether a saved override could run code. A sweep's folder, like a run's, is trusted only as data."""
    key, _, value = override.lstrip("+~").partition("=")
    key = key.removeprefix("hydra.sweeper.params.")
    if "_target_" in override or "{" in value or "@" in key or not re.fullmatch(r"[\w./]+", key):
        return True
    if key.startswith("hydra"):
        return _PLAIN_HYDRA_OVERRIDE.fullmatch(override) is None
    if _KEY_OF_A_CLASS.fullmatch(key):
        return any(mark in value.replace("torch.optim.", "") for mark in ".:")
    return False


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / SWEEP_RECORD if (folder / SWEEP_RECORD).exists() else folder / HYDRAS_RECORD
    try:
        record = yaml.safe_load(path.read_bytes())
        if path.name == HYDRAS_RECORD:
            record = _record_of(record["hydra"]["overrides"]) | {"format_version": 1}
        version = int(record["format_version"])
        if not all(isinstance(override, str) for override in record["overrides"]):
            raise TypeError("overrides")
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged; restore it, or resume each unfinished trial by its folder") from error
    if version > FORMAT_VERSION:
        raise newer_format(path, version, FORMAT_VERSION)
    return migrations.sweep_record(record)


def _record_of(overrides: dict[str, list[str]]) -> dict[str, Any]:
    """Builds a sweep's record from the `overrides` section of Hydra's configuration."""
    kept = [word for word in [*overrides["task"], *overrides["hydra"]] if key_of(word) not in _NOT_RECORDED]
    return {"format_version": FORMAT_VERSION, "overrides": kept}


class SweepRecord(Callback):
    def __init__(self, resumed: bool) -> None:
        self._resumed = resumed

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if not is_first_process():
            return
        folder = Path(config.hydra.sweep.dir)
        overrides: Any = OmegaConf.to_container(config.hydra.overrides, resolve=False)
        origin = attempts.job_origin(overrides["task"])
        job = None if origin is None else origin.name
        with one_line_errors():  # Hydra would turn an exception into a warning
            studies.connect_storage(config.hydra.sweeper)
            if is_sweep(folder):
                record = _read_record(folder)
                self._check_may_continue(folder, is_same_job=job is not None and record.get("job") == job)
                studies.prepare_replay(config.hydra.sweeper, record.get("sampler_seed"), folder)
            else:
                record = {"job": job, "sampler_seed": studies.settle_seed(config.hydra.sweeper)}
            text = yaml.safe_dump(record | _record_of(overrides), allow_unicode=True)
            atomic.write_text(folder / SWEEP_RECORD, text)
            config_folders.remember(folder, config)

    def _check_may_continue(self, folder: Path, is_same_job: bool) -> None:
        if not self._resumed and not (is_same_job and attempts.is_taken_up_again(folder)):
            raise UserError(f"{folder} already holds a sweep; use resume={folder}, or another hydra.sweep.dir")
        live = [trial for trial in run_folders(folder) if is_being_written(trial)]
        if live:
            raise UserError(f"another process is writing {live[0]}; wait for it, or stop it")
