"""Opens the model that a command's flags name, or each of a run's snapshots."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from lm.inference.loading import open_runs
from lm.inference.trained import TrainedModel
from lm.runs import model_folder
from lm.runs.finding import named_folder
from lm.system.errors import UserError


class Opened(NamedTuple):
    lead: dict[str, int]  # what comes first in each of its rows: nothing, or `snapshot` and its count
    trained: TrainedModel


def open_model(args: Namespace, folder: str | None = None) -> TrainedModel:
    runs = [folder or args.run, *args.others]
    trained = open_runs(runs, args.backend, args.device, args.cell, args.imports, args.allow_changes)
    return dataclasses.replace(trained, language=args.language)


def each_model(args: Namespace) -> Iterator[Opened]:
    """Yields the run's model, or with `--snapshots` its snapshots in order, one in memory at a time."""
    if not args.snapshots:
        yield Opened({}, open_model(args))
        return
    if args.others:
        raise UserError("--snapshots follows one run, and --with joins several; drop one of the two")
    run = named_folder(args.run)
    snapshots = model_folder.snapshots_of(model_folder.run_of(run) or run)
    if not snapshots:
        raise UserError(f"{run} has no snapshots; train with snapshots=log, or drop --snapshots")
    for count, folder in snapshots.items():
        yield Opened({"snapshot": count}, open_model(args, str(folder)))
