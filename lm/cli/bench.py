"""`bench`: timings beside stock PyTorch. Each kind is the `main` of its file in lm/bench."""

import importlib
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lm.cli import flags


def add_arguments(bench: ArgumentParser) -> None:
    kinds = bench.add_subparsers(dest="kind", required=True, metavar="KIND")

    def kind(name: str, summary: str) -> ArgumentParser:
        parser = kinds.add_parser(name, help=summary, description=summary)
        flags.json(parser)
        return parser

    def timed_kind(name: str, summary: str, seconds: float) -> ArgumentParser:
        parser = kind(name, summary)
        parser.add_argument("--device", default="auto", help="cpu or cuda; default: cuda if there is one")
        parser.add_argument("--precision", choices=("32-true", "bf16-mixed"), default="32-true")
        parser.add_argument("--seconds", type=float, default=seconds, help="time budget for each case (%(default)s)")
        parser.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON here")
        parser.add_argument("--plot", type=flags.picture, metavar="FILE")
        flags.force(parser)
        return parser

    layers = timed_kind("layers", "recurrent layers, on MXNet's 24 benchmark shapes", 2.0)
    layers.add_argument("--cell", default="lstm", help="a built-in name or an import path; both is lstm and gru")
    layers.add_argument("--mode", choices=("training", "inference", "both"), default="training")
    layers.add_argument("--backends", nargs="+", choices=flags.BACKENDS, default=["fused"])
    layers.add_argument("--shape", nargs=4, type=flags.count, metavar=("BATCH", "STEPS", "INPUT", "HIDDEN"))
    layers.add_argument("--max-hidden", type=flags.count, help="leave out wider shapes")
    layers.add_argument("--layers", type=flags.count, default=1)
    layers.add_argument("--layout", choices=("TNC", "NTC"), default="TNC")
    layers.add_argument("--latency", action="store_true", help="batch 1")
    layers.add_argument("--dropout", type=flags.rate, default=0.0)
    layers.add_argument("--bidirectional", action="store_true")
    layers.add_argument("--variable-lengths", action="store_true", help="stock PyTorch packs the sequences")
    layers.add_argument("--zoneout", type=flags.rate, default=0.0, help="PyTorch's own layers run without it")
    layers.add_argument("--compile", action="store_true", help="through torch.compile")
    layers.add_argument("--warmup", type=flags.count, default=20, help="iterations, as far as the budget allows")
    layers.add_argument("--iterations", type=flags.count, default=100, help="as far as the budget allows")

    train = timed_kind("train", "whole training steps, beside a plain nn.LSTM trainer", 30.0)
    train.add_argument("--models", nargs="+", default=["small", "medium", "large"], metavar="PRESET")
    train.add_argument("--contenders", nargs="+", metavar="NAME", help="default: all that suit the device")
    train.add_argument("--vocab-size", type=flags.count, default=10_000)
    train.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for train.py")

    scan = kind("scan", "the matrix scan and its layers, beside PyTorch in chunks and transformers")
    scan.add_argument("--seconds", type=float, default=8.0, help="time budget for each case (%(default)s)")
    scan.add_argument("--compile", action="store_true", help="also time the chunks through torch.compile")

    text = kind("text", "tokenising a large corpus, and scoring sentences")
    text.add_argument("--tokens", type=flags.count, default=100_000_000)
    text.add_argument("--model", default="small", metavar="PRESET", help="the shape that scores")

    decode = kind("decode", "`step` and `score`, beside onnxruntime on our export")
    decode.add_argument("--models", nargs="+", default=["quick", "medium"], metavar="PRESET")
    decode.add_argument("--sentences", type=flags.count, default=10_000)
    decode.add_argument("--seconds", type=float, default=20.0, help="time budget for each case (%(default)s)")

    ngram = kind("ngram", "building the 5-gram, on Penn Treebank and on more text")
    ngram.add_argument("--tokens", type=flags.count, default=10_000_000)

    table = kind("table", "`score --position` on a shuffled table of many readers")
    table.add_argument("--rows", type=flags.count, default=1_000_000)
    table.add_argument("--words", type=flags.count, default=10_000, help="the distinct ones (%(default)s)")

    kind("compare", "`compare` on 100 and on 1,000 runs, and its report on 200")


def run(args: Namespace) -> None:
    importlib.import_module(f"lm.bench.{args.kind}").main(args)
