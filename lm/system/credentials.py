"""Keeps passwords and keys out of all that is saved or printed.

Settings hold *** in their place. The real values wait in the environment, which a sweep's processes inherit.
"""

import json
import os
import re
from typing import Any

HIDDEN = "***"
_VARIABLE = "WORDLM_CREDENTIALS"
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^\s:/@]*:)(?!\d+/)\S+@")
_TOKEN_IN_ADDRESS = re.compile(r"(https?://)[^\s:/@]+@")
_NAME_OF_A_SECRET = re.compile(r"(password|passwd|secret|secret_key|api_?key|access_key|token)$", re.IGNORECASE)
_SECTIONS = ("logger.", "callbacks.", "hydra.sweeper.storage")


def without_passwords(text: str) -> str:
    """Hides those in any address within the text."""
    return _TOKEN_IN_ADDRESS.sub(rf"\1{HIDDEN}@", _PASSWORD_IN_ADDRESS.sub(rf"\1{HIDDEN}@", text))


def hide(key: str, value: Any) -> Any:
    """The value of a dotted key as it may be shown, through any sections within it. What is hidden is kept."""
    if isinstance(value, dict):
        return {name: hide(f"{key}.{name}".lstrip("."), inner) for name, inner in value.items()}
    shown = _as_shown(key, value)
    if isinstance(value, str) and shown != value:
        os.environ[_VARIABLE] = json.dumps(_kept() | {key: value})
    return shown


def reveal(key: str, value: Any) -> Any:
    """Undoes `hide`. It raises a `KeyError` with the key if this process was not given the real value."""
    if isinstance(value, dict):
        return {name: reveal(f"{key}.{name}", inner) for name, inner in value.items()}
    if not isinstance(value, str) or (value != HIDDEN and f"{HIDDEN}@" not in value):
        return value
    real = _kept().get(key)
    if _as_shown(key, real) != value:
        raise KeyError(key)
    return real


def _as_shown(key: str, value: Any) -> Any:
    if not key.startswith(_SECTIONS) or not isinstance(value, str) or not value:
        return value
    return HIDDEN if _NAME_OF_A_SECRET.search(key) else without_passwords(value)


def _kept() -> dict[str, str]:
    kept: dict[str, str] = json.loads(os.environ.get(_VARIABLE, "{}"))
    return kept
