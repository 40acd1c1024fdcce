"""Keeps passwords and keys out of all that is saved or printed.

Settings hold *** in their place. The real values wait in the environment, which a sweep's processes inherit.
"""

import json
import os
import re
from typing import Any

HIDDEN = "***"
_VARIABLE = "WORDLM_CREDENTIALS"
_SECRET = r"password|passwd|pwd|secret|secret_key|api_?key|access_key|token"
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^\s:/]*:)\S+@")
_TOKEN_IN_ADDRESS = re.compile(r"(https?://)[^\s:/@]+@")
_SECRET_IN_QUERY = re.compile(rf"([?&;]\w*(?:{_SECRET})=|\bpassword=)[^\s&;'\"]+", re.IGNORECASE)
_NAME_OF_A_SECRET = re.compile(rf"({_SECRET})$", re.IGNORECASE)
# In a language model, "token" usually means a word of the text. So a key such as `eos_token` counts as a secret only if
# its value is long enough to be an access key.
_NAME_OF_A_WORD = re.compile(r"(?<!\.)token$", re.IGNORECASE)
_NAME_OF_AN_ACCESS_TOKEN = re.compile(r"(api|auth|access|bearer|hf|hub|secret|session)_?token$", re.IGNORECASE)
_LONG_AS_A_KEY = re.compile(r"[\w.:/+=-]{12,}", re.ASCII)


def without_passwords(text: str) -> str:
    """Hides the passwords, tokens and keys in any URL within the text."""
    text = _PASSWORD_IN_ADDRESS.sub(rf"\1{HIDDEN}@", text)
    text = _TOKEN_IN_ADDRESS.sub(rf"\1{HIDDEN}@", text)
    return _SECRET_IN_QUERY.sub(rf"\1{HIDDEN}", text)


def hide(key: str, value: Any) -> Any:
    """Returns the value of a dotted key with its secrets hidden, also in any sections within it.

    The real values are kept in the environment, for `reveal`.
    """
    if isinstance(value, dict):
        return {name: hide(f"{key}.{name}", inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [hide(f"{key}.{place}", inner) for place, inner in enumerate(value)]
    shown = as_shown(key, value)
    if shown is not value and shown != value:
        os.environ[_VARIABLE] = json.dumps(_kept() | {key: value})
    return shown


def reveal(key: str, value: Any) -> Any:
    """Undoes `hide`. It raises a `KeyError` with the key if this process was not given the real value."""
    if isinstance(value, dict):
        return {name: reveal(f"{key}.{name}", inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [reveal(f"{key}.{place}", inner) for place, inner in enumerate(value)]
    if not isinstance(value, str) or HIDDEN not in value or as_shown(key, value.replace(HIDDEN, "x" * 12)) != value:
        return value  # Nothing was hidden here, so any asterisks are part of the real value.
    real = _kept().get(key)
    if as_shown(key, real) != value:
        raise KeyError(key)
    return real


def as_shown(key: str, value: Any) -> Any:
    """Returns a scalar value with any secret in it hidden, so that it is safe to save or print."""
    if type(value) not in (str, int, float) or value == "":
        return value
    may_be_word = _NAME_OF_A_WORD.search(key) and not _NAME_OF_AN_ACCESS_TOKEN.search(key)
    if _NAME_OF_A_SECRET.search(key) and not (may_be_word and not _LONG_AS_A_KEY.fullmatch(str(value))):
        return HIDDEN
    return without_passwords(value) if isinstance(value, str) else value


def _kept() -> dict[str, Any]:
    kept: dict[str, Any] = json.loads(os.environ.get(_VARIABLE, "{}"))
    return kept
