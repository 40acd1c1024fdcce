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
    parser.add_argument("run", metavar="RUN", help="a run's folder, a model's folder, or `latest`")
    parser.add_argument("--cell", metavar="PATH", help="the import path of your own one-step module, if any")
    summary = "import this module, which has your own layer or head; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)
    parser.add_argument(
        "--allow-changes", action="store_true", help="go on even if your code has changed since training"
    )


def model_and_backend(parser: argparse.ArgumentParser) -> None:
    model(parser)
    summary = "average the probabilities with those of this model; may be repeated"
    parser.add_argument("--with", dest="others", action="append", default=[], metavar="RUN", help=summary)
    parser.add_argument("--backend", choices=BACKENDS, help="run on this backend; default: the one that trained it")
    parser.add_argument("--device", default="cpu", help="run on `cpu` (the default), `cuda` or `cuda:N`")
    summary = "the text's language, such as `de`; default: the model's"
    parser.add_argument("--language", metavar="CODE", help=summary)


def snapshots(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--snapshots", action="store_true", help="repeat this for each of the run's snapshots")


def encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="the text's encoding; default: %(default)s")


def layout(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    """Adds the flags that say where the text is, and returns the group of which only one can be given."""
    parser.add_argument("--prose", action="store_true", help="unwrap paragraphs and split them into sentences")
    parser.add_argument(
        "--as-written", action="store_true", help="read the file as plain text, even if it looks like a table"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--column", metavar="NAME", help="read the text from this column of a table, such as a CSV file")
    place.add_argument("--keyed", action="store_true", help="take the first word of each line as its id")
    return place


def spell(parser: argparse.ArgumentParser) -> None:
    summary = "add the cost of spelling an unknown word to that of `<unk>`; this is the default"
    parser.add_argument("--spell", action=argparse.BooleanOptionalAction, default=True, help=summary)


def force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace the output even if wordlm did not write it, or you have edited it"
    )
