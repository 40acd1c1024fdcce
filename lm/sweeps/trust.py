"""Detects saved overrides and presets that could run code. A sweep's folder is trusted only as data."""

import re

import yaml

from lm.runs.settings import flatten

_KEY_OF_A_CLASS = re.compile(r"(module|model\.(cell|layer|head|optimizer))(\..*)?")  # or of an item in its list
# Hydra's other keys can import code, set variables or run a shell. A launcher's values go into a batch script.
_PLAIN_HYDRA_OVERRIDE = re.compile(
    r"\+*(hydra/(launcher|sweeper)=\w+"
    r"|hydra\.sweeper\.(n_trials|n_jobs|seeds|max_batch_size|direction|study_name|storage|pruner"
    r"|(sampler|pruner_args)\.\w+)=.*"
    r"|hydra\.launcher\.(n_jobs|partition|account|qos|constraint|gres|nodes|name|mem_\w+|\w+_per_\w+|timeout_min"
    r"|signal_delay_s|max_num_timeout|array_parallelism)=[\w:.-]+)"
)
_PLAIN_DEFAULT = re.compile(r"(override )?/?(?!.*hydra)[\w/-]+|/trainer/\w+@_global_\.trainer")


def may_name_code(override: str) -> bool:
    key, _, value = override.lstrip("+~").partition("=")
    key = key.removeprefix("hydra.sweeper.params.").lstrip("+")
    if "_target_" in override or "{" in value or "@" in key or not re.fullmatch(r"[\w./]+", key):
        return True
    if key.startswith("hydra"):
        return _PLAIN_HYDRA_OVERRIDE.fullmatch(override) is None
    if _KEY_OF_A_CLASS.fullmatch(key):
        return any(mark in value.replace("torch.optim.", "") for mark in ".:")
    return False


def preset_may_name_code(content: bytes) -> bool:
    """Returns whether a configuration file could run code.

    Its keys may be merged at the top level or under `model`, so both places are checked.
    """
    try:
        settings = dict(yaml.safe_load(content) or {})
        defaults = list(settings.pop("defaults", []))
    except (yaml.YAMLError, TypeError, ValueError):
        return True
    if any(package != b"_global_" for package in re.findall(rb"@package:?\s*(\S*)", content)):
        return True
    if not all(map(_is_plain_default, defaults)):
        return True
    return any(
        may_name_code(f"{place}{key}={value}") for place in ("", "model.") for key, value in flatten(settings).items()
    )


def _is_plain_default(entry: object) -> bool:
    if not isinstance(entry, dict):
        return _PLAIN_DEFAULT.fullmatch(str(entry)) is not None
    for group, option in entry.items():
        name = str(group).removeprefix("override ").lstrip("/")
        if not re.fullmatch(r"[\w-]+", str(option)) or may_name_code(f"{name}={option}"):
            return False
    return True
