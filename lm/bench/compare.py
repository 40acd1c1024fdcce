"""`bench compare`: how long the whole command takes on many runs."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from lm.runs.folder import RunFolder
from lm.runs.settings import read_conf, with_defaults
from lm.text.printing import format_table

_COUNTS = (100, 1000)
_SEEDS = 5
_EPOCHS = 40
_ROUNDS = 3


def _write_runs(folder: Path, count: int) -> None:
    """Writes `count` run folders with made-up results, in files of the real size."""
    generator = random.Random(0)
    preset = read_conf("model/quick")
    for number in range(count):
        setting, seed = divmod(number, _SEEDS)
        run = RunFolder(folder / str(number))
        run.write_config(with_defaults({"seed": seed, "model": preset | {"lr": (setting + 1) / 1000}}))
        curve = [
            {"step": epoch, "tokens": epoch, "seconds": epoch, "valid_ppl": generator.uniform(80, 90)}
            for epoch in range(_EPOCHS)
        ]
        run.report(status="finished", valid_ppl=curve[-1]["valid_ppl"], test_ppl=generator.uniform(80, 90), curve=curve)


def _seconds(folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "lm", "compare", str(folder)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main(args: Namespace) -> None:
    seconds = {}
    for count in _COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            _write_runs(Path(folder), count)
            seconds[count] = statistics.median(_seconds(Path(folder)) for _ in range(_ROUNDS))
    if args.json:
        print(json.dumps([{"runs": count, "seconds": taken} for count, taken in seconds.items()], indent=2))
    else:
        print(format_table(["runs", "seconds"], [[count, f"{taken:.2f}"] for count, taken in seconds.items()]))
