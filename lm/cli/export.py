"""`export`: writes a model as an ONNX graph."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lm.cli import flags
from lm.inference.trained import TrainedModel


def add_arguments(parser: ArgumentParser) -> None:
    flags.model(parser)
    parser.add_argument("--format", choices=("step", "sherpa-online", "sherpa-offline"), default="step")
    parser.add_argument("--onnx", metavar="FILE", required=True)
    flags.force(parser)


def run(args: Namespace) -> None:
    trained = TrainedModel.open(
        args.run, "unrolled", cell=args.cell, imports=args.imports, allow_changes=args.allow_changes
    )
    trained.export_onnx(Path(args.onnx).expanduser(), args.format, args.force)
    ids = "vocab.txt" if args.format == "step" or trained.vocabulary.tokenizer_model is None else "tokenizer.model"
    print(f"Wrote {args.onnx}, which takes the ids of the model's {ids}", file=sys.stderr)
