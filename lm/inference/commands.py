"""The verbs that use a model: what each prints."""

import dataclasses
import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lm.data.reading import read_lines, read_text
from lm.inference.evaluate import Evaluation
from lm.inference.generate import Sampling, spaced
from lm.inference.score import LineScore
from lm.inference.trained import TrainedModel

_LINES_AT_ONCE = 4096  # sorted by length together


def _named_cell(args: Namespace) -> str | None:
    return getattr(args, "cell", None)  # a program's own Namespace may predate the flag


def _open(args: Namespace) -> TrainedModel:
    return TrainedModel.open(args.run, args.backend, args.device, _named_cell(args))


def _source(name: str) -> Path | None:
    return None if name == "-" else Path(name).expanduser()


def evaluate(args: Namespace) -> None:
    trained = _open(args)
    blocks: Iterable[np.ndarray]
    if args.text is None:
        blocks = [trained.split_ids(args.split)]
    else:
        blocks = trained.encode(read_text(_source(args.text), args.encoding, "--encoding "))
    methods = ["static"]
    if args.cache:
        methods.append("cache")
    if args.dynamic:
        methods.append("dynamic")
    if len(methods) > 1:
        blocks = list(blocks)
        trained.split_ids("valid")  # fail now if there is nothing to tune on
    results = [trained.evaluate_ids(blocks, method) for method in methods]
    if args.json:
        perplexities = {f"{result.method}_ppl": result.ppl for result in results}
        print(json.dumps(dataclasses.asdict(results[-1]) | perplexities))
        return
    for result in results:
        print(_format_evaluation(result))


def _format_evaluation(result: Evaluation) -> str:
    label = result.method
    if result.settings:
        tuned = ", ".join(f"{name} {value:g}" for name, value in result.settings.items())
        label += f"; tuned on validation: {tuned}"
    return f"ppl {result.ppl:.2f}  tokens {result.tokens}  oov {result.oov} ({result.oov_rate:.2%})  [{label}]"


def _cell(text: str) -> str:
    """Text for a TSV cell: no tabs or line breaks, and quoted if a reader would take it for quoting."""
    text = " ".join(text.split())
    if not text.startswith('"'):
        return text
    escaped = text.replace('"', '""')
    return f'"{escaped}"'


def _format_score(number: int, score: LineScore, args: Namespace) -> str:
    if args.json:
        row = {"text": score.text, "logprob": score.logprob, "tokens": score.tokens, "oov": score.oov}
        if args.words:
            row["words"] = [word._asdict() for word in score.words]
        return json.dumps(row)
    if args.words:
        return "\n".join(
            f"{number}\t{_cell(w.word)}\t{w.surprisal:.6f}\t{w.entropy:.6f}\t{w.oov:d}" for w in score.words
        )
    return f"{_cell(score.text)}\t{score.logprob:.6f}\t{score.tokens}\t{score.oov}"


def score(args: Namespace) -> None:
    trained = _open(args)
    line_numbers = itertools.count(1)
    header = "line\tword\tsurprisal\tentropy\toov" if args.words else "text\tlogprob\ttokens\toov"
    if args.header and not args.json:
        print(header)
    for name in args.files or ["-"]:
        for lines in read_lines(_source(name), args.encoding, "--encoding "):
            for first in range(0, len(lines), _LINES_AT_ONCE):
                for line in trained.score(lines[first : first + _LINES_AT_ONCE], args.batch_size):
                    print(_format_score(next(line_numbers), line, args))
                sys.stdout.flush()


def generate(args: Namespace) -> None:
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    words = _open(args).continuation(args.prompt, args.words, sampling)
    piece = ""
    for piece in spaced(itertools.chain(args.prompt.split(), words)):
        print(piece, end="", flush=True)
    if piece != "\n":
        print()


def export(args: Namespace) -> None:
    trained = TrainedModel.open(args.run, "unrolled", cell=_named_cell(args))
    trained.export_onnx(Path(args.onnx).expanduser())
    print(f"Wrote {args.onnx}", file=sys.stderr)
