"""`board`: serves the runs under a folder in TensorBoard."""

from argparse import ArgumentParser, Namespace

from lm.cli import flags
from lm.runs.finding import OUTPUTS, named_folder
from lm.system.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", metavar="FOLDER", help="a run, a folder of runs, or `latest`; default: outputs"
    )
    parser.add_argument(
        "--port", type=flags.count, default=6006, metavar="N", help="the first port to try; default: %(default)s"
    )


def run(args: Namespace) -> None:
    from lm.tracking.board.server import serve

    folder = OUTPUTS if args.folder is None else named_folder(args.folder)
    if args.folder is not None and not folder.is_dir():  # outputs/ may be yet to come
        raise UserError(f"{folder} is not a folder; give a run, or a folder of them such as outputs")
    serve(folder, args.port)
