"""What a run tells its folder: results.json and the log."""

import contextlib
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lm.cluster.signals import Interrupted
from lm.launch.budget.open_keys import advice_to_repeat
from lm.model import Architecture
from lm.model.layers import RECURRENT
from lm.rnn.backends import loop_choice
from lm.runs.folder import RunFolder, log
from lm.runs.results import saved_position
from lm.runs.settings import Settings
from lm.system import hardware
from lm.system.errors import explain
from lm.training import LanguageModelModule
from lm.training.guard import Diverged


@contextlib.contextmanager
def recording(folder: RunFolder, settings: Settings, module: LanguageModelModule) -> Iterator[None]:
    """Opens the run's record, and gives it its status if the run ends early."""
    with folder.started(settings):
        try:
            yield
        except (Interrupted, KeyboardInterrupt):
            folder.report(status="interrupted")
            log.info(f"Interrupted at step {module.progress.step}. Continue with resume={folder.path}")
            raise
        except BaseException as error:
            report_failure(folder, module, error)
            raise


def report_failure(folder: RunFolder, module: LanguageModelModule, error: BaseException) -> None:
    reached: dict[str, Any] = {"seconds": module.ledger.seconds}
    if module.progress.step > folder.results["steps"]:
        reached |= module.results | {"saved_at": saved_position(folder.results), "curve": module.progress.curve}
        reached |= {"steps": module.progress.step, "epochs": round(module.ledger.epochs_done, 4)}
    message = explain(error) or repr(error)
    with contextlib.suppress(OSError):  # a full disk must not hide the first error
        folder.report(status="failed", error=message, diverged=isinstance(error, Diverged), **reached)
        log.error("Failed", exc_info=error)


def report_start(folder: RunFolder, module: LanguageModelModule, device: torch.device, notes: list[str]) -> None:
    config = module.config
    machine = hardware.describe(device)
    folder.report(
        backend=config.backend,
        device=device.type,
        hardware=machine,
        threads=hardware.thread_count(),
        precision=config.trainer.precision_name,
        train_ppl_is_estimate=module.objective.sampler is not None,
    )
    for line in module.corpus.summary() + notes:
        log.info(line)
    model = f"{config.model.name}: {module.results['parameters']:,} parameters"
    log.info(f"{model}, backend {config.backend}, precision {config.trainer.precision_name}, {machine}")
    if config.minutes is not None and config.resume is None:
        log.info(advice_to_repeat(config))
    log.info(f"{'Resuming' if config.resume else 'Writing to'} {folder.path}")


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
    blocks = " in blocks" if shape.has_blocks else ""
    tied = "tied " if shape.tied else ""
    return f"an embedding of {shape.input_width}, {layers}{blocks}, and a {tied}{shape.head} head"


def report_progress(folder: RunFolder, module: LanguageModelModule, **figures: Any) -> None:
    progress = module.progress
    current: dict[str, Any] = {
        "steps": progress.step,
        "epochs": round(module.ledger.epochs_done, 4),
        "seconds": module.ledger.seconds,
        "train_ppl": module.train_ppl,
        "curve": progress.curve,
    }
    if loop_choice.choices():
        current["time_loops"] = loop_choice.choices()
    if progress.curve and not folder.model.exists():  # once there is a model, the figure is that model's
        current["valid_ppl"] = progress.curve[-1]["valid_ppl"]
    results: dict[str, Any] = module.results | current | figures
    for split, measure in module.corpus.measures.items():
        ppl = (folder.results | results).get(f"{split}_ppl")
        results[f"{split}_bits_per_byte"] = None if ppl is None else measure.bits_per_byte(ppl)
        if measure.characters:
            results[f"{split}_bits_per_character"] = None if ppl is None else measure.bits_per_character(ppl)
    folder.report(**results)
