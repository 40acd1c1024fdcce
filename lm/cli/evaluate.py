"""`evaluate`: the perplexity of a split or a text, read as the model was trained."""

import dataclasses
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

import numpy as np

from lm.cli import flags
from lm.cli.opening import each_model
from lm.data.text_measure import TextMeasure
from lm.inference.evaluate import Evaluation
from lm.inference.methods.tuning import MIXABLE
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError, warn
from lm.text.files import TextFile


def add_arguments(parser: ArgumentParser) -> None:
    flags.model_and_backend(parser)
    flags.snapshots(parser)
    flags.encoding(parser)
    flags.json(parser)
    flags.layout(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--split",
        choices=("train", "valid", "test"),
        default="test",
        help="the split of the model's corpus to read; default: %(default)s",
    )
    source.add_argument("--text", metavar="FILE", help="read this file instead, or with `-` standard input")
    parser.add_argument("--cache", action="store_true", help="also evaluate with a neural cache")
    parser.add_argument("--dynamic", action="store_true", help="also use dynamic evaluation")
    parser.add_argument("--ngram", action="store_true", help="also evaluate a 5-gram, alone and mixed with the model")
    parser.add_argument("--combine", action="store_true", help="also use all the methods that you have named at once")


def run(args: Namespace) -> None:
    methods = _methods_named(args)
    if args.dynamic and args.others:
        raise UserError("--dynamic trains one model as it reads, and --with joins several; drop one of the two")
    file = None if args.text is None else TextFile.from_argument(args.text, args.encoding, args.as_written)
    if file is not None and args.snapshots:
        file.keep()
    for lead, trained in each_model(args):
        _print_evaluations(trained, file, methods, lead, args)
        sys.stdout.flush()


def _print_evaluations(
    trained: TrainedModel, file: TextFile | None, methods: dict[str, str], lead: dict[str, int], args: Namespace
) -> None:
    blocks, measure = _text_to_evaluate(trained, file, args)
    if len(methods) > 1:
        blocks = list(blocks)
    for method in methods.values():
        trained.corpus.check_can_tune(method)  # before any long work
    results = {method: trained.evaluate_measured(blocks, measure, method) for method in dict.fromkeys(methods.values())}
    if args.json:
        perplexities = {key: results[method].ppl for key, method in methods.items()}
        *_, last = results.values()
        print(json.dumps(lead | dataclasses.asdict(last) | perplexities))
        return
    for result in results.values():
        print(*(f"{name} {count}" for name, count in lead.items()), _format_evaluation(result), sep="  ")


def _methods_named(args: Namespace) -> dict[str, str]:
    """Returns the methods that the flags ask for, each under the key that its perplexity has in the JSON."""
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


def _text_to_evaluate(
    trained: TrainedModel, file: TextFile | None, args: Namespace
) -> tuple[Iterable[np.ndarray], TextMeasure | None]:
    if file is None:
        if args.prose or args.keyed or args.column is not None:
            raise UserError("--prose, --keyed and --column are for a text of your own; add --text FILE, or drop them")
        return [trained.corpus.marked_ids(args.split)], trained.corpus.measure(args.split)
    is_prose = args.prose or (trained.description.data.is_prose and not args.as_written)
    return trained.encode_text(file.text(trained.data.layout_to_score(is_prose, args.column, args.keyed)))


def _format_evaluation(result: Evaluation) -> str:
    label = result.method
    if result.settings:
        tuned = ", ".join(f"{name} {value:g}" for name, value in result.settings.items())
        label += f"; tuned on validation: {tuned}"
    figures = f"ppl {result.ppl:.2f}  tokens {result.tokens}  oov {result.oov} ({result.oov_rate:.2%})"
    if result.accuracy is not None:
        figures += f"  accuracy {result.accuracy:.2%}"
    if result.bits_per_byte is not None:
        figures += f"  bits_per_byte {result.bits_per_byte:.3f}"
    if result.bits_per_character is not None:
        figures += f"  bits_per_character {result.bits_per_character:.3f}"
    return f"{figures}  [{label}]"
