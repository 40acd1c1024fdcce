"""Upgrades the checkpoints that older releases saved."""

from pathlib import Path
from typing import Any

from lm.data.vocabulary import Vocabulary
from lm.runs.migrations.settings import Plain, run_settings
from lm.runs.settings import saved_settings
from lm.system.errors import UserError


def checkpoint_entries(checkpoint: Plain, path: Path | None) -> Plain:
    """Returns the upgraded entries that a checkpoint has under "wordlm". `path` is its file, if that is known."""
    saved = checkpoint["wordlm"]
    version = int(saved["format_version"])
    upgraded = dict(saved)
    if version == 1:
        # In format 1 each step was one window, and only the run folder held the settings and the vocabulary.
        progress = saved["progress"]
        upgraded["progress"] = progress | {"total_windows": progress["step"], "training_seconds": progress["seconds"]}
        upgraded |= dict.fromkeys(["accumulated", "config", "words", "counts", "trained"])
        if path is not None:
            upgraded |= _left_to_the_run(path)
    if version <= 2:
        upgraded["vocabulary_extras"] = {}
    if version <= 4:
        has_two_stacks = any(name.startswith("model.last_rnn.") for name in checkpoint["state_dict"])
        upgraded["state"] = _state_by_layer(saved["state"], stacks=2 if has_two_stacks else 1)
    if upgraded["config"] is not None:
        upgraded["config"] = run_settings(upgraded["config"])
    # These formats measured the overlap without the `init_from` model's training text.
    if version <= 5 and (upgraded["config"] or {}).get("init_from"):
        upgraded["results"] = saved["results"] | {"overlap": {"valid": None, "test": None}}
    if version <= 6:
        upgraded = _with_monitor(upgraded)
    return upgraded


def _with_monitor(saved: Plain) -> Plain:
    """Upgrades the entries of a run that could monitor only its validation perplexity, and counted every token."""
    upgraded = dict(saved)
    valid_ppl = upgraded.pop("valid_ppl")
    upgraded["figures"] = None if valid_ppl is None else {"valid_ppl": valid_ppl, "monitored": valid_ppl}
    upgraded["progress"] = {key.replace("valid_ppl", "monitored"): value for key, value in saved["progress"].items()}
    if saved["accumulated"] is not None:
        upgraded["accumulated"] = saved["accumulated"] | {"counted": saved["accumulated"]["tokens"]}
    return upgraded


def _left_to_the_run(path: Path) -> Plain:
    """Reads the settings and the vocabulary of a format 1 checkpoint from its run folder."""
    run = path.absolute().parent.parent
    if not (run / "config.yaml").is_file():
        raise UserError(f"{path} is of format 1, which holds no settings or vocabulary; load it from within its run")
    entries: Plain = {"config": saved_settings(run)}
    for file in (run / "model" / "vocab.txt", run / "checkpoints" / "vocab.txt"):
        if file.is_file():
            entries["words"] = "\n".join(Vocabulary.load(file).words)
    return entries


def _state_by_layer(state: list[Any], stacks: int) -> list[Any]:
    """Splits an old state, with tensors of [layers, batch, width] for each stack, into tensors for each layer."""
    kinds = max(1, len(state) // stacks)
    by_stack = [state[first : first + kinds] for first in range(0, len(state), kinds)]
    return [part for stack in by_stack for layer in zip(*stack, strict=True) for part in layer]
