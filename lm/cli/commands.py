"""The verbs that use a model: what each prints."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lm.cli import score as score_command
from lm.data.measure import TextMeasure
from lm.inference import pairs as minimal_pairs
from lm.inference.evaluate import Evaluation
from lm.inference.generate import Sampling
from lm.inference.methods.tuning import MIXABLE
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError, warn
from lm.text.files import TextFile
from lm.text.layout import Layout


def _open(args: Namespace) -> TrainedModel:
    return TrainedModel.open(args.run, args.backend, args.device, args.cell)


def evaluate(args: Namespace) -> None:
    methods = _methods_named(args)
    trained = _open(args)
    blocks, measure = _text_to_evaluate(trained, args)
    if len(methods) > 1:
        blocks = list(blocks)
    for method in methods.values():
        trained.corpus.check_can_tune(method)  # before any long work
    results = {method: trained.evaluate_measured(blocks, measure, method) for method in dict.fromkeys(methods.values())}
    if args.json:
        perplexities = {key: results[method].ppl for key, method in methods.items()}
        *_, last = results.values()
        print(json.dumps(dataclasses.asdict(last) | perplexities))
        return
    for result in results.values():
        print(_format_evaluation(result))


def _methods_named(args: Namespace) -> dict[str, str]:
    """By their keys in the JSON."""
    named = [method for method in MIXABLE if getattr(args, method)]
    methods = {"static_ppl": "static"}
    for method in named:
        if method == "ngram":
            methods["ngram_alone_ppl"] = "ngram_alone"
        methods[f"{method}_ppl"] = method
    if args.combine:
        cure = "name two or all of --cache, --dynamic and --ngram"
        if not named:
            raise UserError(f"--combine joins the methods that are named, and none is; {cure}")
        if len(named) == 1:
            warn(f"--combine has nothing to join --{named[0]} with; {cure}")
        methods["combined_ppl"] = "+".join(named)
    return methods


def _text_to_evaluate(trained: TrainedModel, args: Namespace) -> tuple[Iterable[np.ndarray], TextMeasure]:
    if args.text is None:
        if args.prose or args.keyed or args.column is not None:
            raise UserError("--prose, --keyed and --column are for a text of your own; add --text FILE, or drop them")
        return [trained.corpus.ids(args.split)], trained.corpus.measure(args.split)
    is_prose = args.prose or (trained.description.data.is_prose and not args.as_written)
    file = TextFile.from_argument(args.text, args.encoding, args.as_written)
    return trained.encode_text(file.text(Layout(is_prose, args.column, args.keyed)))


def _format_evaluation(result: Evaluation) -> str:
    label = result.method
    if result.settings:
        tuned = ", ".join(f"{name} {value:g}" for name, value in result.settings.items())
        label += f"; tuned on validation: {tuned}"
    figures = f"ppl {result.ppl:.2f}  tokens {result.tokens}  oov {result.oov} ({result.oov_rate:.2%})"
    return f"{figures}  bits_per_byte {result.bits_per_byte:.3f}  [{label}]"


def score(args: Namespace) -> None:
    score_command.print_scores(_open(args), args)


def pairs(args: Namespace) -> None:
    minimal_pairs.print_accuracy(_open(args), args)


def generate(args: Namespace) -> None:
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed, args.no_unk)
    pieces = _open(args).continuation_text(args.prompt, args.words, sampling)
    last = " ".join(args.prompt.split())
    print(last, end="", flush=True)
    for piece in filter(None, pieces):
        print(piece, end="", flush=True)
        last = piece
    if last != "\n":
        print()


def export(args: Namespace) -> None:
    trained = TrainedModel.open(args.run, "unrolled", cell=args.cell)
    trained.export_onnx(Path(args.onnx).expanduser(), args.format, args.force)
    ids = "vocab.txt" if args.format == "step" or trained.vocabulary.tokenizer_model is None else "tokenizer.model"
    print(f"Wrote {args.onnx}, which takes the ids of the model's {ids}", file=sys.stderr)
