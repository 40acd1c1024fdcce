"""The verbs that use a model: what each prints."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lm.data.advice import MANY_UNKNOWN
from lm.data.layout import Layout
from lm.data.measure import TextMeasure, TextMeter
from lm.inference import score_command
from lm.inference.evaluate import Evaluation
from lm.inference.generate import Sampling
from lm.inference.inputs import TextFile
from lm.inference.trained import TrainedModel
from lm.system.errors import warn

# A program's own Namespace may predate these.
_LATER_FLAGS = {"cell": None, "column": None, "keyed": False, "prose": False, "spell": False, "spreadsheet": False}


def _complete(args: Namespace) -> Namespace:
    return Namespace(**_LATER_FLAGS | vars(args))


def _open(args: Namespace) -> TrainedModel:
    return TrainedModel.open(args.run, args.backend, args.device, args.cell)


def evaluate(args: Namespace) -> None:
    args = _complete(args)
    trained = _open(args)
    blocks, measure = _text_to_evaluate(trained, args)
    methods = ["static"]
    if args.cache:
        methods.append("cache")
    if args.dynamic:
        methods.append("dynamic")
    if len(methods) > 1:
        blocks = list(blocks)
        trained.split_ids("valid")  # fail now if there is nothing to tune on
    results = [trained.evaluate_measured(blocks, measure, method) for method in methods]
    _warn_if_flattered(results[0], measure)
    if args.json:
        perplexities = {f"{result.method}_ppl": result.ppl for result in results}
        print(json.dumps(dataclasses.asdict(results[-1]) | perplexities))
        return
    for result in results:
        print(_format_evaluation(result))


def _text_to_evaluate(trained: TrainedModel, args: Namespace) -> tuple[Iterable[np.ndarray], TextMeasure]:
    if args.text is None:
        if args.prose or args.keyed or args.column is not None:
            warn("--prose, --keyed and --column do nothing to a split of the model's own corpus; add --text FILE")
        return [trained.split_ids(args.split)], trained.split_measure(args.split)
    layout = Layout(args.prose or trained.description.data.is_prose, args.column, args.keyed)
    meter = TextMeter(trained.tokenizer, trained.vocabulary)
    return meter.encode(TextFile(args.text, args.encoding).text(layout)), meter.measure


def _warn_if_flattered(result: Evaluation, measure: TextMeasure) -> None:
    share = measure.spelled / result.tokens
    if share >= MANY_UNKNOWN:
        warn(
            f"{share:.0%} of the text is unknown to the model, and each such word costs only an <unk>; go by "
            f"bits_per_byte, which is {result.bits_per_byte:.3f} with their spelling, or use a model that suits it"
        )


def _format_evaluation(result: Evaluation) -> str:
    label = result.method
    if result.settings:
        tuned = ", ".join(f"{name} {value:g}" for name, value in result.settings.items())
        label += f"; tuned on validation: {tuned}"
    return f"ppl {result.ppl:.2f}  tokens {result.tokens}  oov {result.oov} ({result.oov_rate:.2%})  [{label}]"


def score(args: Namespace) -> None:
    args = _complete(args)
    score_command.print_scores(_open(args), args)


def generate(args: Namespace) -> None:
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    pieces = _open(_complete(args)).continuation_text(args.prompt, args.words, sampling)
    last = " ".join(args.prompt.split())
    print(last, end="", flush=True)
    for piece in filter(None, pieces):
        print(piece, end="", flush=True)
        last = piece
    if last != "\n":
        print()


def export(args: Namespace) -> None:
    trained = TrainedModel.open(args.run, "unrolled", cell=_complete(args).cell)
    trained.export_onnx(Path(args.onnx).expanduser())
    print(f"Wrote {args.onnx}", file=sys.stderr)
