"""Checks the `trainer` section, and separates what wordlm acts on from what Lightning does.

Lightning's limits and intervals count batches since the process began its epoch, which goes wrong
on resuming in mid-epoch. `Pacing` applies them to the run's own position instead.
"""

import inspect
import os
import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import torch
from pytorch_lightning import Trainer

from lm.system import schema
from lm.system.errors import UserError
from lm.system.schema import Count, Limit, Natural, Positive

Portion = Count | Annotated[float, Limit("a fraction above 0 and up to 1.0", lambda x: 0 < x <= 1)]

_REFUSED = {
    "gradient_clip_val": "use model.clip",
    "gradient_clip_algorithm": "use model.clip, which clips the global norm",
    "accumulate_grad_batches": "raise model.batch_size",
    "fast_dev_run": "use trainer.max_steps=1",
    "overfit_batches": "use trainer.limit_train_batches",
    "default_root_dir": "use hydra.run.dir",
    "callbacks": "add to the callbacks section",
    "plugins": "change lm/launch/run.py",
    "min_steps": "use trainer.max_steps",
    "min_epochs": "use trainer.max_epochs",
    "barebones": "use callbacks=minimal",
    "use_distributed_sampler": "each process already reads its own streams",
}


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    max_epochs: Count | Literal[-1] | None
    max_steps: Count | Literal[-1] | None
    max_time: Positive | str | dict[str, float] | None
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: Count | list[int] | Literal["auto", -1]
    num_nodes: Count
    strategy: Literal["auto", "ddp", "ddp_spawn"]
    precision: Literal["32-true", "bf16-mixed", "16-mixed", 32, "32", "bf16", 16]
    log_every_n_steps: Count
    val_check_interval: Portion | None
    check_val_every_n_epoch: Count | None
    limit_train_batches: Portion | None
    limit_val_batches: Portion | Literal[0] | None
    limit_test_batches: Portion | Literal[0] | None
    num_sanity_val_steps: Natural
    enable_progress_bar: bool
    enable_checkpointing: bool
    logger: bool

    @property
    def seconds(self) -> float | None:
        value = self.max_time
        units = {"weeks": 604800, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
        if isinstance(value, dict) and all(k in units and isinstance(v, int | float) for k, v in value.items()):
            return sum(units[unit] * count for unit, count in value.items())
        if isinstance(value, str) and re.fullmatch(r"\d+(:\d+){2,3}", value):
            return sum(int(n) * size for n, size in zip(value.split(":")[::-1], (1, 60, 3600, 86400), strict=False))
        if isinstance(value, str | dict):
            raise UserError(f"trainer.max_time={value} is not valid; use seconds, HH:MM:SS or DD:HH:MM:SS")
        return value

    @property
    def device_type(self) -> str:
        return "cuda" if self.accelerator != "cpu" and torch.cuda.is_available() else "cpu"

    @property
    def precision_name(self) -> Literal["32-true", "bf16-mixed", "16-mixed"]:
        short = str(self.precision).split("-")[0]
        return "32-true" if short == "32" else "bf16-mixed" if short == "bf16" else "16-mixed"

    @property
    def processes(self) -> int:
        """On this machine."""
        if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun
            return int(os.environ["LOCAL_WORLD_SIZE"])
        if isinstance(self.devices, list):
            return len(self.devices)
        if self.devices in ("auto", -1):
            return torch.cuda.device_count() if self.device_type == "cuda" else 1
        return int(self.devices)

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else self.processes * self.num_nodes


def portion(value: int | float | None, total: int) -> int:
    """Lightning's convention: an int is a count and a float is a fraction."""
    if value is None:
        return total
    return min(value, total) if isinstance(value, int) else min(total, max(1, int(value * total)))


def parse_trainer(section: dict[str, Any]) -> tuple[TrainerOptions, dict[str, Any]]:
    """Our options, and the rest, which go to Lightning's Trainer as they are."""
    own = {field.name for field in fields(TrainerOptions)}
    known = own | set(inspect.signature(Trainer).parameters)
    for key in section:
        if key in _REFUSED:
            raise UserError(f"trainer.{key} is not supported; {_REFUSED[key]}")
        if key not in known:
            raise schema.unknown_key(f"trainer.{key}", [f"trainer.{k}" for k in sorted(known - set(_REFUSED))])
    options = schema.parse(TrainerOptions, {k: v for k, v in section.items() if k in own}, "trainer")
    _ = options.seconds  # checks max_time
    if options.accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise UserError(
            f"trainer.accelerator={options.accelerator}, but torch sees no GPU; use trainer.accelerator=cpu"
        )
    if options.device_type == "cpu" and options.precision_name == "16-mixed":
        raise UserError("trainer.precision=16-mixed needs a GPU; use trainer.precision=bf16-mixed")
    if options.device_type == "cuda" and options.processes > torch.cuda.device_count():
        raise UserError(f"trainer.devices={options.devices}, but torch sees {torch.cuda.device_count()} GPUs; lower it")
    return options, {key: value for key, value in section.items() if key not in own}
