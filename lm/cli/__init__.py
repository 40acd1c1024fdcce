"""The verbs of `python -m lm` and `wordlm`. Each imports only what it needs."""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from lm import __version__
from lm.system import startup
from lm.system.errors import one_line_errors

BACKENDS = ("fused", "cudnn", "unrolled")


_FIRST_FLAGS = ("--words", "--cache", "--csv")  # later flags begin as these do


class _StoreOnce(argparse.Action):
    """Stores a flag's value. argparse's own would silently drop the first of two."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, flag: Any = None
    ) -> None:
        given = vars(args).setdefault("_given", {})
        if flag is not None and given.setdefault(self.dest, values) != values:
            parser.error(f"{self.option_strings[0]} is given twice; give it once")
        setattr(args, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """An abbreviation that has worked goes on working."""
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if match[1] in _FIRST_FLAGS] or matches

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`\n")


_Verbs: TypeAlias = "argparse._SubParsersAction[_Parser]"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text}")
    return int(text)


def _rate(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) >= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 up to but not including 1, got {text}")
    return float(text)


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file, got {text}")
    return Path(text).expanduser()


def _verb(verbs: _Verbs, name: str, target: str, summary: str, json: bool = True) -> argparse.ArgumentParser:
    parser = verbs.add_parser(name, help=summary, description=summary)
    parser.set_defaults(target=target)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _layout_flags(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    """Returns the flags that say where the text is, of which only one can be given."""
    parser.add_argument("--prose", action="store_true", help="unwrap paragraphs and split them into sentences")
    parser.add_argument(
        "--as-written", action="store_true", help="read plain text, whatever the file is called or looks like"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--column", metavar="NAME", help="the text is this column of CSV, TSV, JSON Lines or .xlsx")
    place.add_argument("--keyed", action="store_true", help="each line starts with an id")
    return place


def _spell_flag(parser: argparse.ArgumentParser) -> None:
    summary = "an unknown word pays for its spelling (the default), or only for <unk>"
    parser.add_argument("--spell", action=argparse.BooleanOptionalAction, default=True, help=summary)


def _force_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace a file that this verb did not write")


def _model_verbs(verbs: _Verbs) -> None:
    def verb(name: str, summary: str, reads_text: bool = False) -> argparse.ArgumentParser:
        parser = _verb(verbs, name, f"lm.cli.commands:{name}", summary, json=reads_text)
        parser.add_argument("run", metavar="RUN", help="a run folder, its model/, or latest")
        parser.add_argument("--cell", metavar="PATH", help="the model's one-step module, if it is your own")
        if name != "export":
            parser.add_argument("--backend", choices=BACKENDS, help="default: the one that trained the model")
            parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
        if reads_text:
            parser.add_argument("--encoding", default="utf-8", help="of the text; a byte-order mark overrides it")
        return parser

    evaluate = verb("evaluate", "perplexity of a split or a text, as one stream", reads_text=True)
    _layout_flags(evaluate)
    source = evaluate.add_mutually_exclusive_group()
    source.add_argument("--split", choices=("train", "valid", "test"), default="test")
    source.add_argument("--text", metavar="FILE", help="- for standard input")
    evaluate.add_argument("--cache", action="store_true", help="also with a neural cache, tuned on validation")
    evaluate.add_argument("--dynamic", action="store_true", help="also with dynamic evaluation, tuned on validation")
    evaluate.add_argument("--ngram", action="store_true", help="also mixed with a 5-gram of the training text")
    evaluate.add_argument("--combine", action="store_true", help="also with all the named methods at once")

    score = verb("score", "log-probability of each line: text, logprob, tokens, oov", reads_text=True)
    _layout_flags(score).add_argument(
        "--word-column", metavar="NAME", help="a table has one word a row, in this column"
    )
    score.add_argument("files", nargs="*", metavar="FILE", help="default: standard input")
    score.add_argument("--words", action="store_true", help="for each word: line, word, surprisal, entropy (bits), oov")
    score.add_argument("--align", action="store_true", help="as --words, for each space-separated word as written")
    score.add_argument("--context", action="store_true", help="a line continues the one before, up to a blank line")
    score.add_argument(
        "--group", action="append", default=[], metavar="COLUMN", help="a text is the rows that share these columns"
    )
    score.add_argument("--position", metavar="COLUMN", help="with --word-column: each word's number in its text")
    _spell_flag(score)
    score.add_argument(
        "--spreadsheet",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="escape text that would run as a formula (the default), or leave it",
    )
    score.add_argument("--header", action="store_true", help="start the TSV with its column names")
    score.add_argument("--batch-size", type=_count, default=128)

    pairs = verb("pairs", "how often the good sentence of a minimal pair is the likelier", reads_text=True)
    pairs.add_argument("files", nargs="+", metavar="FILE", help="BLiMP's, or a table with the columns good and bad")
    pairs.add_argument(
        "--good", metavar="COLUMN", help="the column of the grammatical sentences, if it has another name"
    )
    pairs.add_argument("--bad", metavar="COLUMN", help="that of the others")
    _spell_flag(pairs)

    generate = verb("generate", "sample text")
    generate.add_argument("--prompt", default="")
    generate.add_argument("--words", type=int, default=50)
    generate.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest word")
    generate.add_argument("--top-k", type=int)
    generate.add_argument("--top-p", type=float, default=1.0)
    generate.add_argument("--seed", type=int)
    generate.add_argument("--no-unk", action="store_true", help="never draw <unk>")

    export = verb("export", "write an ONNX model")
    export.add_argument("--format", choices=("step", "sherpa-online", "sherpa-offline"), default="step")
    export.add_argument("--onnx", metavar="FILE", required=True)
    _force_flag(export)


def _compare_verb(verbs: _Verbs) -> None:
    compare = _verb(verbs, "compare", "lm.tracking.compare:compare", "the runs under some folders, best first")
    compare.add_argument("folders", nargs="+", metavar="DIR", help="a run, a folder of runs, or latest")
    compare.add_argument("--csv", action="store_true", help="print CSV")
    styles = compare.add_mutually_exclusive_group()
    styles.add_argument("--markdown", action="store_const", dest="style", const="markdown", help="print Markdown")
    styles.add_argument("--latex", action="store_const", dest="style", const="latex", help="print LaTeX")
    compare.set_defaults(style="text")
    compare.add_argument("--plot", type=_picture, metavar="FILE", help="validation perplexity, with a band over seeds")
    compare.add_argument("--x", choices=("seconds", "steps", "tokens"), help="the plot's axis; default: seconds")
    _force_flag(compare)


def _bench_verbs(verbs: _Verbs) -> None:
    bench = verbs.add_parser("bench", help="timings beside stock PyTorch")
    kinds = bench.add_subparsers(required=True, metavar="KIND")

    def verb(name: str, summary: str, seconds: float) -> argparse.ArgumentParser:
        parser = _verb(kinds, name, f"lm.bench.{name}:main", summary)
        parser.add_argument("--device", default="auto", help="cpu or cuda; default: cuda if there is one")
        parser.add_argument("--precision", choices=("32-true", "bf16-mixed"), default="32-true")
        parser.add_argument("--seconds", type=float, default=seconds, help="time budget for each case (%(default)s)")
        parser.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON here")
        parser.add_argument("--plot", type=_picture, metavar="FILE")
        _force_flag(parser)
        return parser

    layers = verb("layers", "recurrent layers, on MXNet's 24 benchmark shapes", 2.0)
    layers.add_argument("--cell", default="lstm", help="a built-in name or an import path; both is lstm and gru")
    layers.add_argument("--mode", choices=("training", "inference", "both"), default="training")
    layers.add_argument("--backends", nargs="+", choices=BACKENDS, default=["fused"])
    layers.add_argument("--shape", nargs=4, type=_count, metavar=("BATCH", "STEPS", "INPUT", "HIDDEN"))
    layers.add_argument("--max-hidden", type=_count, help="leave out wider shapes")
    layers.add_argument("--layers", type=_count, default=1)
    layers.add_argument("--layout", choices=("TNC", "NTC"), default="TNC")
    layers.add_argument("--latency", action="store_true", help="batch 1")
    layers.add_argument("--dropout", type=_rate, default=0.0)
    layers.add_argument("--bidirectional", action="store_true")
    layers.add_argument("--variable-lengths", action="store_true", help="stock PyTorch packs the sequences")
    layers.add_argument("--zoneout", type=_rate, default=0.0, help="PyTorch's own layers run without it")
    layers.add_argument("--compile", action="store_true", help="through torch.compile")
    layers.add_argument("--warmup", type=_count, default=20, help="iterations, as far as the budget allows")
    layers.add_argument("--iterations", type=_count, default=100, help="as far as the budget allows")

    train = verb("train", "whole training steps, beside a plain nn.LSTM trainer", 30.0)
    train.add_argument("--models", nargs="+", default=["small", "medium", "large"], metavar="PRESET")
    train.add_argument("--contenders", nargs="+", metavar="NAME", help="default: all that suit the device")
    train.add_argument("--vocab-size", type=_count, default=10_000)
    train.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for train.py")

    text = _verb(kinds, "text", "lm.bench.text:main", "tokenising a large corpus, and scoring sentences")
    text.add_argument("--tokens", type=_count, default=100_000_000)
    text.add_argument("--model", default="small", metavar="PRESET", help="the shape that scores")

    decode = _verb(kinds, "decode", "lm.bench.decode:main", "`step` and `score`, beside onnxruntime on our export")
    decode.add_argument("--models", nargs="+", default=["quick", "medium"], metavar="PRESET")
    decode.add_argument("--sentences", type=_count, default=10_000)
    decode.add_argument("--seconds", type=float, default=20.0, help="time budget for each case (%(default)s)")

    ngram = _verb(kinds, "ngram", "lm.bench.ngram:main", "building the 5-gram, on Penn Treebank and on more text")
    ngram.add_argument("--tokens", type=_count, default=10_000_000)

    table = _verb(kinds, "table", "lm.bench.table:main", "`score --position` on a shuffled table of many readers")
    table.add_argument("--rows", type=_count, default=1_000_000)
    table.add_argument("--words", type=_count, default=10_000, help="the distinct ones (%(default)s)")

    _verb(kinds, "compare", "lm.bench.compare:main", "`compare` on 100 and on 1,000 runs")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="wordlm", description="Word-level recurrent language models.")
    top.add_argument("--version", action="version", version=f"wordlm {__version__}")
    verbs = top.add_subparsers(required=True, metavar="VERB")
    verbs.add_parser("train", help="the same as train.py")
    _model_verbs(verbs)
    _compare_verb(verbs)
    _bench_verbs(verbs)
    selfcheck = _verb(verbs, "selfcheck", "lm.bench.selfcheck:main", "each backend's error against float64")
    selfcheck.add_argument("--device", default="auto", help="cpu or cuda; default: cuda if there is one")
    return top


def _parse(arguments: list[str]) -> argparse.Namespace:
    top = parser()
    args, extra = top.parse_known_args(arguments)
    if extra:
        # argparse cannot take `score RUN --words FILE`: it has given FILE... no values by then.
        has_option = any(word.startswith("-") and word != "-" for word in extra)
        if has_option or not hasattr(args, "files"):
            top.error(f"unrecognized arguments: {' '.join(extra)}")
        args.files = [*args.files, *extra]
    return args


def _with_backend_flags(message: str) -> str:
    """Rewrites advice such as `use backend=cudnn` for the verbs, which take a flag."""
    return re.sub(r"\b(use|or) backend=(\w+)", r"\1 --backend \2", message)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["train"]:
        return importlib.import_module("lm.cli.train").main(arguments[1:])
    args = _parse(arguments)
    if arguments[0] != "bench":  # its baselines must run as stock PyTorch does
        os.environ.update(startup.before_torch())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with one_line_errors(_with_backend_flags if hasattr(args, "backend") else str):
        module_name, _, function_name = args.target.partition(":")
        command = getattr(importlib.import_module(module_name), function_name)
        command(args)
