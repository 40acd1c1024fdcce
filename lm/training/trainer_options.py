"""The `trainer` section of the settings. Its keys are the arguments of Lightning's Trainer."""

import inspect
import os
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, StrictBool, StrictFloat, StrictInt
from pytorch_lightning import Trainer

from lm.runs.settings import Settings
from lm.system import hardware, validation
from lm.system.errors import UserError, unknown_key
from lm.system.fields import Count, Finite, Natural, Positive, Role, setting

# The arguments that cannot be honoured. docs/reference/training.md shows this table.
REFUSED = {
    "gradient_clip_val": "clipping belongs to the recipe, which logs the norms before it; use model.clip",
    "gradient_clip_algorithm": "the recipe clips the global norm; use model.clip",
    "default_root_dir": "Hydra names the run folder; use hydra.run.dir",
    "callbacks": "a value cannot hold an object; add it to the callbacks section",
    "plugins": "a value cannot hold an object; give it to a Trainer of your own",
    "barebones": "the run folder needs callbacks; use callbacks=minimal and trainer.logger=false",
    "model_registry": "it would replace the run's own checkpoints; give it to a Trainer of your own",
}
_ARGUMENTS = set(inspect.signature(Trainer).parameters) - set(REFUSED)
_OTHER_STRATEGIES = (
    "wordlm starts the processes itself, so that a sweep's trials each run once; use one of auto, ddp, "
    "or a Trainer of your own"
)


Portion = Count | Annotated[StrictFloat, Field(gt=0, le=1), "a fraction above 0 and up to 1.0"]
Zero = Annotated[StrictFloat, Field(ge=0, le=0), "0"]
MinusOne = Annotated[StrictInt, Field(ge=-1, le=-1), "-1"]
GpuNumbers = Annotated[list[Natural], Field(min_length=1), "a list of GPUs such as [0,1]"]
ClockInterval = Annotated[str, Field(pattern=r"^\d+(:\d+){3}$"), "DD:HH:MM:SS"]
ClockTime = Annotated[str, Field(pattern=r"^\d+(:\d+){2,3}$"), "HH:MM:SS or DD:HH:MM:SS"]
TimeUnits = Annotated[dict[Literal["weeks", "days", "hours", "minutes", "seconds"], Finite], "units, as in {hours:2}"]


@dataclass(frozen=True, kw_only=True)
class PassedOn:
    """Declares arguments that go to Lightning as they are. It checks few, and a wrong one would fail in mid-run."""

    min_epochs: Natural | None = setting("train for at least this many epochs")
    min_steps: Natural | None = setting("train for at least this many steps")
    fast_dev_run: StrictBool | Natural = setting("try a few windows of each stage")
    overfit_batches: Portion | Zero = setting("train and validate on this many windows", fixed=True)
    profiler: str | None = setting("the name of a profiler", Role.SHOWN)
    deterministic: StrictBool | Literal["warn"] | None = setting("use deterministic operations", Role.SPEED)
    benchmark: StrictBool | None = setting("let cuDNN time its algorithms", Role.SPEED)
    detect_anomaly: StrictBool = setting("trace a gradient that is not finite", Role.SPEED)
    inference_mode: StrictBool = setting("validate and test in torch's inference mode", Role.SPEED)
    enable_model_summary: StrictBool | None = setting("print the layers", Role.SHOWN)
    enable_autolog_hparams: StrictBool = setting("give the loggers the settings", Role.SHOWN)
    reload_dataloaders_every_n_epochs: Natural = setting("build the loaders again so often", Role.SPEED)


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """Has a field for each argument that the launcher must know before there is a Trainer."""

    max_epochs: Count | MinusOne | None = setting("by default `model.epochs`; -1 for no limit")
    max_steps: Count | MinusOne | None = setting("stop after this many updates")
    max_time: Positive | ClockTime | TimeUnits | None = setting(
        "seconds or HH:MM:SS of training in this process", Role.INDIRECT
    )
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = setting("`auto`, `cpu` or `cuda`", Role.SPEED)
    devices: Count | GpuNumbers | Literal["auto"] | MinusOne = setting(
        "the number of processes on each machine, or a list of GPUs", Role.SPEED
    )
    num_nodes: Count = setting("the number of machines", Role.SPEED)
    strategy: Literal["auto", "ddp"] = setting("`auto` or `ddp`", Role.SPEED)
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", 32, "32", "bf16", 16] = setting(
        "`32-true`, `bf16-mixed`, `16-mixed`, or `auto`: `bf16-mixed` where the hardware has it"
    )
    accumulate_grad_batches: Count = setting("the windows in a step", default=1, fixed=True)
    log_every_n_steps: Natural = setting("log once in this many steps", Role.SHOWN)
    val_check_interval: Portion | ClockInterval | None = setting(
        "also validate every so many windows, or at this fraction of an epoch"
    )
    check_val_every_n_epoch: Count | None = setting(
        "null validates only every `val_check_interval` windows, counted across epochs"
    )
    limit_train_batches: Portion | None = setting(
        "read only this many windows of an epoch, or this fraction", fixed=True
    )
    limit_val_batches: Portion | Zero | None = setting("the same for validation; 0 turns it off")
    limit_test_batches: Portion | Zero | None = setting("the same for the test; 0 turns it off", Role.INDIRECT)
    num_sanity_val_steps: Natural | MinusOne = setting(
        "the windows of validation that are tried before training", Role.SHOWN
    )
    enable_progress_bar: StrictBool = setting("show the line of progress", Role.SHOWN)
    enable_checkpointing: StrictBool = setting("write last.ckpt and best.ckpt", Role.SHOWN)
    logger: StrictBool = setting("false turns all loggers off", Role.SHOWN)
    passed_on: dict[str, Any] = field(default_factory=dict, hash=False)  # Lightning's other arguments, as given

    @classmethod
    def from_section(cls, section: Any) -> Self:
        """Checks a `trainer` section, in which the fields and Lightning's other arguments stand side by side."""
        section = validation.convert(dict[str, Any], section, "trainer")
        for key, value in section.items():
            _check_argument(key, value)
        names = {each.name for each in fields(cls)}
        own = {key: value for key, value in section.items() if key in names}
        passed_on = {key: value for key, value in section.items() if key not in names}
        return validation.parse(cls, own | {"passed_on": passed_on}, "trainer")

    def as_section(self) -> Settings:
        section = asdict(self)
        passed_on: Settings = section.pop("passed_on")
        return section | passed_on

    def for_this_machine(self) -> Self:
        """Checks the devices, and settles `precision=auto`, so that a saved run keeps its precision elsewhere."""
        _check_devices(self)
        return replace(self, precision=self.precision_name) if self.precision == "auto" else self

    @property
    def is_dry_run(self) -> bool:
        return bool(self.passed_on.get("fast_dev_run"))

    @property
    def seconds(self) -> float | None:
        """The length of `max_time` in seconds."""
        if isinstance(self.max_time, str):
            return clock_seconds(self.max_time)
        if isinstance(self.max_time, dict):
            return sum(count * timedelta(**{unit: 1}).total_seconds() for unit, count in self.max_time.items())
        return self.max_time

    @property
    def device_type(self) -> str:
        return "cuda" if self.accelerator != "cpu" and torch.cuda.is_available() else "cpu"

    @property
    def precision_name(self) -> Literal["32-true", "bf16-mixed", "16-mixed"]:
        if self.precision == "auto":
            return "bf16-mixed" if hardware.has_bfloat16(self.device_type) else "32-true"
        if self.precision in ("32-true", "32", 32):
            return "32-true"
        if self.precision in ("bf16-mixed", "bf16"):
            return "bf16-mixed"
        return "16-mixed"

    @property
    def autocast_type(self) -> torch.dtype | None:
        return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision_name)

    @property
    def processes(self) -> int:
        """The number of processes on this machine."""
        if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun
            return int(os.environ["LOCAL_WORLD_SIZE"])
        if isinstance(self.devices, list):
            return len(self.devices)
        if self.devices in ("auto", -1):
            return torch.cuda.device_count() if self.device_type == "cuda" else 1
        return int(self.devices)

    @property
    def world_size(self) -> int:
        if "LOCAL_WORLD_SIZE" in os.environ:
            return int(os.environ["WORLD_SIZE"])
        return self.processes * self.num_nodes

    @property
    def distributed(self) -> bool:
        return self.world_size > 1 or self.strategy == "ddp"


def clock_seconds(time: str) -> float:
    """Returns the seconds in HH:MM:SS or DD:HH:MM:SS."""
    counts = reversed(time.split(":"))
    return sum(int(count) * size for count, size in zip(counts, (1, 60, 3600, 86400), strict=False))


def portion(value: int | float | None, total: int) -> int:
    """Applies a limit as Lightning does: an int is a count, and a float a fraction, which here gives at least 1."""
    if value is None:
        return total
    if isinstance(value, int) or value == 0:
        return min(int(value), total)
    return min(total, max(1, int(value * total)))


def _check_argument(key: str, value: Any) -> None:
    if key in REFUSED:
        raise UserError(f"trainer.{key} is not supported: {REFUSED[key]}")
    if key == "strategy" and value not in ("auto", "ddp"):
        raise UserError(f"trainer.strategy={value} is not supported: {_OTHER_STRATEGIES}")
    if key == "accelerator" and value == "mps":
        raise hardware.no_mac_gpu("trainer.accelerator=cpu")
    if key not in _ARGUMENTS:
        raise unknown_key(f"trainer.{key}", [f"trainer.{name}" for name in sorted(_ARGUMENTS)])
    if key in PassedOn.__annotations__:
        validation.convert(PassedOn.__annotations__[key], value, f"trainer.{key}")


def _check_devices(options: TrainerOptions) -> None:
    if options.accelerator == "gpu" and torch.backends.mps.is_available():
        raise hardware.no_mac_gpu("trainer.accelerator=cpu")
    if options.accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise UserError(
            f"trainer.accelerator={options.accelerator}, but torch sees no GPU; use trainer.accelerator=cpu"
        )
    if options.device_type == "cpu":
        if options.precision_name == "16-mixed":
            raise UserError("trainer.precision=16-mixed needs a GPU; use trainer.precision=bf16-mixed")
        if isinstance(options.devices, list):
            raise UserError(f"trainer.devices={options.devices} names GPUs; on a CPU give the number of processes")
        return
    needed = max(options.devices) + 1 if isinstance(options.devices, list) else options.processes
    if needed > torch.cuda.device_count():
        raise UserError(f"trainer.devices={options.devices}, but torch sees {torch.cuda.device_count()} GPUs; lower it")
