"""Prepares a command line for Hydra, and refuses unknown keys and choices in one line."""

import functools
import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from lm.runs import key_table
from lm.runs.finding import is_sweep, named_folder
from lm.runs.settings import Settings, conf_files, key_of, labs_conf_folder, read_conf, with_defaults
from lm.system import credentials
from lm.system.errors import UserError, unknown_key

GROUPS = ("backend", "model", "data", "trainer", "callbacks", "logger", "experiment")
_GROUPS_THAT_ADD_UP = ("experiment", "trainer")  # Each of their files sets a few keys.
# Arguments of Lightning's Trainer, or of an optimizer, layer, head or logger. They need no +, and are checked later.
_OPEN_KEY = re.compile(
    r"\+?(trainer\.\w+|model\.(optimizer|layer|head)_args(\.\w+)?|logger\.\w+\.\w+|data\.also\.[\w-]+"
    r"|hydra\.sweeper\.(params|sampler|pruner_args)\.[\w.]+)"
)
_HYDRAS_INTERPOLATION = re.compile(r"\$\{(now:|oc\.env:|hydra\.|model\.|data\.|seed|backend)")


@dataclass
class CommandLine:
    overrides: list[str]
    multirun: bool = False
    names_other_config: bool = False  # a flag names configuration files of the user's own
    folder: Path = Path("outputs")  # the run's folder, or one that will hold it


def options_of(group: str) -> list[str]:
    return sorted({path.stem for path in conf_files(f"{group}/*")})


def quote(path: str) -> str:
    """Makes Hydra's grammar and OmegaConf's interpolation both read `path` as plain text."""
    escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", path)
    return str(QuotedString(escaped, Quote.single).with_quotes())


def as_meant(overrides: Sequence[str]) -> list[str]:
    """Rewrites the overrides that Hydra would misread: a repeated `experiment=` or `trainer=`, and `data.name=`."""
    words = list(overrides)
    for group in _GROUPS_THAT_ADD_UP:
        given = [word for word in words if word.startswith(f"{group}=")]
        if len(given) > 1:  # Hydra would drop all but the last.
            together = itertools.product(*map(_alternatives, given))
            lists = [f"[{','.join(itertools.chain(*choices))}]" for choices in together]
            words = [word for word in words if word not in given] + [f"{group}={','.join(lists)}"]
    if "data" not in map(key_of, words):  # `data.name=` alone would keep the default dataset's options.
        words = [re.sub(r"^\+*data\.name=", "data=", word) for word in words]
    return words


def _alternatives(override: str) -> list[list[str]]:
    """Returns the files that a group's override names, for each trial that it asks for."""
    parsed = parse(override)
    values = parsed.sweep_iterator() if parsed.is_sweep_override() else [parsed.value()]
    return [list(map(str, value)) if isinstance(value, list) else [str(value)] for value in values]


def prepare(line: CommandLine) -> CommandLine:
    """Returns the command line for Hydra, with paths quoted, secrets hidden and the run's folder set."""
    protected = [_protect(override, line.multirun) for override in line.overrides]
    line = replace(line, overrides=list(map(_without_credential, protected)))
    parsed = [parse(override) for override in line.overrides]
    given = {override.key_or_group: override for override in parsed}
    if not line.names_other_config and "hydra.searchpath" not in given:  # or Hydra knows choices that we do not
        for override in parsed:
            _check(override, line.multirun)

    if "rerun" in given and given["rerun"].value() is not None:
        _check_rerun(given)
    if "hydra.run.dir" in given:
        line.folder = _path_in(given["hydra.run.dir"])
    if "resume" in given and given["resume"].value() is not None:
        resumed = _path_in(given["resume"])
        _check_resumable(resumed, line, names_folder="hydra.run.dir" in given)
        line.overrides.append(f"hydra.run.dir={quote(str(resumed))}")
    labs_conf = labs_conf_folder()
    if labs_conf is not None and "hydra.searchpath" not in given and not line.names_other_config:
        line.overrides.append(f"hydra.searchpath=[{quote(f'file://{labs_conf}')}]")
    if line.multirun:  # trials are named by what varies
        fixed = ",".join(f"'{key}'" for key, override in given.items() if not override.is_sweep_override())
        line.overrides.append(f"hydra.job.config.override_dirname.exclude_keys=[{fixed}]")
    return line


def _path_in(override: Override) -> Path:
    return Path(str(override.value()).replace(r"\${", "${")).expanduser()


def check_conf_is_outside(resumed: Path) -> None:
    """Refuses to take a conf/ from within a run or a sweep, since such a file could name code to import."""
    labs_conf = labs_conf_folder()
    parent = resumed.resolve().parent
    untrusted = parent if is_sweep(parent) else resumed.resolve()
    if labs_conf is not None and labs_conf.parent.resolve().is_relative_to(untrusted):
        raise UserError(f"{labs_conf} is within a run or a sweep, and so is not trusted; resume from another folder")


def _check_rerun(given: dict[str, Override]) -> None:
    if "resume" in given and given["resume"].value() is not None:
        raise UserError("rerun= starts a new run, and resume= goes on with one; drop one of the two")
    if given["rerun"].is_sweep_override():
        raise UserError("rerun= takes one run; give each a command of its own")
    folder = _path_in(given["rerun"])
    check_conf_is_outside(folder)
    if not all((folder / name).is_file() for name in ("config.yaml", "results.json")):
        raise UserError(f"rerun={folder} is not a run folder; give the folder of a run or a sweep")


def _check_resumable(folder: Path, line: CommandLine, names_folder: bool) -> None:
    check_conf_is_outside(folder)
    if not (folder / "config.yaml").is_file():
        raise UserError(f"resume={folder} is not a run folder: it has no config.yaml; give a run's or a sweep's")
    if line.multirun:
        raise UserError(f"resume={folder} is one run; drop -m, or give the folder of its sweep")
    if names_folder and line.folder.resolve() != folder.resolve():
        raise UserError("resume= continues in the run's own folder; drop hydra.run.dir, or use init_from=")


def _protect(override: str, multirun: bool) -> str:
    key, equals, value = override.partition("=")
    if key_table.is_path(key.lstrip("+")) and equals and value != "null" and not key.endswith("data.also"):
        value = _quote_paths(key, value, multirun)
    if _OPEN_KEY.fullmatch(key) or key.startswith("+extra."):  # a preset may have set it already
        key = f"++{key.lstrip('+')}"
    return key + equals + value


def _without_credential(override: str) -> str:
    """Takes a password out before Hydra can print it, save it or name a folder after it."""
    parsed = parse(override)
    is_one_plain_value = not (parsed.is_sweep_override() or parsed.is_delete() or "${" in override)
    # `Resolution` hides secrets in sweeps and interpolations later.
    if not is_one_plain_value or not key_table.may_hold_secret(parsed.key_or_group):
        return override
    value = parsed.value()
    shown = credentials.hide(parsed.key_or_group, value)
    if shown is value or shown == value:
        return override
    return f"{override.partition('=')[0]}={_in_grammar(shown)}"


def _in_grammar(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_in_grammar(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_grammar, value)) + "]"
    return quote(value) if isinstance(value, str) else json.dumps(value)


def _quote_paths(key: str, value: str, multirun: bool) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if is_quoted or (key.startswith("hydra.") and _HYDRAS_INTERPOLATION.search(value)):
        return value
    is_sweep = multirun and key in ("data.path", "init_from") and not Path(value).expanduser().exists()
    quoted = []
    for path in value.split(",") if is_sweep else [value]:
        quoted.append(quote(_settled_path(key, path, multirun)))
    return ",".join(quoted)


def _settled_path(key: str, path: str, multirun: bool) -> str:
    if key in ("resume", "rerun", "init_from") and path == "latest":
        path = str(named_folder(path, with_model=key == "init_from"))
    if path.startswith("~/"):
        path = str(Path(path).expanduser())
    is_read = key in ("data.path", "rerun", "init_from") or "data.also." in key
    if multirun and is_read:  # A sweep may be resumed from another folder.
        return os.path.abspath(path)
    return path


def paths_in(override: str) -> list[str]:
    """Returns each path that an override of a sweep gives."""
    parsed = parse(override)
    values = parsed.sweep_iterator() if parsed.is_sweep_override() else [parsed.value()]
    return [str(getattr(value, "text", value)).replace(r"\${", "${") for value in values if value is not None]


def varies(override: str) -> bool:
    return parse(_protect(override, multirun=True)).is_sweep_override()


def are_alike(first: str, second: str) -> bool:
    """Whether two overrides of a sweep have the same value, however each is quoted."""
    values = [parse(_protect(override, multirun=True)).value() for override in (first, second)]
    return values[0] == values[1]


def path_given(key: str, overrides: Sequence[str]) -> Path | None:
    for override in reversed(overrides):
        if key_of(override) == key:
            parsed = parse(_protect(override, multirun=False))
            return None if parsed.value() is None else _path_in(parsed)
    return None


@functools.lru_cache
def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise UserError(
            f"cannot read the override {override}; write key=value, and quote a value with special characters"
        ) from error


def _check(override: Override, multirun: bool) -> None:
    key = override.key_or_group
    if key.startswith("hydra"):
        return
    if override.is_sweep_override() and not multirun:
        given = str(override.input_line).lstrip("+")
        cure = "add -m to run a sweep"
        if key == "logger":
            cure = f"write logger=[{given.partition('=')[2]}] to use them all, or {cure}"
        raise UserError(f"{given} gives several values; {cure}")
    if key in GROUPS:
        _check_choices(override)
    elif not override.is_add() and not override.is_force_add() and not key.startswith("extra."):
        is_plain_key = _is_among(key, _leaves(with_defaults({})))  # which needs no file of a group to be read
        if not is_plain_key and not _is_among(key, _known_keys()):
            raise unknown_key(key, _known_keys())


def _is_among(key: str, known: Iterable[str]) -> bool:
    return any(name == key or name.startswith(f"{key}.") for name in known)


def _check_choices(override: Override) -> None:
    if override.is_delete() or override.value_type == ValueType.GLOB_CHOICE_SWEEP:
        return
    group = override.key_or_group
    values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
    for value in values:
        choices = value if group in ("logger", *_GROUPS_THAT_ADD_UP) and isinstance(value, list) else [value]
        for choice in choices:
            name = choice.text if isinstance(choice, QuotedString) else choice
            if name not in options_of(group):
                choices_here = ", ".join(options_of(group))
                raise UserError(f"{group}={name} is not valid; use one of {choices_here}, or give your --config-dir")
            found, *hidden = conf_files(f"{group}/{glob.escape(str(name))}")
            if hidden and hidden[0].read_bytes() != found.read_bytes():
                raise UserError(f"{group}={name} is both built in and {hidden[0]}; rename your file")


def _known_keys() -> list[str]:
    """Returns the dotted keys of conf/config.yaml, and those of every callback and logger."""
    settings = with_defaults({})
    for group in ("callbacks", "logger"):
        settings[group] = {}
        for option in options_of(group):
            settings[group] |= read_conf(f"{group}/{option}")
    return ["backend", "experiment", *_leaves(settings)]


def _leaves(section: Settings, prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key
