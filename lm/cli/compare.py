"""`compare`: prints the runs under some folders, best first, and plots their curves."""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lm.cli import flags
from lm.runs import study_record
from lm.runs.finding import named_folder
from lm.runs.reading import Run
from lm.system.errors import UserError
from lm.system.outputs import Output
from lm.text.printing import spreadsheet_text
from lm.tracking.compare import rows, table
from lm.tracking.plotting import plot_output
from lm.tracking.ranking import find_runs


def add_arguments(parser: ArgumentParser) -> None:
    flags.json(parser)
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, a folder of runs, or `latest`")
    parser.add_argument("--csv", action="store_true", help="print CSV")
    styles = parser.add_mutually_exclusive_group()
    styles.add_argument("--markdown", action="store_const", dest="style", const="markdown", help="print Markdown")
    styles.add_argument("--latex", action="store_const", dest="style", const="latex", help="print LaTeX")
    parser.set_defaults(style="text")
    parser.add_argument(
        "--plot", type=flags.picture, metavar="FILE", help="draw the validation curves in this .png, .svg or .pdf file"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a report with tables and curves in this file")
    parser.add_argument(
        "--x",
        metavar="KEY",
        help="the plot's x axis: `tokens` (the default), `steps`, `seconds`, `parameters` or a numeric setting",
    )
    parser.add_argument(
        "--baseline", metavar="RUN", help="show differences from this run's setting; default: from the best"
    )
    flags.force(parser)


def run(args: Namespace) -> None:
    style = args.style
    if style != "text" and (args.json or args.csv):
        raise UserError(f"--{style} cannot be combined with --json or --csv; choose one")
    if args.x and not args.plot and not args.html:
        raise UserError("--x is the axis of a plot; add --plot FILE or --html FILE")
    folders = list(map(named_folder, args.folders))
    runs = find_runs(folders, args.baseline and named_folder(args.baseline))
    if args.html:
        from lm.tracking.report.page import REPORT, write_report

        write_report(runs, folders, Output(args.html, REPORT, args.force), args.x or "tokens")
    if args.plot:
        from lm.tracking.plot import plot

        plot(runs, plot_output(args.plot, "compare", args.force), args.x or "tokens")
    if args.json:
        print(json.dumps(rows(runs), indent=2, default=str))
    elif args.csv:
        _write_csv(rows(runs))
    else:
        print(_study_table(folders, runs, style) or table(runs, style))


def _study_table(folders: list[Path], runs: list[Run], style: str) -> str | None:
    """Returns a study's own table, if the runs are those of one study that has come to its seeds."""
    record = study_record.read(folders[0])
    if record is None or any(run.path.parent.resolve() != folders[0].resolve() or run.is_tuning for run in runs):
        return None
    from lm.tracking.study import StudyView

    return StudyView(folders[0], record, runs).as_text(style)


def _write_csv(data: list[dict[str, Any]]) -> None:
    flat = [{key: value for key, value in row.items() if key != "settings"} | row["settings"] for row in data]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(spreadsheet_text, flat[0]))
    for row in flat:
        writer.writerow(map(spreadsheet_text, row.values()))
