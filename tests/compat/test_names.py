"""Every released function and class keeps its import path and its arguments."""

import inspect
import pkgutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:lm.* is deprecated")

LINES = (Path(__file__).parent / "099d64d.txt").read_text().splitlines()
RELEASED = {line.split()[0]: line.split()[1:] for line in LINES if not line.startswith("#")}


def assert_accepts(function, arguments):
    signature = inspect.signature(function)
    names = [argument.rstrip("?") for argument in arguments]
    positional = names[: names.index("*")] if "*" in names else names
    assert list(signature.parameters)[: len(positional)] == positional
    required = [argument for argument in arguments if argument != "*" and not argument.endswith("?")]
    signature.bind(**dict.fromkeys(required))
    signature.bind(**{name: None for name in names if name != "*"})


def test_every_released_name_takes_its_released_arguments():
    assert len(RELEASED) == 229
    for place, arguments in RELEASED.items():
        found = pkgutil.resolve_name(place)
        assert callable(found), place
        if arguments:
            try:
                assert_accepts(found, arguments)
            except (AssertionError, TypeError) as error:
                raise AssertionError(place) from error
