"""`python train.py`: Hydra composes the settings, and hands them to `job`."""

import logging
import os
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence

from hydra import version
from hydra._internal.utils import _run_hydra

from lm.cli.parsing import Parser
from lm.runs.folder import removing_unused
from lm.runs.settings import conf_folder
from lm.settings import arguments, composing
from lm.sweeps import record as sweeps
from lm.sweeps.job import job
from lm.system import package, startup
from lm.system.environment import environment_with
from lm.system.errors import one_line_errors

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.update(startup.before_torch())
    startup.skip_last_collection()
    with one_line_errors(), environment_with():  # which drops the credentials that are put there
        parser = parser_of_flags()
        flags = parser.parse_intermixed_args(argv)
        has_own_main_file = bool(flags.config_path or flags.config_name)  # Such a file may have no groups.
        overrides = flags.overrides if has_own_main_file else arguments.as_meant(flags.overrides)
        line = arguments.CommandLine(overrides, flags.multirun, has_own_main_file or bool(flags.config_dir))
        line = arguments.prepare(sweeps.expand_resume(sweeps.expand_rerun(line)))
        flags.overrides = line.overrides
        flags.multirun = line.multirun
        composing.register_resolvers()
        version.setbase("1.3")
        logging.getLogger("matplotlib").setLevel(logging.WARNING)  # Hydra would print its every remark
        warnings.filterwarnings("ignore", module=r"(optuna|hydra_plugins)\..*")
        with (
            environment_with(HYDRA_FULL_ERROR="1"),  # Hydra then raises errors, in place of printing them at length
            removing_unused(line.folder),  # Hydra makes it before a run can be refused
            composing.one_line_hydra_errors(),
        ):
            _run_hydra(flags, parser, job, str(conf_folder()), "config")


def parser_of_flags() -> ArgumentParser:
    """Returns a parser of Hydra's flags.

    The one in `hydra.main` reads only `sys.argv`, refuses a flag between overrides, and fails from Python 3.14 on.
    """
    parser = Parser(prog="train.py", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the settings to change")
    parser.add_argument("--help", "-h", action="store_true", help="list the settings")
    parser.add_argument("--hydra-help", action="store_true", help="list these flags")
    parser.add_argument("--version", action="version", version=f"wordlm {package.VERSION}", help="print the version")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--run", "-r", action="store_true", help="train one run, which is the default")
    action.add_argument("--multirun", "-m", action="store_true", help="train a sweep")
    action.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings, and train nothing")
    action.add_argument(
        "--info", "-i", nargs="?", const="all", choices=_TOPICS, help="print how Hydra composes the settings"
    )
    action.add_argument(
        "--shell-completion", "-sc", action="store_true", help="with `install=bash`, set up tab completion"
    )
    parser.add_argument("--resolve", action="store_true", help="with `--cfg`, resolve the interpolations")
    parser.add_argument("--package", "-p", help="with `--cfg`, print only this section")
    parser.add_argument("--config-path", "-cp", help="the folder of the main configuration file")
    parser.add_argument("--config-name", "-cn", help="the name of that file")
    parser.add_argument("--config-dir", "-cd", help="an extra folder of configuration files")
    return parser
