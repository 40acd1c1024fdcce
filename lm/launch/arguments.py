"""Prepares a command line for Hydra, and refuses unknown keys and choices in one line."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException

import lm
from lm.system import schema
from lm.system.errors import UserError

PATH_KEYS = ("data.path", "resume", "init_from", "hydra.run.dir", "hydra.sweep.dir")
_FLAGS_WITH_VALUES = (
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-path",
    "-cp",
    "--config-name",
    "-cn",
    "--config-dir",
    "-cd",
)
_GROUPS = ("backend", "model", "data", "trainer", "callbacks", "experiment")


@dataclass
class CommandLine:
    flags: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)

    @property
    def multirun(self) -> bool:
        return bool({"-m", "--multirun"} & set(self.flags))


def conf_folder() -> Path:
    return next(path for root in lm.__path__ if (path := Path(root) / "conf").is_dir())


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(path: str) -> str:
    """Makes Hydra's grammar and OmegaConf's interpolation both read `path` as plain text."""
    escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", path)
    return str(QuotedString(escaped, Quote.single).with_quotes())


def prepare(argv: Sequence[str]) -> CommandLine:
    line, arguments = CommandLine(), iter(argv)
    for argument in arguments:  # flags go first: Hydra refuses them between overrides
        if argument in _FLAGS_WITH_VALUES:
            line.flags += [argument, next(arguments, "")]
        elif argument.startswith("-") or (line.flags[-1:] in (["--info"], ["-i"]) and "=" not in argument):
            line.flags.append(argument)
        else:
            line.overrides.append(argument)
    line.overrides = [_protect(override, line.multirun) for override in line.overrides]
    parsed = [_parse(override) for override in line.overrides]
    if not any(flag.startswith(("--config-", "-cp", "-cn", "-cd")) for flag in line.flags):
        for override in parsed:
            _check(override, line.multirun)

    given = {override.key_or_group: override for override in parsed}
    if "resume" in given and given["resume"].value() is not None:
        if line.multirun:
            raise UserError("resume= continues one run; drop -m, and resume each unfinished trial by its folder")
        folder = Path(str(given["resume"].value()).replace(r"\${", "${")).expanduser()
        if not (folder / "config.yaml").is_file():
            raise UserError(f"resume={folder} is not a run folder: it has no config.yaml")
        if "hydra.run.dir" in given and Path(str(given["hydra.run.dir"].value())).resolve() != folder.resolve():
            raise UserError("resume= continues in the run's own folder; drop hydra.run.dir, or use init_from=")
        line.overrides.append(f"hydra.run.dir={quote(str(folder))}")
    if line.multirun:  # trials are named by what varies
        fixed = ",".join(f"'{key}'" for key, override in given.items() if not override.is_sweep_override())
        line.overrides.append(f"hydra.job.config.override_dirname.exclude_keys=[{fixed}]")
    return line


def _protect(override: str, multirun: bool) -> str:
    key, equals, value = override.partition("=")
    if key.lstrip("+") in PATH_KEYS and equals and value != "null":
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        hydras_own = key.startswith("hydra.") and re.search(
            r"\$\{(now:|oc\.env:|hydra\.|model\.|data\.|seed|backend)", value
        )
        if not quoted and not hydras_own:
            sweep = multirun and key in ("data.path", "init_from") and not Path(value).expanduser().exists()
            paths = value.split(",") if sweep else [value]
            value = ",".join(quote(str(Path(path).expanduser()) if path.startswith("~/") else path) for path in paths)
    if re.fullmatch(r"\+?trainer\.\w+", key):  # any of Lightning's arguments, checked later
        key = f"++{key.lstrip('+')}"
    return key + equals + value


def _parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise UserError(
            f"cannot read the override {override}; write key=value, and quote a value with special characters"
        ) from error


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


def _check(override: Override, multirun: bool) -> None:
    key, conf = override.key_or_group, conf_folder()
    if key.startswith("hydra"):
        return
    if override.is_sweep_override() and not multirun:
        raise UserError(f"{str(override.input_line).lstrip('+')} gives several values; add -m to run a sweep")
    if key in _GROUPS:
        choices = sorted(path.stem for path in (conf / key).glob("*.yaml"))
        values = override.sweep_string_iterator() if override.is_sweep_override() else [override.value()]
        for value in [] if override.is_delete() or override.value_type == ValueType.GLOB_CHOICE_SWEEP else values:
            if value not in choices:
                raise UserError(f"{key}={value} is not valid; use one of {', '.join(choices)}")
    elif not override.is_add() and not override.is_force_add():
        base = yaml.safe_load((conf / "config.yaml").read_bytes())
        base["callbacks"] = {
            k: v for p in (conf / "callbacks").glob("*.yaml") for k, v in yaml.safe_load(p.read_bytes()).items()
        }
        for section in (base, base["callbacks"]):
            section.pop("defaults")
        del base["hydra"]
        known = ["backend", "experiment", *_leaves(base)]
        if not any(name == key or name.startswith(f"{key}.") for name in known):
            raise schema.unknown_key(key, known)


def label(overrides: Sequence[str], excluded: Sequence[str] = ()) -> str:
    """A folder name's suffix that says what the overrides change."""
    parts = []
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2].strip("'\"")
        if key not in excluded and not key.startswith("hydra"):
            value = Path(value).name if key in PATH_KEYS else re.sub(r"(\.\d{5})\d+", r"\1", value)
            parts.append(f"{key.rpartition('.')[2]}-{value}")
    return "".join("_" + re.sub(r"[^A-Za-z0-9._-]+", "-", part) for part in parts)[:120]
