"""What a run tells its folder: results.json and the log."""

import contextlib
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lm.cluster.signals import Interrupted, Pruned
from lm.launch.budget.open_keys import advice_to_repeat
from lm.model import Architecture
from lm.model.layers import RECURRENT
from lm.rnn.backends import loop_choice
from lm.runs.folder import RunFolder, log
from lm.runs.monitor import MONITORED
from lm.runs.results import saved_position
from lm.system import hardware
from lm.system.errors import explain
from lm.training import LanguageModelModule
from lm.training.guard import Diverged


@contextlib.contextmanager
def recording(folder: RunFolder, module: LanguageModelModule) -> Iterator[None]:
    """Opens the run's record, and gives it its status if the run ends early."""
    with folder.started(module.config.as_settings()):
        try:
            yield
        except (Interrupted, KeyboardInterrupt):
            folder.report(status="interrupted")
            log.info(f"Interrupted at step {module.progress.step}. Continue with resume={folder.path}")
            raise
        except Pruned:
            folder.report(status="pruned", **_reached(folder, module))
            log.info(f"Pruned at step {module.progress.step}, since other trials were ahead")
            raise
        except BaseException as error:
            report_failure(folder, module, error)
            raise


def _reached(folder: RunFolder, module: LanguageModelModule) -> dict[str, Any]:
    """Returns how far a run has come, which may be beyond its last checkpoint."""
    reached: dict[str, Any] = {"seconds": module.seconds}
    if module.progress.step > folder.results["steps"]:
        reached |= module.results | {"saved_at": saved_position(folder.results), "curve": module.progress.curve}
        reached |= {"steps": module.progress.step, "epochs": round(module.ledger.epochs_done, 4)}
    return reached


def report_failure(folder: RunFolder, module: LanguageModelModule, error: BaseException) -> None:
    reached = _reached(folder, module)
    message = explain(error) or repr(error)
    with contextlib.suppress(OSError):  # a full disk must not hide the first error
        folder.report(status="failed", error=message, diverged=isinstance(error, Diverged), **reached)
        log.error("Failed", exc_info=error)


def report_start(folder: RunFolder, module: LanguageModelModule, device: torch.device, notes: list[str]) -> None:
    config = module.config
    machine = hardware.describe(device)
    folder.results |= module.results
    folder.report(
        backend=config.backend,
        device=device.type,
        hardware=machine,
        threads=hardware.thread_count(),
        precision=config.trainer.precision_name,
    )
    for line in module.corpus.summary() + notes:
        log.info(line)
    model = f"{config.model.name}: {module.results['parameters']:,} parameters"
    log.info(f"{model}, backend {config.backend}, precision {config.trainer.precision_name}, {machine}")
    if config.minutes is not None and config.resume is None:
        log.info(advice_to_repeat(config))
    log.info(f"{'Resuming' if config.resume else 'Writing to'} {folder.path}")


def report_test(folder: RunFolder, module: LanguageModelModule) -> None:
    results = folder.results
    size = (
        f" over {results['test_tokens']:,} {'answers' if results['answers'] else 'tokens'}"
        if results["test_tokens"]
        else ""
    )
    accuracy = f" and accuracy {results['test_accuracy']:.2%}" if "test_accuracy" in results else ""
    log.info(f"Test perplexity {results['test_ppl']:.2f}{accuracy}{size}, after {module.seconds:.0f} s")
    if (bits := results.get("test_bits_per_character")) is not None:
        log.info(f"That is {bits:.3f} bits per character")
    elif (bits := results.get("test_bits_per_byte")) is not None and not module.config.data.is_published:
        unknown = module.corpus.unknown_rates()["test"]
        log.info(f"That is {bits:.3f} bits per byte, with unknown words ({unknown:.1%} of the tokens) spelled out")


def report_end(folder: RunFolder, module: LanguageModelModule) -> None:
    """Says what the model is and where, and what can be done with it next."""
    config = module.config
    if config.minutes is not None and config.model.cuts:
        log.info(advice_to_repeat(config))
    log.info(f"The model is in {folder.model}: {_shape_of(config.model)}; {module.results['parameters']:,} parameters")
    program = "wordlm" if Path(sys.argv[0]).stem == "wordlm" else "python -m lm"
    run = shlex.quote(str(folder.path))
    modules = dict.fromkeys(path.rpartition(".")[0] for path in config.model.imported_paths)
    imports = "".join(f" --import {name}" for name in modules)
    log.info(f"Try it with: {program} generate {run}{imports}")
    if config.trainer.logger and config.logger.get("tensorboard"):
        log.info(f"See its curves with: {program} board {run}")


def _shape_of(shape: Architecture) -> str:
    names = [f"{shape.cell} of {shape.hidden_size}" if name == RECURRENT else name for name in shape.layer_names]
    layers = " and ".join(f"{count} x {name}" for name, count in Counter(names).items())
    blocks = " in blocks" if shape.block == "prenorm" else ""
    tied = "tied " if shape.tied else ""
    return f"an embedding of {shape.input_width}, {layers}{blocks}, and a {tied}{shape.head} head"


def report_progress(folder: RunFolder, module: LanguageModelModule, **figures: Any) -> None:
    progress = module.progress
    current: dict[str, Any] = {
        "steps": progress.step,
        "epochs": round(module.ledger.epochs_done, 4),
        "seconds": module.seconds,
        "train_ppl": module.train_ppl,
        "curve": progress.curve,
    }
    if loop_choice.choices():
        current["time_loops"] = loop_choice.choices()
    if progress.curve and not folder.model.exists():
        current |= _figures_to_be_saved(module)
    results: dict[str, Any] = module.results | current | figures
    for split, measure in module.corpus.measures.items():
        ppl = (folder.results | results).get(f"{split}_ppl")
        results[f"{split}_bits_per_byte"] = None if ppl is None else measure.bits_per_byte(ppl)
        if measure.characters:
            results[f"{split}_bits_per_character"] = None if ppl is None else measure.bits_per_character(ppl)
    folder.report(**results)


def _figures_to_be_saved(module: LanguageModelModule) -> dict[str, float | None]:
    """Returns the figures of the weights that the run would save if it ended now."""
    monitor = module.config.monitored
    best = module.progress.best_monitored
    name = "valid_ppl" if monitor.is_default else MONITORED
    points = module.progress.curve
    point = points[-1]
    if module.recipe.keep == "best" and best is not None and monitor.cost(best) < monitor.cost(point.get(name)):
        point = next((point for point in points if point.get(name) == best), {name: best})
    figures = {key: value for key, value in point.items() if key not in ("step", "tokens", "seconds")}
    return {**figures, MONITORED: point.get(name)}
