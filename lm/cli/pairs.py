"""`pairs`: how often a model prefers the grammatical sentence of a minimal pair."""

import itertools
import json
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence

from lm.cli import flags
from lm.inference.pairs import SENTENCE_COLUMNS, Outcome, judge, read_pairs
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError
from lm.text.files import TextFile
from lm.text.header import plain_name
from lm.text.printing import format_table


def add_arguments(parser: ArgumentParser) -> None:
    flags.model_and_backend(parser)
    flags.encoding(parser)
    flags.json(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="BLiMP's, or a table with the columns good and bad")
    parser.add_argument(
        "--good", metavar="COLUMN", help="the column of the grammatical sentences, if it has another name"
    )
    parser.add_argument("--bad", metavar="COLUMN", help="that of the others")
    flags.spell(parser)


def run(args: Namespace) -> None:
    if (args.good is None) != (args.bad is None) or (args.good is not None and args.good == args.bad):
        raise UserError("--good and --bad each name a column of their own; give both, or neither")
    columns = SENTENCE_COLUMNS if args.good is None else [(args.good, args.bad)]
    files = [TextFile.from_argument(argument, args.encoding) for argument in args.files]
    pairs = [pair for file in files for pair in read_pairs(file, columns)]
    trained = TrainedModel.open(args.run, args.backend, args.device, args.cell, args.imports)
    by_paradigm = defaultdict(list)
    spellings: dict[str, str] = {}  # the first way in which each paradigm is written
    for pair, outcome in zip(pairs, judge(trained, pairs, args.spell), strict=True):
        by_paradigm[spellings.setdefault(plain_name(pair.paradigm), pair.paradigm)].append(outcome)
    overall = _summary(list(itertools.chain(*by_paradigm.values())))
    paradigms = {name: _summary(outcomes) for name, outcomes in by_paradigm.items()}
    if args.json:
        print(json.dumps({**overall, "paradigms": paradigms}))
    else:
        rows = [_table_row(name, summary) for name, summary in [*paradigms.items(), ("overall", overall)]]
        print(format_table(["paradigm", *overall], rows))


def _summary(outcomes: Sequence[Outcome]) -> dict[str, float]:
    correct = sum(outcome.correct for outcome in outcomes)
    return {
        "pairs": len(outcomes),
        "correct": correct,
        "accuracy": correct / len(outcomes),
        "ties": sum(outcome.tie for outcome in outcomes),
        "unknown": sum(outcome.unknown for outcome in outcomes),
    }


def _table_row(name: str, summary: dict[str, float]) -> list[object]:
    return [name, *(summary | {"accuracy": f"{summary['accuracy']:.1%}"}).values()]
