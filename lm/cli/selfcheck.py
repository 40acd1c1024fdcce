"""`selfcheck`: each backend's error against float64 on this machine."""

from argparse import ArgumentParser, Namespace

from lm.bench import selfcheck
from lm.cli import flags


def add_arguments(parser: ArgumentParser) -> None:
    flags.json(parser)
    parser.add_argument("--device", default="auto", help="`cpu` or `cuda`; default: a GPU if there is one")


def run(args: Namespace) -> None:
    selfcheck.main(args)
