"""`python train.py`: Hydra composes the settings, and hands them to `job`."""

import argparse
import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from unittest import mock

import hydra
from hydra._internal.hydra import Hydra

from lm.runs.folder import removing_unused
from lm.runs.settings import conf_folder
from lm.settings import arguments, composing
from lm.sweeps import record as sweeps
from lm.sweeps.job import job
from lm.system import startup
from lm.system.environment import environment_with
from lm.system.errors import one_line_errors


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.update(startup.before_torch())
    startup.skip_last_collection()
    with one_line_errors(), environment_with():  # which drops the credentials that are put there
        line = arguments.prepare(sweeps.expand_resume(sys.argv[1:] if argv is None else argv))
        composing.register_resolvers()
        logging.getLogger("matplotlib").setLevel(logging.WARNING)  # Hydra would print its every remark
        warnings.filterwarnings("ignore", module=r"(optuna|hydra_plugins)\..*")
        application = hydra.main(str(conf_folder()), "config", version_base="1.3")(job)
        with (
            _command_line([*line.flags, *line.overrides]),
            # From Python 3.14 argparse wants each help to be a string, and that of Hydra's --shell-completion is not.
            mock.patch.object(argparse.ArgumentParser, "_check_help", lambda parser, action: None, create=True),
            _composing_once(line),
            environment_with(HYDRA_FULL_ERROR="1"),  # Hydra then raises errors, in place of printing them at length
            removing_unused(line.folder),  # Hydra makes it before a run can be refused
            composing.one_line_hydra_errors(),
        ):
            application()


@contextlib.contextmanager
def _command_line(words: list[str]) -> Iterator[None]:
    """Puts the words in `sys.argv` within the block, because `hydra.main` reads nothing else."""
    original = sys.argv
    sys.argv = [original[0], *words]
    try:
        yield
    finally:
        sys.argv = original


def _composing_once(line: arguments.CommandLine) -> contextlib.AbstractContextManager[object]:
    """Spares Hydra a first composition, which only looks for `hydra.mode`, where nothing can have set that key."""
    if line.may_set_mode:
        return contextlib.nullcontext()
    return mock.patch.object(Hydra, "get_mode", return_value=None)
