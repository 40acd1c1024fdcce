"""Opens a saved model, or several as an ensemble."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from lm.export.examples import has_added_unknown_word
from lm.inference.trained import TrainedModel
from lm.model.ensemble import Ensemble
from lm.rnn.backends.building import build_kernels
from lm.rnn.naming import CellLike, path_of
from lm.runs import model_code, model_folder
from lm.runs.model_folder import Description
from lm.system import hardware, validation
from lm.system.errors import ArgumentError, BuildError


def open_runs(
    runs: Sequence[str | os.PathLike[str]],
    backend: str | None = None,
    device: str = "cpu",
    cell: CellLike | None = None,
    imports: Iterable[str] = (),
    allow_changes: bool = False,
) -> TrainedModel:
    """Opens one run's model, or those of several as an ensemble, which has the ids and the corpus of the first.

    By default each model runs on the backend that trained it, unless that cannot be built here.
    """
    if not runs:
        raise ArgumentError("there is no model to open; give a run's folder, or a list of them")
    hardware.use_one_thread_after_fork()
    modules = [imports] if isinstance(imports, str) else list(imports)
    members: list[TrainedModel] = []
    for folder in map(model_folder.locate, runs):
        description = model_folder.describe(folder)
        own_cell = cell if len(runs) == 1 or _is_cell_of(description, cell) else None
        model_code.supply_code(folder, description, own_cell, modules, allow_changes)
        member = _open(folder, description, backend, device)
        if members:
            _check_can_join(members[0], member)
        members.append(member)
    return members[0] if len(members) == 1 else _joined(members)


def _is_cell_of(description: Description, cell: CellLike | None) -> bool:
    """Returns whether the model's cell has this one's name, in whichever module."""
    name = description.architecture.cell.rpartition(".")[2]
    return cell is not None and path_of(cell).rpartition(".")[2] == name


def _open(folder: Path, description: Description, backend: str | None, device: str) -> TrainedModel:
    vocabulary = model_folder.load_vocabulary(folder, description)
    place = hardware.find_device(device)
    if place.type == "cuda":
        hardware.set_tf32(False)
    if backend:
        backend = validation.convert(model_folder.BackendName, backend, "backend")
    else:
        backend = _default_backend(description, place)
    model = model_folder.load_model(folder, description, len(vocabulary), backend)
    has_unknown_word = not has_added_unknown_word(model)
    return TrainedModel(
        model.to(place).requires_grad_(False), vocabulary, description, folder.absolute(), has_unknown_word
    )


def _default_backend(description: Description, device: torch.device) -> str:
    if description.backend == "fused":
        architecture = description.architecture
        cell = architecture.resolved_cell if architecture.has_cell else None
        try:
            build_kernels(cell, architecture.has_zoneout, device)
        except BuildError as error:
            print(f"Using the {error.instead} backend, which is slower, since {error.problem}.", file=sys.stderr)
            return error.instead
    return description.backend


def _joined(members: list[TrainedModel]) -> TrainedModel:
    first = members[0]
    ids = [member.vocabulary.encode(first.vocabulary.words) for member in members]
    ensemble = Ensemble([member.network for member in members], ids)
    return dataclasses.replace(
        first, model=ensemble.eval(), has_unknown_word=any(each.has_unknown_word for each in members)
    )


def _check_can_join(first: TrainedModel, other: TrainedModel) -> None:
    if unshared := sorted(first.vocabulary.ids.keys() ^ other.vocabulary.ids.keys()):
        raise ArgumentError(
            f"{first.folder} and {other.folder} have different words, such as {unshared[0]!r}; "
            "an ensemble needs models of one text and one vocabulary"
        )
    if _way_of_splitting(first) != _way_of_splitting(other):
        raise ArgumentError(
            f"{first.folder} and {other.folder} split text differently; "
            "an ensemble needs models with the same tokenizer, casing, data.context and data.answer_mark"
        )


def _way_of_splitting(trained: TrainedModel) -> tuple[object, ...]:
    folding = trained.tokenizer.lower("I") if trained.tokenizer.folds_case else None
    return (
        trained.data.tokenizer,
        trained.data.context,
        trained.data.answer_mark,
        folding,
        trained.vocabulary.tokenizer_model,
    )
