"""Upgrades the settings that older releases saved, in a run, a model or a sweep."""

import copy
from typing import Any

Plain = dict[str, Any]

# How runs behaved before each key existed. These never follow conf/config.yaml:
# a new default would rewrite old runs. Every new key goes here, so that it changes no experiment's digest.
_ONLY_SHAPE: Plain = {
    "layer": "recurrent",
    "layer_args": {},
    "block": "plain",
    "mlp": 0.0,
    "mlp_kind": "gelu",
    "norm": "layer",
    "conv": 0,
    "head": "softmax",
    "head_args": {},
    "shortcut": False,
}
BEFORE_THE_KEY: Plain = {
    "module": None,
    "extra": {},
    "minutes": None,
    # A saved run's recipe is complete, so this has no effect on it. `sweep_record` turns it off for old sweeps.
    "scale_up": True,
    "monitor": "perplexity/valid",
    "monitor_mode": None,
    "rerun": None,
    "allow_changes": False,
    "snapshots": None,
    "logger": {"tensorboard": {"_target_": "lm.tracking.loggers.tensorboard.RunTensorBoardLogger"}},
    "model": _ONLY_SHAPE
    | {"parameters": None, "forget_bias": 0.0, "adversarial": 0.0, "decay_biases": True, "rotate": False}
    | {"cuts": []},
    "data": {
        "column": None,
        "keyed": False,
        "tokenizer_model": None,
        "grow_vocab": False,
        "as_written": False,
        "rules": 1,
        "language": "en",
        "context": "stream",
        "also": {},
        "fraction": 1.0,
        **dict.fromkeys(["answer_mark", "lines", "length", "longer_length", "symbols", "seed"]),
    },
    "trainer": {"accumulate_grad_batches": 1},
}
_FORMER_LOGGERS = "lm.launch.loggers."
_LOGGERS = "lm.tracking.loggers."


def run_settings(saved: Plain) -> Plain:
    """Upgrades a run's config.yaml, or the settings in a checkpoint."""
    upgraded = copy.deepcopy(saved)
    for key, former in copy.deepcopy(BEFORE_THE_KEY).items():
        if key in ("model", "data", "trainer") and isinstance(upgraded.get(key), dict):
            upgraded[key] = former | upgraded[key]
        upgraded.setdefault(key, former)
    if isinstance(upgraded["model"], dict):
        upgraded["model"] = without_removed_keys(upgraded["model"])
    if isinstance(upgraded["trainer"], dict) and upgraded["trainer"].get("strategy") == "ddp_spawn":
        upgraded["trainer"]["strategy"] = "auto"  # Release 0.1 accepted "ddp_spawn" and treated it as "auto".
    for logger in upgraded["logger"].values() if isinstance(upgraded["logger"], dict) else ():
        if isinstance(logger, dict) and str(logger.get("_target_")).startswith(_FORMER_LOGGERS):
            logger["_target_"] = _LOGGERS + logger["_target_"].removeprefix(_FORMER_LOGGERS)
    return upgraded


def without_removed_keys(model: Plain) -> Plain:
    """Upgrades a `model` section. Up to 0.3 it had `bidirectional`, which could only be false."""
    return {key: value for key, value in model.items() if (key, value) != ("bidirectional", False)}


def data_section(saved: Plain) -> Plain:
    section: Plain = copy.deepcopy(BEFORE_THE_KEY["data"]) | saved
    return section


def model_description(saved: Plain) -> Plain:
    """Upgrades a model's config.json."""
    architecture = copy.deepcopy(_ONLY_SHAPE) | {"cell_equations": None} | saved["architecture"]
    return {"extra_files": {}} | saved | {"architecture": architecture, "data": data_section(saved["data"])}


def sweep_record(saved: Plain) -> Plain:
    """Upgrades a sweep's sweep.yaml."""
    overrides = [word for word in saved["overrides"] if word.lower() != "model.bidirectional=false"]
    keys = {word.partition("=")[0].lstrip("+") for word in overrides}
    # Up to release 0.3, `data.name=` kept Penn Treebank's `min_count`.
    if "data.name" in keys and keys.isdisjoint(["data", "data.min_count"]):
        overrides.append("data.min_count=1")
    if int(saved["format_version"]) == 1:
        overrides.append("data.rules=1")
    elif int(saved["format_version"]) == 2 and "data.rules" not in keys:
        overrides.append("data.rules=2")
    if int(saved["format_version"]) <= 2:
        overrides.append("scale_up=false")
    if int(saved["format_version"]) < 4:
        overrides = [new for word in overrides if (new := _for_our_sweeper(word))]
    return saved | {"overrides": overrides}


def _for_our_sweeper(override: str) -> str | None:
    """Upgrades an override of Hydra's Optuna plugin, or returns None to drop it.

    The storage is dropped because the old database has Optuna 2's format.
    """
    key, _, value = override.lstrip("+").partition("=")
    if key == "hydra/sweeper/sampler":
        return f"hydra.sweeper.sampler.name={value.replace('motpe', 'tpe')}"
    if (key, value) == ("hydra/sweeper", "optuna"):
        return "hydra/sweeper=search"
    is_gone = key in ("hydra.sweeper.storage", "hydra.sweeper.max_failure_rate")
    is_of_old_sampler = key.startswith("hydra.sweeper.sampler.") and not key.endswith((".seed", ".n_startup_trials"))
    return None if is_gone or is_of_old_sampler else override
