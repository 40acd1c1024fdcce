"""Records what made a run, and holds a repeated run to the text of the original."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lm.data.corpus import Corpus
from lm.rnn.backends import loop_choice
from lm.runs import model_folder, provenance
from lm.runs.folder import RunFolder
from lm.runs.results import read_results
from lm.runs.settings import SPEED_KEYS, learning_settings, saved_settings
from lm.settings import own_code
from lm.settings.arguments import key_of
from lm.settings.rerunning import WAY_ROUND
from lm.system import credentials
from lm.system.errors import UserError
from lm.training import Config

# Changing these on resuming only moves the place at which a run stops, or the way to its text.
_HARMLESS = ("trainer.max_steps", "trainer.max_time", "trainer.limit_test_batches", "data.path")
_LENGTHS = ("trainer.max_epochs", "model.epochs")


def record(config: Config, folder: RunFolder, overrides: Sequence[str]) -> None:
    """Adds this command to the run's results, and writes its source/. Call it before config.yaml is rewritten."""
    settings = config.as_settings()
    paths = own_code.import_paths(settings)
    has_begun = folder.results["steps"] > 0 or (folder.checkpoints / "last.ckpt").exists()
    command = list(map(credentials.without_passwords, overrides))  # a sweep's values come as they were typed
    folder.results["commands"] = [*folder.results.get("commands", []), command]
    if not has_begun:
        first_weights = config.init_from and model_folder.locate(config.init_from) / model_folder.WEIGHTS
        provenance.write(folder.path, paths, first_weights or None)
        return

    changed = _changed_keys(config, folder.path)
    if config.allow_changes and (files := provenance.changes(folder.path, paths)):
        changed += [f"version of {change.module}" for change in files]
        earlier = folder.path / f"{provenance.FOLDER}-until-step-{folder.results['steps']}"
        if not earlier.exists():
            (folder.path / provenance.FOLDER).rename(earlier)
        provenance.write(folder.path, paths, None)
    if changed:
        folder.results["changed_on_resuming"] = [*folder.results.get("changed_on_resuming", []), *changed]


def _changed_keys(config: Config, run: Path) -> list[str]:
    """Returns the keys with which a resumed run leaves the course that an unbroken run of its settings would take."""
    before = learning_settings(saved_settings(run))
    now = learning_settings(config.as_settings())
    harmless = [*_HARMLESS, *([] if config.model.schedule in ("linear", "cosine") else _LENGTHS)]
    keys = dict.fromkeys([*before, *now, *SPEED_KEYS])
    return [key for key in keys if before.get(key) != now.get(key) and key not in harmless]


def keep_to_time_loops(config: Config, folder: RunFolder) -> None:
    """Has a GPU use the time loops of the run that is resumed or repeated, since they round differently."""
    if config.resume is not None:
        loop_choice.keep_to(folder.results.get("time_loops", []))
    elif config.rerun is not None:
        loop_choice.keep_to(read_results(Path(config.rerun)).get("time_loops", []))


def check_repeated_text(config: Config, corpus: Corpus, overrides: Sequence[str]) -> None:
    """Refuses to repeat a run whose text has changed. A `data.path` that the user has given is taken as meant."""
    if config.rerun is None or config.resume is not None or config.allow_changes:
        return
    original = Path(config.rerun)
    saved = saved_settings(original)
    data = dataclasses.asdict(config.data)
    if any(data[key] != saved["data"][key] for key in ("path", "name")):
        return
    results = read_results(original)
    is_read_alike = data == saved["data"] and "init_from" not in map(key_of, overrides)
    then, now = ("token_hashes", corpus.token_hashes) if is_read_alike else ("data_hashes", corpus.file_hashes)
    has_other_words = is_read_alike and results.get("vocabulary_hash") not in (None, corpus.vocabulary.digest())
    if has_other_words or results.get(then, now) != now:
        raise UserError(f"the text at {config.data.path} has changed since {original} was trained; add {WAY_ROUND}")
