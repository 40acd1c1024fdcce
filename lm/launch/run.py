"""Assembles one run, trains it, tests it and saves the model."""

import contextlib
import gc
import itertools
import logging
import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lm.data.batches import EVALUATION_TOKENS, unbroken_windows
from lm.kernels import buffers, library
from lm.launch import processes
from lm.launch.checkpoint_io import AtomicCheckpointIO
from lm.launch.pacing import Interrupted, Pacing, Saving
from lm.launch.prepare import Prepared, prepare
from lm.launch.trainer_options import TrainerOptions, parse_trainer, portion
from lm.model.perplexity import perplexity, total_loss
from lm.runs import model_folder
from lm.runs.checkpoints import read_checkpoint
from lm.runs.folder import RunFolder, log
from lm.system import hardware, schema
from lm.system.errors import UserError, explain
from lm.training.config import Config
from lm.training.module import Training


def train(
    settings: dict[str, Any], path: Path, started: float | None = None, callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Runs the resolved `settings` in the folder `path`, and returns what results.json holds."""
    started = time.monotonic() if started is None else started
    config = schema.parse(Config, settings)
    options, passed_on = parse_trainer(config.trainer)
    processes.check_cluster(options)
    folder, rank = RunFolder(path), processes.rank(options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_process_settings(config, options))
        if rank == 0:
            stack.enter_context(folder.locked(resuming=config.resume is not None))
        prepared = prepare(config, options, folder, _device(options, rank))
        module = Training(config, options, prepared.corpus, prepared.model, started)
        module.results = _fixed_results(module)
        pacing = Pacing(module)
        saving = Saving(module, pacing, folder.checkpoints, lambda: _report(folder, module) if rank == 0 else None)
        stack.callback(pacing.restore_signals)
        if rank == 0:
            stack.enter_context(_recording(folder, module, settings, prepared))
        with processes.companions(options, settings, path):
            trainer = _trainer(module, folder, prepared, [pacing, *prepared.callbacks, *callbacks, saving], passed_on)
            resumed = None if prepared.checkpoint is None else folder.checkpoints / "last.ckpt"
            prepared.checkpoint = None
            trainer.fit(module, ckpt_path=resumed)
        pacing.restore_signals()
        if rank == 0:
            _finish(folder, module, trainer)
    return folder.results


def _device(options: TrainerOptions, rank: int) -> torch.device:
    if options.device_type == "cpu":
        return torch.device("cpu")
    local = rank % options.processes
    device = torch.device("cuda", options.devices[local] if isinstance(options.devices, list) else local)
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def _process_settings(config: Config, options: TrainerOptions) -> Iterator[None]:
    """Sets the thread count and keeps Lightning's chatter off the screen, for one run."""
    threads = torch.get_num_threads()
    # torchrun has divided the cores already.
    sharing = 1 if "LOCAL_WORLD_SIZE" in os.environ else options.processes
    torch.set_num_threads(config.threads or max(1, library.thread_count() // sharing))
    for name in ("pytorch_lightning", "lightning_fabric", "pytorch_lightning.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("pytorch_lightning.profilers").setLevel(logging.INFO)  # trainer.profiler's report
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning_fabric)\..*")
            warnings.filterwarnings("ignore", ".*LeafSpec.*")
            yield
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)
        buffers.release()


def _outwait_event_files(folder: Path) -> None:
    """TensorBoard orders a run's files by the whole second in their names, so a new one needs a later second."""
    newest = max((int(path.name.split(".")[3]) for path in folder.glob("events.out.tfevents.*")), default=0)
    time.sleep(min(max(newest + 1 - time.time(), 0), 1))


def _trainer(
    module: Training, folder: RunFolder, prepared: Prepared, callbacks: list[Any], rest: dict[str, Any]
) -> Trainer:
    options = module.options
    progress = prepared.checkpoint["wordlm"]["progress"] if prepared.checkpoint else {"step": 0, "epoch": 0}
    # With nothing left to train, Lightning still restores the checkpoint, and the model is saved again.
    spent = 0 < (options.max_steps or -1) <= progress["step"]
    epochs = progress["epoch"] if spent else -1 if options.max_epochs == -1 else max(module.epochs, progress["epoch"])
    if epochs == progress["epoch"]:
        log.info(f"The run has reached its limit; raise trainer.{'max_steps' if spent else 'max_epochs'} to train on")
    if not options.enable_progress_bar:
        callbacks = [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
    _outwait_event_files(folder.path / "tensorboard")
    # Purging drops what a killed process logged after its last checkpoint.
    logger = TensorBoardLogger(
        folder.path,
        "",
        "tensorboard",
        default_hp_metric=False,
        purge_step=progress["step"] + 1,
        flush_secs=5,
        max_queue=1000,
    )
    external = "LOCAL_WORLD_SIZE" in os.environ or (options.world_size > 1 and processes.started_by_slurm())
    plugins: list[Any] = [AtomicCheckpointIO(prepared.checkpoint), *([] if external else [LightningEnvironment()])]
    arguments: dict[str, Any] = {
        "accelerator": options.device_type,
        "devices": options.devices if isinstance(options.devices, list) else options.processes,
        "num_nodes": options.world_size // options.processes,
        "strategy": DDPStrategy(broadcast_buffers=False) if options.world_size > 1 else "auto",
        "precision": options.precision_name,
        "max_epochs": epochs,
        "limit_val_batches": 0 if options.limit_val_batches == 0 else None,
        "num_sanity_val_steps": options.num_sanity_val_steps,
        "log_every_n_steps": options.log_every_n_steps,
        "logger": options.logger and logger,
        "callbacks": callbacks,
        "plugins": plugins,
        "default_root_dir": folder.path,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "use_distributed_sampler": False,
        "inference_mode": False,
    }
    try:
        trainer = Trainer(**arguments | rest)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"Lightning refuses the trainer section: {error}") from error
    gc.freeze()  # or each full collection walks every object of the imported libraries
    return trainer


def _fixed_results(module: Training) -> dict[str, Any]:
    corpus = module.corpus
    return {
        "vocab_size": len(corpus.vocabulary),
        "parameters": sum(weight.numel() for weight in module.optimizer.weights),
        "unknown_rate": {split: corpus.unknown[split] / len(ids) for split, ids in corpus.ids.items()},
        "data_hashes": corpus.file_hashes,
        "token_hashes": corpus.token_hashes,
        "vocabulary_hash": corpus.vocabulary.digest(),
    }


def _report(folder: RunFolder, module: Training, **results: Any) -> None:
    progress = module.progress
    current = {
        "steps": progress.step,
        "epochs": progress.epoch + (progress.window and round(progress.window / module.windows, 4)),
        "seconds": module.seconds,
        "train_ppl": module.train_ppl,
        "train_ppl_is_estimate": module.objective.sampler is not None,
        "valid_ppl": progress.curve[-1]["valid_ppl"] if progress.curve else None,
        "curve": progress.curve,
    }
    folder.report(**module.results | current | results)


@contextlib.contextmanager
def _recording(folder: RunFolder, module: Training, settings: dict[str, Any], prepared: Prepared) -> Iterator[None]:
    """Opens the run's record, and gives it its status if the run ends early."""
    config, options = module.config, module.options
    with folder.started(settings):
        if config.init_from:
            prepared.corpus.vocabulary.save(folder.checkpoints / "vocab.txt")
        machine = hardware.describe(_device(options, 0))
        folder.report(
            backend=config.backend, device=options.device_type, hardware=machine, precision=options.precision_name
        )
        for line in prepared.corpus.summary() + prepared.notes:
            log.info(line)
        log.info(
            f"{config.model.name}: {module.results['parameters']:,} parameters, backend {config.backend}, {machine}"
        )
        log.info(f"{'Resuming' if config.resume else 'Writing to'} {folder.path}")
        try:
            yield
        except (Interrupted, KeyboardInterrupt):
            folder.report(status="interrupted")
            log.info(f"Interrupted at step {module.progress.step}. Continue with resume={folder.path}")
            raise
        except BaseException as error:
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                folder.report(status="failed", error=explain(error) or repr(error))
                log.error("Failed", exc_info=error)
            raise


def _finish(folder: RunFolder, module: Training, trainer: Trainer) -> None:
    """Saves and tests the weights that the recipe keeps."""
    model, options, best = module.model, module.options, folder.checkpoints / "best.ckpt"
    module.optimizer.swap_average()
    valid_ppl, lowest = module.valid_ppl, module.progress.best_valid_ppl
    if module.recipe.keep == "best" and lowest != valid_ppl and best.exists():
        weights = read_checkpoint(best)["state_dict"]
        model.load_state_dict({name.removeprefix("model."): weight for name, weight in weights.items()})
        valid_ppl = lowest
    model_folder.save(folder.model, model, module.corpus.vocabulary, module.config.data, module.corpus.token_hashes)

    results: dict[str, Any] = {"valid_ppl": valid_ppl}
    if options.limit_test_batches != 0:
        hardware.set_tf32(False)  # as `evaluate` has it
        ids, steps = module.corpus.ids["test"], EVALUATION_TOKENS
        count = portion(options.limit_test_batches, math.ceil(len(ids) / steps))
        windows = itertools.islice(unbroken_windows([ids], steps), count)
        loss, tokens = total_loss(model.to(trainer.strategy.root_device).eval(), windows)
        results |= {"test_ppl": perplexity(loss, tokens), "test_tokens": tokens}
        module.record({"perplexity/test": results["test_ppl"]})
        log.info(f"Test perplexity {results['test_ppl']:.2f} over {tokens:,} tokens, after {module.seconds:.0f} s")
    for logger in trainer.loggers:
        logger.finalize("success")
    _report(folder, module, status="finished", **results)
    log.info(f"The model is in {folder.model}")
