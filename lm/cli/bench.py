"""`bench`: timings beside stock PyTorch. Each kind is the `main` of its file in lm/bench."""

import importlib
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lm.cli import flags

_SECONDS_HELP = "the time for each case; default: %(default)s"


def add_arguments(bench: ArgumentParser) -> None:
    kinds = bench.add_subparsers(dest="kind", required=True, metavar="KIND")

    def kind(name: str, summary: str) -> ArgumentParser:
        parser = kinds.add_parser(name, help=summary, description=summary)
        flags.json(parser)
        return parser

    def timed_kind(name: str, summary: str, seconds: float) -> ArgumentParser:
        parser = kind(name, summary)
        parser.add_argument("--device", default="auto", help="`cpu` or `cuda`; default: a GPU if there is one")
        parser.add_argument(
            "--precision", choices=("32-true", "bf16-mixed"), default="32-true", help="default: %(default)s"
        )
        parser.add_argument("--seconds", type=float, default=seconds, help=_SECONDS_HELP)
        parser.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON here")
        parser.add_argument("--plot", type=flags.picture, metavar="FILE", help="also draw the results here")
        flags.force(parser)
        return parser

    layers = timed_kind("layers", "time recurrent layers on the 24 shapes of MXNet's benchmark", 2.0)
    layers.add_argument(
        "--cell",
        default="lstm",
        help="a cell's name or import path, or `both` for the LSTM and the GRU; default: %(default)s",
    )
    layers.add_argument(
        "--mode",
        choices=("training", "inference", "both"),
        default="training",
        help="what to time; default: %(default)s",
    )
    layers.add_argument(
        "--backends", nargs="+", choices=flags.BACKENDS, default=["fused"], help="the backends to time; default: fused"
    )
    layers.add_argument(
        "--shape", nargs=4, type=flags.count, metavar=("BATCH", "STEPS", "INPUT", "HIDDEN"), help="time only this shape"
    )
    layers.add_argument("--max-hidden", type=flags.count, help="leave out wider shapes")
    layers.add_argument("--layers", type=flags.count, default=1, help="the layers in the stack; default: 1")
    layers.add_argument(
        "--layout", choices=("TNC", "NTC"), default="TNC", help="time first (the default), or batch first"
    )
    layers.add_argument("--latency", action="store_true", help="use a batch of 1")
    layers.add_argument("--dropout", type=flags.rate, default=0.0, help="the rate between the layers")
    layers.add_argument("--bidirectional", action="store_true", help="run in both directions")
    layers.add_argument(
        "--variable-lengths", action="store_true", help="vary the sequences' lengths; PyTorch's layer gets them packed"
    )
    layers.add_argument(
        "--zoneout", type=flags.rate, default=0.0, help="the rate of zoneout; PyTorch's layer runs without it"
    )
    layers.add_argument("--compile", action="store_true", help="run the layers through torch.compile")
    layers.add_argument(
        "--warmup", type=flags.count, default=20, help="the most untimed iterations; default: %(default)s"
    )
    layers.add_argument(
        "--iterations", type=flags.count, default=100, help="the most timed iterations; default: %(default)s"
    )

    train = timed_kind("train", "time whole training steps beside a plain nn.LSTM trainer", 30.0)
    train.add_argument(
        "--models",
        nargs="+",
        default=["small", "medium", "large"],
        metavar="PRESET",
        help="default: small medium large",
    )
    train.add_argument(
        "--contenders", nargs="+", metavar="NAME", help="the trainers to time; default: all that suit the device"
    )
    train.add_argument(
        "--vocab-size", type=flags.count, default=10_000, help="the words of the made-up text; default: %(default)s"
    )
    train.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for train.py")

    scan = kind("scan", "time the matrix scan and its layers beside PyTorch in chunks and transformers")
    scan.add_argument("--seconds", type=float, default=8.0, help=_SECONDS_HELP)
    scan.add_argument("--compile", action="store_true", help="also time the chunks through torch.compile")

    text = kind("text", "time tokenising a large corpus, and scoring sentences")
    text.add_argument("--tokens", type=flags.count, default=100_000_000, help="the corpus's size; default: %(default)s")
    text.add_argument("--model", default="small", metavar="PRESET", help="the model that scores; default: %(default)s")

    decode = kind("decode", "time `step` and `score` beside onnxruntime")
    decode.add_argument(
        "--models", nargs="+", default=["quick", "medium"], metavar="PRESET", help="default: quick medium"
    )
    decode.add_argument("--sentences", type=flags.count, default=10_000, help="how many to score; default: %(default)s")
    decode.add_argument("--seconds", type=float, default=20.0, help=_SECONDS_HELP)

    ngram = kind("ngram", "time building the 5-gram")
    ngram.add_argument(
        "--tokens", type=flags.count, default=10_000_000, help="the largest text's size; default: %(default)s"
    )

    table = kind("table", "time `score --position` on a shuffled table of many readers")
    table.add_argument("--rows", type=flags.count, default=1_000_000, help="the table's rows; default: %(default)s")
    table.add_argument("--words", type=flags.count, default=10_000, help="the words of its text; default: %(default)s")

    kind("compare", "time `compare` on 100 and 1,000 runs, and its report on 200")


def run(args: Namespace) -> None:
    importlib.import_module(f"lm.bench.{args.kind}").main(args)
