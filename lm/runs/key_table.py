"""Looks up facts about configuration keys, such as a key's role or whether it is a path.

The facts are declared on the fields of `Config`, but importing that takes seconds because it needs torch and Lightning.
`make docs` therefore copies them to key_table.yaml, and a test checks that the copy is up to date.
"""

import functools
from pathlib import Path

import yaml

from lm.system.fields import Role

FILE = Path(__file__).with_suffix(".yaml")


@functools.cache
def keys_that_are(fact: str) -> tuple[str, ...]:
    """Returns the keys listed under `fact`, which is a `Role`, "fixed", "path", "secret" or "text"."""
    return tuple(_table()[fact])


@functools.cache
def _table() -> dict[str, list[str]]:
    return dict(yaml.safe_load(FILE.read_bytes()))


@functools.cache
def role_of(key: str) -> Role:
    """Returns the role of a dotted key, or else that of its section. The default is `Role.LEARNT`."""
    for role in Role:
        if key in keys_that_are(role):
            return role
    section = key.replace("/", ".").rpartition(".")[0]  # Hydra's groups are written as in hydra/launcher.
    return role_of(section) if section else Role.LEARNT


def is_path(key: str) -> bool:
    return key in keys_that_are("path") or key.rpartition(".")[0] in keys_that_are("path")


def may_hold_secret(key: str) -> bool:
    """Returns whether the key is a secret one, lies within one, or is a section that holds one."""
    return any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in keys_that_are("secret"))


def may_change(key: str) -> bool:
    """Returns whether a resumed sweep may change this key, because its trials are the same experiments either way."""
    return role_of(key) in (Role.SPEED, Role.SHOWN)
