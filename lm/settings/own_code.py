"""Finds the user's own code in the settings. A saved run may use only what the user has named again."""

from pathlib import Path

from lm.model import parts
from lm.rnn.naming import is_import_path
from lm.runs.settings import Settings, get_key, read_conf, targets_in
from lm.settings.arguments import options_of
from lm.system.errors import UserError
from lm.training.optim.building import imports_other_code

COMPONENT_GROUPS = ("callbacks", "logger")  # the groups that name objects by `_target_`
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


def import_classes(settings: Settings, given: dict[str, str], source: object = None) -> None:
    """Imports the classes that `settings` name. Any that is not among those `given` comes from the run `source`."""
    named = classes_named(settings)
    if missing := [path for path in named if path not in given]:
        again = " ".join(dict.fromkeys(named[path] for path in missing))
        raise UserError(f"{source} uses {', '.join(missing)}, which it cannot import; give {again} again")
    for path in named:
        if path != settings.get(_MODULE):
            parts.import_part(path)


def check_no_code_is_named(folder: Path, settings: Settings, composed: Settings) -> None:
    """Refuses saved settings that name outside code, unless the user has named that code again.

    A run folder is data: it may choose among our own parts and torch's optimizers, but not name other code.
    """
    optimizer = get_key(settings, "model.optimizer")
    if imports_other_code(str(optimizer)) and optimizer != get_key(composed, "model.optimizer"):
        raise UserError(f"{folder} uses an optimizer from outside torch; give model.optimizer={optimizer} again")
    for group in COMPONENT_GROUPS:
        components = settings.get(group)
        if not isinstance(components, dict):
            continue
        if "${" in repr(components):  # Hydra would resolve it, and a resolver can build objects
            raise UserError(f"{folder / 'config.yaml'} has an interpolation in its {group} section; remove it")
        ours = targets_in([read_conf(f"{group}/{option}") for option in options_of(group)])
        for name, component in components.items():
            allowed = ours + targets_in(get_key(composed, f"{group}.{name}"))
            if any(target not in allowed for target in targets_in(component)):
                raise UserError(
                    f"{folder} uses {group}.{name}, which is from outside wordlm; "
                    f"give its overrides again, or drop it with +{group}.{name}=null"
                )
