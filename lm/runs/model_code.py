"""Supplies the user's own classes that a saved model needs. Only what the user has named is imported."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from lm.model import Architecture, parts
from lm.rnn import naming
from lm.rnn.definition import ModuleCell
from lm.runs import provenance
from lm.runs.model_folder import Description, run_of
from lm.system.errors import UserError


def supply_code(
    folder: Path,
    description: Description,
    cell: naming.CellLike | None,
    imports: Collection[str],
    allow_changes: bool,
) -> None:
    """Imports the user's own classes that a saved model names, if each is in one of the modules of `imports`."""
    architecture = description.architecture

    def module_of(path: str) -> str:
        return path.rpartition(".")[0]

    if missing := [path for path in architecture.own_parts if module_of(path) not in imports]:
        modules = list(dict.fromkeys(map(module_of, architecture.own_parts)))
        flags = " ".join(f"--import {module}" for module in modules)
        raise UserError(
            f"{folder} uses {', '.join(missing)}, and a model cannot make wordlm import code; "
            f"allow it with {flags}, or lm.load(RUN, imports={json.dumps(modules)})"
        )
    for path in architecture.own_parts:
        parts.import_part(path)
    if cell is None and architecture.has_module_cell and module_of(architecture.cell) in imports:
        cell = architecture.cell
    _supply_cell(folder, architecture, cell)
    if not allow_changes:
        how_to_allow = "--allow-changes, or lm.load(RUN, allow_changes=True)"
        paths = list(architecture.own_parts)
        if cell is not None and architecture.has_module_cell:
            provenance.check_stands_for(run_of(folder), architecture.cell, naming.path_of(cell), how_to_allow)
            paths += [architecture.cell] if naming.path_of(cell) == architecture.cell else []
        check_unchanged(folder, description, paths, how_to_allow)


def check_unchanged(folder: Path, description: Description, import_paths: Sequence[str], how_to_allow: str) -> None:
    """Refuses code that has changed since the model was saved.

    A run folder has copies of the code, so the error can name the file. A model on its own has only hashes.
    """
    run = run_of(folder)
    if run is not None:
        provenance.check_unchanged(run, import_paths, how_to_allow)
        return
    for path in import_paths:
        hashes = {description.code_hashes.get(path), provenance.code_hash(path)}
        # `__main__` is now a different program from the one that trained the model.
        if len(hashes - {None}) > 1 and not path.startswith("__main__."):
            raise UserError(f"{path} has changed since {folder} was saved; restore it, or add {how_to_allow}")


def _supply_cell(folder: Path, architecture: Architecture, given: naming.CellLike | None) -> None:
    """Checks the cell that the user names for a saved model, and registers it if the model needs it.

    Only a one-step module of the user's own needs naming.
    """
    if given is None:
        if architecture.has_module_cell:
            name = architecture.cell
            raise UserError(
                f"{folder} uses the one-step module {name}, and a model cannot make wordlm import code; "
                f'name it again with --cell {name}, or lm.load(RUN, cell="{name}")'
            )
        return
    cell = naming.find_cell(given)
    if architecture.has_module_cell and not isinstance(cell, ModuleCell):
        raise UserError(f"{folder} uses the one-step module {architecture.cell}, not {cell.name}; name that module")
    if architecture.has_module_cell:
        naming.name_cell(architecture.cell, cell)
    elif not naming.are_same(cell, architecture.resolved_cell):
        raise UserError(f"{folder} holds its own cell, {architecture.cell}, and {cell.name} differs; give no cell")
