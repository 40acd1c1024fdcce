"""`export`: writes a model as an ONNX graph, or as a folder for Hugging Face's transformers."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lm.cli import flags
from lm.inference.loading import open_runs
from lm.system.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    flags.model(parser)
    kind = parser.add_mutually_exclusive_group(required=True)
    kind.add_argument("--onnx", metavar="FILE", help="write this ONNX file")
    kind.add_argument("--hf", metavar="FOLDER", help="write this folder, which transformers can load")
    parser.add_argument(
        "--format", choices=("step", "sherpa-online", "sherpa-offline"), help="the kind of ONNX graph; default: step"
    )
    flags.force(parser)


def run(args: Namespace) -> None:
    if args.hf is not None and args.format is not None:
        raise UserError("--format chooses an ONNX graph; drop it, or use --onnx")
    trained = open_runs([args.run], "unrolled", cell=args.cell, imports=args.imports, allow_changes=args.allow_changes)
    if args.hf is not None:
        trained.export_hf(args.hf, args.force)
        print(f"Wrote {args.hf}, which gives this model's ids and log-probabilities", file=sys.stderr)
        return
    format = args.format or "step"
    trained.export_onnx(Path(args.onnx).expanduser(), format, args.force)
    ids = "vocab.txt" if format == "step" or trained.vocabulary.tokenizer_model is None else "tokenizer.model"
    print(f"Wrote {args.onnx}, which takes the ids of the model's {ids}", file=sys.stderr)
