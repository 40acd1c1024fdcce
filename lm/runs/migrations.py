"""Upgrades the settings, checkpoints, models and sweeps that older releases saved.

Each function takes what a release saved, and returns what today's code would save.

| Saved | Format | Written by | What the next format changed |
|---|---|---|---|
| checkpoint, model | 1 | 0.1 | a checkpoint holds the settings and the vocabulary; a model, a cell's equations |
| | 2 | before 0.2 | the vocabulary has extra files |
| | 3 | 0.2 | `data.rules`; a model has no path and no spelling.txt |
| | 4 | before 0.3 | layers and heads; a checkpoint's state has a part [batch, ...] for each layer and kind |
| sweep | 1 | 0.2 | `data.rules` |

config.yaml has no version: a key that it lacks tells its age.
"""

import copy
from typing import Any

Plain = dict[str, Any]

# How runs behaved before each key existed. These never follow conf/config.yaml:
# a new default would rewrite old runs.
_ONLY_SHAPE: Plain = {
    "layer": "recurrent",
    "layer_args": {},
    "block": "plain",
    "mlp": 0.0,
    "conv": 0,
    "head": "softmax",
    "head_args": {},
    "shortcut": False,
}
_BEFORE_THE_KEY: Plain = {
    "module": None,
    "extra": {},
    "minutes": None,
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
    },
    "trainer": {"accumulate_grad_batches": 1},
}
_FORMER_LOGGERS = "lm.launch.loggers."
_LOGGERS = "lm.tracking.loggers."


def settings(saved: Plain) -> Plain:
    """Upgrades a run's config.yaml, or the settings in a checkpoint."""
    upgraded = copy.deepcopy(saved)
    for key, former in copy.deepcopy(_BEFORE_THE_KEY).items():
        if key in ("model", "data", "trainer") and isinstance(upgraded.get(key), dict):
            upgraded[key] = former | upgraded[key]
        upgraded.setdefault(key, former)
    if isinstance(upgraded["trainer"], dict) and upgraded["trainer"].get("strategy") == "ddp_spawn":
        upgraded["trainer"]["strategy"] = "auto"  # 0.1 took the name, and did the same
    for logger in upgraded["logger"].values() if isinstance(upgraded["logger"], dict) else ():
        if isinstance(logger, dict) and str(logger.get("_target_")).startswith(_FORMER_LOGGERS):
            logger["_target_"] = _LOGGERS + logger["_target_"].removeprefix(_FORMER_LOGGERS)
    return upgraded


def data_section(saved: Plain) -> Plain:
    section: Plain = _BEFORE_THE_KEY["data"] | saved
    return section


def model_description(saved: Plain) -> Plain:
    """Upgrades a model's config.json."""
    architecture = copy.deepcopy(_ONLY_SHAPE) | {"cell_equations": None} | saved["architecture"]
    return {"extra_files": {}} | saved | {"architecture": architecture, "data": data_section(saved["data"])}


def checkpoint_entries(checkpoint: Plain) -> Plain:
    """Returns the upgraded entries that a checkpoint has under "wordlm"."""
    saved = checkpoint["wordlm"]
    version = int(saved["format_version"])
    upgraded = dict(saved)
    if version == 1:
        # Each step was one window, and the settings and the vocabulary were left to the run folder.
        progress = saved["progress"]
        upgraded["progress"] = progress | {"total_windows": progress["step"], "training_seconds": progress["seconds"]}
        upgraded |= dict.fromkeys(["accumulated", "config", "words", "counts", "trained"])
    if version <= 2:
        upgraded["vocabulary_extras"] = {}
    if version <= 4:
        has_two_stacks = any(name.startswith("model.last_rnn.") for name in checkpoint["state_dict"])
        upgraded["state"] = _state_by_layer(saved["state"], stacks=2 if has_two_stacks else 1)
    if upgraded["config"] is not None:
        upgraded["config"] = settings(upgraded["config"])
    return upgraded


def _state_by_layer(state: list[Any], stacks: int) -> list[Any]:
    """Reorders a state that had, for each stack of layers, a tensor [layers, batch, width] of each kind."""
    kinds = max(1, len(state) // stacks)
    by_stack = [state[first : first + kinds] for first in range(0, len(state), kinds)]
    return [part for stack in by_stack for layer in zip(*stack, strict=True) for part in layer]


def sweep_record(saved: Plain) -> Plain:
    """Upgrades a sweep's sweep.yaml."""
    if int(saved["format_version"]) == 1:
        return saved | {"overrides": [*saved["overrides"], "data.rules=1"]}
    return saved
