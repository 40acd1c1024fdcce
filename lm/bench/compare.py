"""`bench compare`: how long the whole command takes on many runs."""

import importlib.util
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from lm.runs.folder import RunFolder
from lm.runs.settings import read_conf, with_defaults
from lm.text.printing import format_table

_COUNTS = (100, 1000)
_RUNS_IN_A_REPORT = 200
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


def _seconds(*arguments: object) -> float:
    """Returns the median time of the whole command."""
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lm", "compare", *map(str, arguments)], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _seconds_to_open(report: Path) -> float | None:
    """Returns the median time until Chromium has drawn the report, or None without Chromium or playwright."""
    if not shutil.which("chromium") or not importlib.util.find_spec("playwright"):
        return None
    from playwright.sync_api import sync_playwright

    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(_ROUNDS):
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(report.as_uri())
            page.wait_for_selector(".chart .legend")
            times.append(time.perf_counter() - start)
            page.close()
    return statistics.median(times)


def _measure(count: int, as_report: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, report = Path(scratch) / "runs", Path(scratch) / "report.html"
        _write_runs(folder, count)
        if not as_report:
            return {"runs": count, "seconds": _seconds(folder)}
        row = {"runs": count, "seconds": _seconds(folder, "--html", report)}
        return row | {"report_mb": report.stat().st_size / 1e6, "seconds_to_open": _seconds_to_open(report)}


def main(args: Namespace) -> None:
    rows = [*(_measure(count, as_report=False) for count in _COUNTS), _measure(_RUNS_IN_A_REPORT, as_report=True)]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    runs, *figures = rows[-1]
    body = [[row[runs], *("-" if row.get(name) is None else f"{row[name]:.2f}" for name in figures)] for row in rows]
    print(format_table([runs, *figures], body))
