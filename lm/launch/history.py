"""Records what made a run, and holds a repeated run to the text of the original."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback

from lm.data.corpus import Corpus
from lm.rnn.backends import loop_choice
from lm.runs import experiment, model_folder, provenance
from lm.runs.checkpoints import RECORD_IN_CHECKPOINT, Checkpoint
from lm.runs.experiment import CHANGES, CODE, FIRST_WEIGHTS, OVERLAP, TEXT, Flat
from lm.runs.folder import RunFolder
from lm.runs.results import read_results
from lm.runs.settings import flatten, targets_in
from lm.settings.rerunning import ALLOW_CHANGES, saved_data
from lm.system import credentials, hardware
from lm.system.digests import hash_of_object
from lm.system.errors import UserError
from lm.training import Config
from lm.training.built_in_callback import only_watches


def as_used(config: Config, device: torch.device, named: Mapping[str, Callback], given: Sequence[Callback]) -> Flat:
    """Returns the entries that the experiment's record adds to the settings, or overrides in them.

    These are the hardware and precision in use, the callbacks that affect training, and hashes of the user's code.
    `named` has the configuration's callbacks. `given` has those that were passed as objects, which must not have run
    yet.
    """
    used: Flat = {
        "threads": hardware.thread_count(),
        "trainer.accelerator": device.type,
        "trainer.devices": config.trainer.processes,
        "trainer.precision": config.trainer.precision_name,
    }
    watching = []
    for name, callback in named.items():
        if only_watches(callback):
            watching += targets_in(config.callbacks[name])
        else:
            used |= flatten(config.callbacks[name], f"callbacks.{name}.")
    for callback in given:
        if not only_watches(callback):
            key = f"callbacks.{type(callback).__name__}"
            used[key] = used.get(key, "") + hash_of_object(callback)

    equations = config.model.cell_equations
    # The initial values of a cell's vectors are in its code, not in its equations.
    is_cell_all_equations = equations is not None and not equations["vectors"]
    for path in config.import_paths:
        is_left_out = (path in watching and path not in used.values()) or (
            path == config.model.cell and is_cell_all_equations
        )
        if not is_left_out and (digest := provenance.code_hash(path)) is not None:
            used[CODE + path] = digest
    return used


def record(config: Config, folder: RunFolder, used: Flat, resumed: Checkpoint | None) -> None:
    """Adds this command and the settings that it changes to the results, and writes source/.

    `used` is the result of `as_used`.
    """
    command = list(map(credentials.without_passwords, config.command))  # A sweep's values may still hold passwords.
    folder.results["commands"] = [*folder.results.get("commands", []), command]
    if resumed is None:
        weights = None if config.init_from is None else model_folder.locate(config.init_from) / model_folder.WEIGHTS
        source = provenance.write(folder.path, config.import_paths, weights)
        folder.as_used = used | ({FIRST_WEIGHTS: source.first_weights[:8]} if source.first_weights else {})
        folder.results.pop(CHANGES, None)
        return

    step = resumed["wordlm"]["progress"]["step"]
    if config.allow_changes and provenance.changes(folder.path, config.import_paths):
        earlier = folder.path / f"{provenance.FOLDER}-until-step-{step}"
        if not earlier.exists():
            (folder.path / provenance.FOLDER).rename(earlier)
        provenance.write(folder.path, config.import_paths, None)

    trained_as = resumed.get(RECORD_IN_CHECKPOINT) or folder.results
    before = trained_as.get("settings") or {FIRST_WEIGHTS: config.init_from and f"unknown-{secrets.token_hex(4)}"}
    used_only_at_first = [FIRST_WEIGHTS]
    if config.model.cell_equations is not None:
        used.pop(CODE + config.model.cell, None)
        used_only_at_first.append(CODE + config.model.cell)
    folder.as_used = used | {key: before[key] for key in used_only_at_first if before.get(key)}
    now = experiment.comparable(config.as_settings()) | folder.as_used
    changes = _changes(before, now, step) if "settings" in trained_as else []
    folder.results[CHANGES] = [*trained_as.get(CHANGES, []), *changes]


def _changes(before: Flat, now: Flat, step: int) -> list[dict[str, Any]]:
    """Returns the changed settings that make a resumed run differ from an uninterrupted run with the new settings."""
    old = experiment.learnt_from(experiment.FORMER_VALUES | before)
    new = experiment.learnt_from(now)
    harmless = [TEXT, CHANGES, OVERLAP, "trainer.max_steps"]  # `max_steps` only changes where the run stops.
    if old["model.schedule"] not in ("linear", "cosine"):
        harmless += ["model.epochs", "trainer.max_epochs"]
    keys = [key for key in old | new if key not in harmless and repr(old.get(key)) != repr(new.get(key))]
    keys = [key for key in keys if not key.startswith(CODE) or (key in old and key in new)]
    return [{"key": key, "was": old.get(key), "until_step": step} for key in sorted(keys)]


def check_repeated_callbacks(config: Config, used: Flat) -> None:
    """Refuses to repeat a run without the callbacks that `lm.fit` was given, since no configuration holds them."""
    if config.rerun is None or config.resume is not None or config.allow_changes:
        return
    for key in filter(experiment.is_callback_object, read_results(Path(config.rerun))["settings"]):
        if key not in used:
            name = key.removeprefix("callbacks.")
            raise UserError(f"{config.rerun} had the callback {name}; pass it to lm.fit again, or add {ALLOW_CHANGES}")


def keep_to_time_loops(config: Config, folder: RunFolder) -> None:
    """Has a GPU use the time loops of the run that is resumed or repeated, since they round differently."""
    if config.resume is not None:
        loop_choice.keep_to(folder.results.get("time_loops", []))
    elif config.rerun is not None:
        loop_choice.keep_to(read_results(Path(config.rerun)).get("time_loops", []))


def check_repeated_text(config: Config, corpus: Corpus) -> None:
    """Refuses to repeat a run whose text has changed. A `data.path` that the user has given is taken as meant."""
    if config.rerun is None or config.resume is not None or config.allow_changes:
        return
    original = Path(config.rerun)
    results = read_results(original)
    saved = saved_data(original)
    if (config.data.name, config.data.path) != (saved.name, saved.path):
        return
    is_read_alike = config.data == saved and "init_from" not in config.given_keys
    then, now = ("token_hashes", corpus.token_hashes) if is_read_alike else ("data_hashes", corpus.file_hashes)
    has_other_words = is_read_alike and results.get("vocabulary_hash") not in (None, corpus.vocabulary.digest())
    if has_other_words or results.get(then, now) != now:
        raise UserError(f"the text at {config.data.path} has changed since {original} was trained; add {ALLOW_CHANGES}")
