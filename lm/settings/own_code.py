"""Imports the user's own layers and head. A saved run may use only those that the user has named again."""

from lm.model import parts
from lm.rnn.naming import is_import_path
from lm.runs.settings import Settings
from lm.settings.resuming import targets_in
from lm.system.errors import UserError

_MODULE = "module"  # the launcher imports this one itself


def classes_named(settings: Settings) -> dict[str, str]:
    """Returns each import path that the settings have for a layer, the head or the module, with its override."""
    model = settings["model"]
    values = {"model.layer": model.get("layer"), "model.head": model.get("head"), _MODULE: settings.get(_MODULE)}
    overrides: dict[str, str] = {}
    for key, value in values.items():
        names = value if isinstance(value, list) else [value]
        written = f"[{','.join(map(str, names))}]" if isinstance(value, list) else value
        overrides |= {name: f"{key}={written}" for name in names if isinstance(name, str) and is_import_path(name)}
    return overrides


def import_paths(settings: Settings) -> list[str]:
    """Returns every import path that takes part in training: the classes, the cell, the optimizer and the callbacks."""
    model = settings["model"]
    others = [model.get("cell"), model.get("optimizer"), *targets_in(settings.get("callbacks"))]
    return [*classes_named(settings), *(path for path in others if isinstance(path, str) and is_import_path(path))]


def model_paths(settings: Settings) -> list[str]:
    """Returns the import paths on which the meaning of a run's weights depends. Saved equations need none."""
    model = settings["model"]
    paths = [path for path in classes_named(settings) if path != settings.get(_MODULE)]
    return paths if model.get("cell_equations") else [*paths, str(model.get("cell"))]


def import_classes(settings: Settings, given: dict[str, str], source: object = None) -> None:
    """Imports the classes that `settings` name. Any that is not among those `given` comes from the run `source`."""
    named = classes_named(settings)
    if missing := [path for path in named if path not in given]:
        again = " ".join(dict.fromkeys(named[path] for path in missing))
        raise UserError(f"{source} uses {', '.join(missing)}, which it cannot import; give {again} again")
    for path in named:
        if path != settings.get(_MODULE):
            parts.import_part(path)
