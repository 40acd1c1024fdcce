"""`pairs`: how often a model prefers the grammatical sentence of a minimal pair."""

import itertools
import json
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterable, Sequence

from lm.cli import flags
from lm.cli.opening import each_model
from lm.inference.pairs import SENTENCE_COLUMNS, Outcome, Pair, judge, read_pairs
from lm.system.errors import UserError
from lm.text.files import TextFile
from lm.text.header import plain_name
from lm.text.printing import format_table

Summary = dict[str, float]


def add_arguments(parser: ArgumentParser) -> None:
    flags.model_and_backend(parser)
    flags.snapshots(parser)
    flags.encoding(parser)
    flags.json(parser)
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="BLiMP's files, or tables with the columns `good` and `bad`"
    )
    parser.add_argument(
        "--good", metavar="COLUMN", help="the column of the grammatical sentences, if it has another name"
    )
    parser.add_argument("--bad", metavar="COLUMN", help="the column of the ungrammatical sentences")
    parser.add_argument(
        "--alternate", choices=("good-first", "bad-first"), help="read each pair from two lines, in this order"
    )
    flags.spell(parser)


def run(args: Namespace) -> None:
    if (args.good is None) != (args.bad is None) or (args.good is not None and args.good == args.bad):
        raise UserError("--good and --bad each name a column of their own; give both, or neither")
    if args.good is not None and args.alternate is not None:
        raise UserError("--good and --bad are for a table, and --alternate for plain lines; drop one")
    is_good_first = None if args.alternate is None else args.alternate == "good-first"
    columns = SENTENCE_COLUMNS if args.good is None else [(args.good, args.bad)]
    files = [TextFile.from_argument(argument, args.encoding) for argument in args.files]
    pairs = [pair for file in files for pair in read_pairs(file, columns, is_good_first)]
    table = []
    for lead, trained in each_model(args):
        overall, paradigms = _summaries(pairs, judge(trained, pairs, args.spell))
        if args.json:
            print(json.dumps({**lead, **overall, "paradigms": paradigms}), flush=True)
        for name, summary in [*paradigms.items(), ("overall", overall)]:
            table.append([*lead.values(), *_table_row(name, summary)])
    if not args.json:
        print(format_table([*lead, "paradigm", *overall], table))


def _summaries(pairs: Sequence[Pair], outcomes: Iterable[Outcome]) -> tuple[Summary, dict[str, Summary]]:
    """Returns the summary of all the pairs, and that of each paradigm."""
    by_paradigm = defaultdict(list)
    spellings: dict[str, str] = {}  # the first way in which each paradigm is written
    for pair, outcome in zip(pairs, outcomes, strict=True):
        by_paradigm[spellings.setdefault(plain_name(pair.paradigm), pair.paradigm)].append(outcome)
    overall = _summary(list(itertools.chain(*by_paradigm.values())))
    return overall, {name: _summary(own) for name, own in by_paradigm.items()}


def _summary(outcomes: Sequence[Outcome]) -> Summary:
    correct = sum(outcome.correct for outcome in outcomes)
    return {
        "pairs": len(outcomes),
        "correct": correct,
        "accuracy": correct / len(outcomes),
        "ties": sum(outcome.tie for outcome in outcomes),
        "unknown": sum(outcome.unknown for outcome in outcomes),
    }


def _table_row(name: str, summary: Summary) -> list[object]:
    return [name, *(summary | {"accuracy": f"{summary['accuracy']:.1%}"}).values()]
