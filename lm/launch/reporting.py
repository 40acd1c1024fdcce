"""What a run tells its folder: results.json and the log."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lm.cluster.signals import Interrupted
from lm.data.vocabulary import Vocabulary
from lm.launch.budget.open_keys import advice_to_repeat
from lm.rnn.backends import loop_choice
from lm.runs.folder import RunFolder, log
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
            report_failure(folder, error)
            raise


def report_failure(folder: RunFolder, error: BaseException) -> None:
    with contextlib.suppress(OSError):  # a full disk must not hide the first error
        folder.report(status="failed", error=explain(error) or repr(error), diverged=isinstance(error, Diverged))
        log.error("Failed", exc_info=error)


def report_start(folder: RunFolder, module: LanguageModelModule, device: torch.device, notes: list[str]) -> None:
    config = module.config
    if config.init_from:  # for a checkpoint of format 1, which holds no vocabulary
        Vocabulary(module.corpus.vocabulary.words).save(folder.checkpoints / "vocab.txt")
    machine = hardware.describe(device)
    folder.report(
        backend=config.backend,
        device=device.type,
        hardware=machine,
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
