"""The flags and the types of values that several commands share."""

import argparse
from pathlib import Path

BACKENDS = ("fused", "cudnn", "unrolled")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text}")
    return int(text)


def rate(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) >= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 up to but not including 1, got {text}")
    return float(text)


def picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file, got {text}")
    return Path(text).expanduser()


def json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, its model/, or latest")
    parser.add_argument("--cell", metavar="PATH", help="the model's one-step module, if it is your own")
    summary = "a module that has the model's layers or head; repeat it for several"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)
    parser.add_argument("--allow-changes", action="store_true", help="though that code has changed since training")


def model_and_backend(parser: argparse.ArgumentParser) -> None:
    model(parser)
    summary = "another model with the same words, for the mean of their probabilities; repeat it for several"
    parser.add_argument("--with", dest="others", action="append", default=[], metavar="RUN", help=summary)
    parser.add_argument("--backend", choices=BACKENDS, help="default: the one that trained the model")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    summary = "of the text, for splitting sentences and folding case; default: the model's"
    parser.add_argument("--language", metavar="CODE", help=summary)


def snapshots(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--snapshots", action="store_true", help="for each of the run's snapshots, led by its count")


def encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="of the text; a byte-order mark overrides it")


def layout(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    """Adds the flags that say where the text is, and returns the group of which only one can be given."""
    parser.add_argument("--prose", action="store_true", help="unwrap paragraphs and split them into sentences")
    parser.add_argument(
        "--as-written", action="store_true", help="read plain text, whatever the file is called or looks like"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--column", metavar="NAME", help="the text is this column of a table, such as CSV or Parquet")
    place.add_argument("--keyed", action="store_true", help="each line starts with an id")
    return place


def spell(parser: argparse.ArgumentParser) -> None:
    summary = "an unknown word pays for its spelling (the default), or only for <unk>"
    parser.add_argument("--spell", action=argparse.BooleanOptionalAction, default=True, help=summary)


def force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace an output that has been changed, or is not wordlm's"
    )
