"""`bench table`: scoring a shuffled table with a row for each reader and word, beside the work that it cannot avoid."""

import contextlib
import csv
import random
import statistics
import tempfile
from argparse import Namespace
from pathlib import Path

import torch

from lm.bench import timing
from lm.bench.untrained import untrained_model
from lm.data import published
from lm.inference import word_table
from lm.inference.rows import RowWriter
from lm.text.files import TextFile
from lm.text.printing import format_table

_STORY_WORDS = 1000


def _write_table(path: Path, words: list[str], readers: int) -> None:
    generator = random.Random(0)
    rows = [
        [f"r{reader}", *divmod(number, _STORY_WORDS), word, generator.randrange(150, 900)]
        for reader in range(readers)
        for number, word in enumerate(words)
    ]
    generator.shuffle(rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["reader", "item", "zone", "word", "rt"], *rows])


def _copy_table(source: Path, target: Path) -> None:
    """Reads and writes the rows with Python's `csv`, with three more cells each, and never holds them."""
    with source.open(encoding="utf-8", newline="") as file, target.open("w", encoding="utf-8", newline="") as copy:
        rows = csv.reader(file, delimiter="\t")
        csv.writer(copy, delimiter="\t").writerows([*row, "10.000000", "0", ""] for row in rows)


def main(args: Namespace) -> None:
    trained = untrained_model("quick")
    words = published.penn_treebank()["train"].decode().split()[: args.words]
    readers = max(1, args.rows // len(words))
    with tempfile.TemporaryDirectory() as scratch:
        once, whole, output = (Path(scratch, f"{name}.tsv") for name in ("once", "whole", "output"))
        _write_table(once, words, readers=1)
        _write_table(whole, words, readers)

        def score(table: Path) -> None:
            with output.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
                writer = RowWriter(word_table.COLUMNS, as_json=False, header=True, spreadsheet=True)
                columns = word_table.Columns("word", ["item"], "zone")
                word_table.print_scored(trained, TextFile(table, "utf-8"), columns, writer, spell=True, batch_size=128)

        contenders = {
            "distinct words": lambda: score(once),
            "reading and writing": lambda: _copy_table(whole, output),
            "whole table": lambda: score(whole),
        }
        times = timing.interleave(contenders, torch.device("cpu"), seconds=30, warmup=1, rounds=5)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    ratio = seconds["whole table"] / (seconds["distinct words"] + seconds["reading and writing"])
    report = {"rows": readers * len(words), "words": len(words), "seconds": seconds, "ratio": ratio}
    table = format_table(["work", "seconds"], [[name, f"{taken:.2f}"] for name, taken in seconds.items()])
    summary = (
        f"{report['rows']:,} rows of {len(words):,} words take {ratio:.2f} times as long as the other two together"
    )
    timing.publish(timing.conditions(torch.device("cpu"), "32-true") | report, f"{table}\n{summary}", args)
