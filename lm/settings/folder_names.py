"""Names the folder of a run, a sweep or a trial. conf/config.yaml calls these functions as resolvers."""

import re
import secrets
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf

from lm.cluster import slurm
from lm.runs import key_table
from lm.runs.finding import NUMBERED, short_name
from lm.runs.settings import key_of
from lm.settings.attempts import is_taken_up_again, slurm_job
from lm.system.fields import Role

_SHORT_LABEL = 32
_KEYS_OF_SEVERAL_PROCESSES = ("trainer", "trainer.devices", "trainer.num_nodes", "experiment")


def new_folder(parent: str, suffix: str, overrides: ListConfig) -> str:
    """Returns the folder for a run or a sweep.

    Its name starts with the next number, or with the Slurm job so that a requeued job finds it again. Runs that start
    together may get one number, so three random characters follow it.
    """
    as_given: Any = OmegaConf.to_container(overrides, resolve=False)
    origin = slurm_job(as_given)
    if origin is not None:
        shares_run = any(key_of(override) in _KEYS_OF_SEVERAL_PROCESSES for override in as_given)
        task = "" if shares_run or slurm.tasks() == 1 else f"-task-{slurm.task_number()}"
        folder = f"{parent}/{origin.name}{task}{suffix}"
        if is_taken_up_again(Path(folder)):
            return folder
    taken = [NUMBERED.match(path.name) for path in Path(parent).glob("*")]
    number = 1 + max((int(match[1]) for match in taken if match), default=0)
    tag = "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(3))
    return f"{parent}/{number:03}-{tag}{suffix}"


def label(overrides: Sequence[str], excluded: Sequence[str] = ()) -> str:
    """Returns a suffix for a folder's name that says what the overrides change."""
    suffix = ""
    for override in overrides:
        key = key_of(override)
        if key in excluded or key.startswith("hydra"):
            continue
        value = override.partition("=")[2].strip("'\"")
        if key == "rerun":  # the number of the original is enough
            value = short_name(Path(value).name)
        short_value = (
            Path(value).name if key_table.is_path(key) or "/" in value else re.sub(r"(\.\d{5})\d+", r"\1", value)
        )
        short_value = short_value.replace("e+", "e")  # or 1e+30 would read as 1e-30
        suffix += "_" + re.sub(r"[^A-Za-z0-9._-]+", "-", f"{key.rpartition('.')[2]}-{short_value}")
    return suffix[:120]


def short_label(overrides: Sequence[str]) -> str:
    """Returns a suffix that fits TensorBoard's list of runs. It keeps the last overrides, which people vary most."""
    suffix = ""
    for override in reversed(overrides):
        part = "" if key_table.role_of(key_of(override)) == Role.SHOWN else label([override])
        if suffix and len(part + suffix) > _SHORT_LABEL:
            break
        suffix = part + suffix
    return suffix[:_SHORT_LABEL]
