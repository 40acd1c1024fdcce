"""Builds the record in results.json that identifies a run's experiment and says how its metrics were measured.

The record's `settings` are the values that the run really used, by dotted key. They leave out keys that affect only
what is shown or stored. They add hashes of the tokens, the initial weights and the user's code.

`experiment` is a digest of the entries that affect training. Two different experiments therefore always differ in a key
that a table can show.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from lm.runs.figures import further_figures, size_of
from lm.runs.key_table import role_of
from lm.runs.migrations.settings import BEFORE_THE_KEY
from lm.runs.monitor import MONITORED, Monitor
from lm.runs.settings import Settings, flatten, for_tables, key_of, preset
from lm.system.digests import short_hash
from lm.system.errors import UserError
from lm.system.fields import Role

Flat = dict[str, Any]  # by dotted key

# These keys of the record are not settings.
TEXT = "text_hash"
FIRST_WEIGHTS = "init_from_hash"
MONITORED_TEXT = "monitored_text_hash"  # the hash of the `data.also` text that `monitor` is measured on
CODE = "code."  # a prefix, which is followed by an import path
CHANGES = "changed_on_resuming"
OVERLAP = "also_in_train"  # Only runs with `init_from` have this key. It is not part of the digest.

_DIGITS = 16
PLACES_OF_DROPOUT = ("model.input_dropout", "model.hidden_dropout", "model.output_dropout")
_OFF_IF_ZERO = ("trainer.fast_dev_run", "trainer.overfit_batches", "trainer.min_epochs", "trainer.min_steps")
_SHARES_OF_AN_EPOCH = ("trainer.limit_train_batches", "trainer.limit_val_batches", "trainer.val_check_interval")


def comparable(settings: Settings) -> Flat:
    """Returns the settings that can tell runs apart. The launcher later adds the callbacks that affect training."""
    flat = for_tables({key: value for key, value in settings.items() if key not in ("callbacks", "rerun")})
    return {key: value for key, value in flat.items() if role_of(key) != Role.SHOWN}


# The value that each key implicitly had before it existed. The digest omits these, so a new key changes no digest.
FORMER_VALUES = comparable(BEFORE_THE_KEY)


def is_callback_object(key: str) -> bool:
    """Returns whether the key holds the hash of a callback object that was passed to `lm.fit`."""
    return key.startswith("callbacks.") and key.count(".") == 1


def own_keys(settings: Flat, commands: Collection[Collection[str]]) -> list[str]:
    """Returns the keys that the user gave, and the `model.` keys whose values differ from the run's preset."""
    try:
        of_preset = flatten(preset(settings.get("model.name")), "model.")
    except UserError:
        of_preset = {}
    given = {key_of(override) for command in commands for override in command}
    of_model = [key for key in settings | of_preset if key.startswith("model.")]
    departures = {key for key in of_model if key not in of_preset or of_preset[key] != settings.get(key)}
    return sorted(departures | (given & settings.keys()))


def record(settings: Flat, results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the experiment's entries for results.json. The digest is None until the run has read its text."""
    if "token_hashes" not in results:
        return {"experiment": None, "measured": {}, "settings": settings}
    used = settings | {TEXT: short_hash([results["token_hashes"], results.get("vocabulary_hash")])}
    used["trainer.max_steps"] = _step_limit(used, results)
    if changes := results.get(CHANGES):
        used[CHANGES] = "; ".join(map(_change_as_text, changes))
    measured = _measured("valid", settings, results) | _measured("test", settings, results)
    measured |= _measured_further(measured, settings, results)
    if (text := results.get("further_hashes", {}).get(Monitor.of(settings).text)) is not None:
        used[MONITORED_TEXT] = text[:8]
    digest = _digest(used, results)
    if FIRST_WEIGHTS in used and results.get("overlap"):
        used[OVERLAP] = overlap_as_text(results["overlap"])
    return {"experiment": digest, "measured": measured, "settings": used}


def overlap_as_text(overlap: Mapping[str, float | None]) -> str:
    if None in overlap.values():
        return "unknown"
    return ", ".join(f"{share:.0%} of {split}" for split, share in overlap.items())


def learnt_from(settings: Flat) -> Flat:
    """Returns the settings that affect training, normalised so that equivalent settings compare equal."""
    learnt = {key: value for key, value in settings.items() if role_of(key) in (Role.LEARNT, Role.SHOWN)}
    if (learnt.get("trainer.max_epochs") or -1) > 0:
        learnt["model.epochs"] = learnt["trainer.max_epochs"]
        learnt["trainer.max_epochs"] = None
    learnt["model.embedding_size"] = learnt.get("model.embedding_size") or learnt.get("model.hidden_size")
    dropout = learnt.pop("model.dropout", None)
    learnt |= {key: dropout for key in PLACES_OF_DROPOUT if learnt.get(key) is None}
    # The float 1.0 means a whole epoch, but the integer 1 means one window.
    learnt |= {key: None for key in _SHARES_OF_AN_EPOCH if repr(learnt.get(key)) == "1.0"}
    learnt |= {key: learnt.get(key) or None for key in _OFF_IF_ZERO}
    monitor = Monitor.of(learnt)
    learnt["monitor_mode"] = None if monitor.mode == Monitor(monitor.tag).mode else monitor.mode
    if learnt.get("data.context") == "line":
        learnt |= dict.fromkeys(["model.bptt", "model.rotate", "model.vary_bptt"])
    learnt["tf32"] = learnt.get("tf32") and settings.get("trainer.accelerator") == "cuda"
    return learnt


def _digest(used: Flat, results: Mapping[str, Any]) -> str:
    learnt = learnt_from(used)
    if _tokens_read("valid", used, results) == "all":
        learnt["trainer.limit_val_batches"] = None
    if _is_beyond_an_epoch(learnt.get("trainer.limit_train_batches"), used, results):
        learnt["trainer.limit_train_batches"] = None
    callbacks: defaultdict[str, Flat] = defaultdict(dict)
    for key in [key for key in learnt if key.startswith("callbacks.")]:
        name, _, argument = key.removeprefix("callbacks.").partition(".")
        callbacks[name][argument] = learnt.pop(key)
    unlike_before = {key: value for key, value in learnt.items() if value != FORMER_VALUES.get(key)}
    return short_hash([unlike_before, sorted(map(short_hash, callbacks.values()))], _DIGITS)


def _is_beyond_an_epoch(windows: object, settings: Flat, results: Mapping[str, Any]) -> bool:
    """Returns whether a limit of `windows` clearly exceeds an epoch. An epoch's length is known only roughly."""
    if not isinstance(windows, int) or not results.get("epochs"):
        return False
    steps_in_an_epoch = results["steps"] / results["epochs"]
    return bool(1.1 * steps_in_an_epoch < windows // settings["trainer.accumulate_grad_batches"])


def _step_limit(settings: Flat, results: Mapping[str, Any]) -> int | None:
    """Returns the step limit that is equivalent to the run's limits, or None if it finished all its epochs."""
    given = max(settings.get("trainer.max_steps") or 0, 0) or None
    epochs = settings.get("trainer.max_epochs") or settings.get("model.epochs") or -1
    if results["status"] != "finished" or not results["epochs"]:
        return given
    has_passed_a_limit = 0 < epochs < results["epochs"] or (given is not None and given < results["steps"])
    limit = results["steps"] if results.get("timed_out") or has_passed_a_limit else given
    # This is the step at which the run would have finished all its epochs.
    last_step = epochs * results["steps"] / results["epochs"]
    return None if limit is None or (0 < round(last_step) <= limit and results["epochs"] <= epochs) else int(limit)


def _change_as_text(change: Mapping[str, Any]) -> str:
    when = "at first" if change["until_step"] is None else f"until step {change['until_step']}"
    return f"{change['key']}={change['was']} {when}"


def _tokens_read(split: str, settings: Flat, results: Mapping[str, Any]) -> int | str | None:
    """Returns how many of a held-out split's tokens the run reads, or "all", or None if that is not known yet."""
    read = results.get(f"{split}_tokens")
    limit = settings.get("trainer.limit_val_batches" if split == "valid" else "trainer.limit_test_batches")
    whole = size_of(results, split)
    if read is None and limit == 0:
        return 0
    if read is None or whole is None:
        return "all" if limit is None else read
    return "all" if read == whole else int(read)


def _measured(split: str, settings: Flat, results: Mapping[str, Any]) -> dict[str, str]:
    """Returns a hash for each of a split's figures. Two figures compare only if their hashes are equal."""
    read = _tokens_read(split, settings, results)
    if read is None:
        return {}
    hashes = {
        f"{split}_ppl": short_hash(
            [results.get("vocabulary_hash"), results["token_hashes"].get(split), read, *_way(settings)]
        )
    }
    if measure := results.get("measures", {}).get(split):
        part = "all" if read == "all" else [read, measure["tokens"]]
        hashes[f"{split}_bits_per_byte"] = short_hash([measure["hash"], results.get("spelling"), part, *_way(settings)])
    return hashes


def _way(settings: Flat) -> list[str]:
    """Returns the hash input that marks a text read line by line. It is empty for a text read as one stream."""
    return ["line"] if settings.get("data.context") == "line" else []


def _measured_further(of_splits: Mapping[str, str], settings: Flat, results: Mapping[str, Any]) -> dict[str, str]:
    """Returns the measurement hashes of the `further_figures`, and of the monitored metric if it is not the default."""
    of_texts = {split: of_splits.get(f"{split}_ppl") for split in ("valid", "test")}
    for name, tokens in results.get("further_hashes", {}).items():
        of_texts[name] = short_hash([results.get("vocabulary_hash"), tokens, *_way(settings)])
    hashes = {name: of_texts[name.rpartition("_")[0]] for name in further_figures(results)}
    monitor = Monitor.of(settings)
    if not monitor.is_default:
        hashes[MONITORED] = short_hash([monitor.tag, monitor.mode, of_texts.get(monitor.text) or of_texts["valid"]])
    return {name: digest for name, digest in hashes.items() if digest is not None}
