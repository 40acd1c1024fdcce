"""Imports the cell that `model.cell` names, if it is the user's own. Only a name that the user gave is imported."""

from typing import Any

from lm.rnn import naming
from lm.rnn.definition import AnyCell, DefinedCell
from lm.rnn.equations import storage
from lm.runs.settings import Settings, get_key, set_key
from lm.system import sources
from lm.system.errors import UserError


def _is_users_own(name: object) -> bool:
    return isinstance(name, str) and naming.is_import_path(name)


def _equations_of(cell: AnyCell) -> dict[str, Any] | None:
    return storage.to_data(cell.equations) if isinstance(cell, DefinedCell) else None


def import_cell(model: Settings) -> None:
    """Imports the user's cell for a new run, and adds its equations to the `model` section so that they are saved."""
    name = model.get("cell", "")
    if not _is_users_own(name):
        return
    cell = naming.find_cell(name)
    naming.name_cell(name, cell)
    model["cell_equations"] = _equations_of(cell)


def take_equations(settings: Settings, saved: Settings) -> None:
    """Gives `settings` the cell's equations that `saved` has. No override sets them."""
    equations = get_key(saved, "model.cell_equations")
    if equations != get_key(settings, "model.cell_equations"):
        set_key(settings, "model.cell_equations", equations)


def check_same_equations(model: Settings, saved: object) -> None:
    """Refuses an imported cell that lacks the equations which came with the configuration, as in an old config.yaml."""
    name = model.get("cell", "")
    if saved is not None and _is_users_own(name) and model["cell_equations"] != saved:
        raise UserError(
            f"the cell {name} in {sources.file_of(name.rpartition('.')[0])} has changed since this configuration was "
            "saved; restore it, or add allow_changes=true"
        )


def confirm_saved_cell(model: Settings, given: object, source: object) -> None:
    """Checks the user's own cell in a `model` section that was loaded from the run or model `source`.

    `given` is the `model.cell` that the user gave. The cell is imported only if that names it, and must then have the
    saved equations.
    """
    name = model.get("cell", "")
    if not _is_users_own(name):
        return
    saved = model.get("cell_equations")
    if saved is not None:
        _check_saved(name, saved, source)
    if given != name:
        if saved is None:
            raise UserError(f"{source} uses a one-step module, which it cannot import; give model.cell={name} again")
        return
    try:
        cell = naming.find_cell(name)
    except naming.CellNotFound:
        if saved is None:
            raise
        return
    if _equations_of(cell) != saved:
        raise UserError(
            f"the cell {name} in {sources.file_of(name.rpartition('.')[0])} has changed since {source} was trained; "
            "drop model.cell= to go on with the saved one, or start a new run"
        )
    naming.name_cell(name, cell)


def _check_saved(name: str, equations: dict[str, Any], source: object) -> None:
    try:
        naming.known_cell(name, equations)
    except UserError as error:
        raise UserError(f"in {source}, {error}; restore its config.yaml, or use init_from=") from error
