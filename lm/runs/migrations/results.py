"""Upgrades the results.json of an older release, using the other files in the run's folder."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from lm.data.text_measure import TextMeasure
from lm.runs import experiment, provenance
from lm.runs.experiment import Flat
from lm.runs.figures import is_blown_up
from lm.runs.key_table import role_of
from lm.runs.migrations.settings import Plain
from lm.runs.settings import flatten, saved_settings
from lm.system.digests import short_hash
from lm.system.fields import Role

FORMER_ROW = "running"  # the folder in tensorboard/ where 0.2 kept a second row of HParams
# The callbacks of wordlm and Lightning that do not affect training. Old runs did not record this for other callbacks.
_WATCHERS = {
    *("Throughput", "Perplexity", "GradNorm", "Dashboard", "Sample", "Progress", "Histograms", "Projector", "Trace"),
    *("DeviceStatsMonitor", "LearningRateMonitor", "ModelCheckpoint", "ModelSummary", "RichModelSummary"),
    *("RichProgressBar", "TQDMProgressBar"),
}
_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def first_format(saved: Plain, run: Path) -> Plain:
    """Upgrades results of format 1."""
    config = saved_settings(run)
    settings = experiment.comparable(config)
    results = dict(saved)
    if "token_hashes" in results:  # A run without them was refused, so its settings may be invalid.
        settings |= _as_used(settings, results) | _callbacks(config) | _hashes(config, run)
        results |= _unrecorded(settings, results, has_model=(run / "model").exists())
    if results["status"] != "running" and is_blown_up(results.get("valid_ppl"), results.get("vocab_size")):
        results["diverged"] = True  # Release 0.2 did not stop a run whose perplexity had blown up.
    results["own_keys"] = experiment.own_keys(settings, results.get("commands", []))
    return results | experiment.record(settings, results)


def with_todays_keys(results: Plain) -> Plain:
    """Adds the settings that are newer than the run, and upgrades the curve points that release 0.1 wrote.

    Such a point has no token count, and its seconds include the start-up. A resumed run still has these points.
    """
    settings = dict(results["settings"])
    if settings:
        settings |= {key: value for key, value in experiment.FORMER_VALUES.items() if key not in settings}
    curve = []
    for point in results.get("curve", []):
        if "tokens" not in point:
            tokens = point["step"] * settings["model.batch_size"] * settings["model.bptt"]
            point = point | {"tokens": tokens, "seconds": None}
        curve.append(point)
    return {"monitored": results.get("valid_ppl")} | results | {"settings": settings, "curve": curve}


def _as_used(settings: Flat, results: Plain) -> Flat:
    precision = str(results.get("precision") or settings["trainer.precision"])
    threads = re.search(r"(\d+) threads?$", results.get("hardware", ""))
    used: Flat = {
        "threads": results.get("threads") or (int(threads[1]) if threads else settings["threads"]),
        "trainer.accelerator": results.get("device") or settings["trainer.accelerator"],
        "trainer.precision": _PRECISIONS.get(precision, precision),
    }
    devices = settings["trainer.devices"]
    if isinstance(devices, list):
        used["trainer.devices"] = len(devices)
    elif devices in ("auto", -1) and results.get("device") == "cpu":
        used["trainer.devices"] = 1
    return used


def _callbacks(config: Plain) -> Flat:
    """Returns the settings of the callbacks that may have affected training."""
    kept = {}
    for name, callback in (config.get("callbacks") or {}).items():
        target = str(callback.get("_target_")) if isinstance(callback, dict) else None
        if target is None or (target.startswith("lm.callbacks.early_stopping") and callback.get("patience") is None):
            continue
        if not (target.startswith(("lm.", "pytorch_lightning.")) and target.rpartition(".")[2] in _WATCHERS):
            kept[name] = callback
    return flatten(kept, "callbacks.")


def _hashes(config: Plain, run: Path) -> Flat:
    record = provenance.read(run)
    hashes: Flat = {}
    if config["init_from"] is not None:  # A run of 0.2 recorded only the path.
        first_weights = None if record is None else record.first_weights
        hashes[experiment.FIRST_WEIGHTS] = (first_weights or short_hash(config["init_from"]))[:8]
        # A current run may keep its initial weights as the best. An old run never validated them.
        if config["model"]["keep"] == "best":
            hashes[experiment.FIRST_WEIGHTS] += "-unvalidated"
    code = {} if record is None else provenance.saved_code_hashes(run, record)
    equations = config["model"].get("cell_equations")
    if equations is not None and not equations["vectors"]:
        code.pop(config["model"]["cell"], None)
    return hashes | {experiment.CODE + path: digest for path, digest in code.items()}


def _seconds_in(settings: Flat) -> float:
    """Returns the length of `trainer.max_time`, or 0 if there is none."""
    limit = settings.get("trainer.max_time") or 0
    units = {key.rpartition(".")[2]: count for key, count in settings.items() if key.startswith("trainer.max_time.")}
    if isinstance(limit, str):
        units = dict(zip(("seconds", "minutes", "hours", "days"), map(int, reversed(limit.split(":"))), strict=False))
    return timedelta(**units).total_seconds() if units else float(limit)


def _unrecorded(settings: Flat, results: Plain, has_model: bool) -> dict[str, Any]:
    """Derives the results that format 1 did not record."""
    added: dict[str, Any] = {}
    if settings["init_from"] is not None:  # Format 1 measured the overlap without the `init_from` model's text.
        added["overlap"] = {"valid": None, "test": None}
    if "spelling" not in results:  # Release 0.2 also trained its spelling model on words outside the vocabulary.
        left_words_out = settings["data.min_count"] != 1 or settings["data.max_vocab"] or settings["init_from"]
        has_spelled = any(measure["spelled"] for measure in results.get("measures", {}).values())
        added["spelling"] = "all words" if left_words_out and has_spelled else "vocabulary"
    if _seconds_in(settings) and results["status"] == "finished":
        added["timed_out"] = results["seconds"] >= _seconds_in(settings)
    # Such a run recorded its last perplexity, not its best.
    if settings["model.keep"] == "best" and results.get("curve") and not has_model:
        added["valid_ppl"] = min(point["valid_ppl"] for point in results["curve"])
        if "valid" in results.get("measures", {}):
            added["valid_bits_per_byte"] = TextMeasure(**results["measures"]["valid"]).bits_per_byte(added["valid_ppl"])
    unknown = f"unknown-{short_hash([results.get('commands'), results.get('seconds')])}"
    changed = [key for key in results.get(experiment.CHANGES, []) if role_of(key) == Role.LEARNT]
    added[experiment.CHANGES] = [{"key": key, "was": unknown, "until_step": None} for key in changed]
    return added
