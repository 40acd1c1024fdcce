"""Assembles one run, trains it, saves the model and tests it."""

import contextlib
import functools
import gc
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger

from lm.cluster import processes
from lm.cluster.signals import Interrupted, SignalTrap
from lm.cluster.workers import Work
from lm.launch import history, reporting, snapshots
from lm.launch.budget.keeping import BudgetKeeper
from lm.launch.checkpoint_io import AtomicCheckpointIO
from lm.launch.components import build_module, open_loggers, tell_results
from lm.launch.loop_control import Pacer
from lm.launch.prepare import check_callbacks, prepare
from lm.launch.process_state import borrowed_process
from lm.launch.saving import RunCheckpoints
from lm.launch.trainer import build_trainer, leading_callbacks, loop_arguments, own_errors
from lm.runs import model_folder
from lm.runs.folder import RunFolder, log
from lm.runs.settings import Settings, saved_settings
from lm.settings import own_code
from lm.settings.cells import confirm_saved_cell
from lm.training import Config, TextDataModule


def train(
    config: Config,
    path: Path,
    started: float | None = None,
    callbacks: Sequence[Callback] = (),
    origin: str | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Runs `config` in the folder `path`, and returns what results.json holds.

    By `origin`, the sweep or the job that asks for the run will know it again. `overrides` are those that gave
    `config`, for the record.
    """
    started = time.monotonic() if started is None else started
    options = config.trainer
    processes.check_cluster(options)
    folder = RunFolder(path, origin)
    is_first = processes.rank(options) == 0
    resuming = config.resume is not None
    trap = SignalTrap()
    with _requeueing(trap, is_first), borrowed_process(config.threads, options), contextlib.ExitStack() as stack:
        wait_for_all = stack.enter_context(processes.early_meeting(options))
        if is_first and resuming:
            stack.enter_context(folder.locked(resuming=True))
        elif is_first:
            folder.check_unused()
        run = _AssembledRun(config, folder, started, callbacks, trap)
        history.check_repeated_text(config, run.module.corpus, overrides)
        wait_for_all()
        if is_first and not resuming:  # only now that nothing has refused it
            stack.enter_context(folder.locked(resuming=False))
        loggers = stack.enter_context(run.loggers(is_first, trap))
        trap.arm()
        if is_first:
            folder.on_report = functools.partial(tell_results, loggers, run.settings)
            history.record(config, folder, overrides)
            stack.enter_context(reporting.recording(folder, run.settings, run.module))
            reporting.report_start(folder, run.module, run.device, run.notes)
        on_stuck = functools.partial(reporting.report_failure, folder, run.module) if is_first else None
        work = Work(_train_as_worker, run.settings, path)
        with processes.worker_processes(options, work, trap, on_stuck), own_errors():
            wait_for_all()
            run.train_and_test(loggers)
    return folder.results


def _train_as_worker(settings: Settings, path: Path) -> None:
    model = settings["model"]
    if model.get("cell_equations") is None:  # then the user has named the cell to the first process
        confirm_saved_cell(model, model["cell"], path)
    own_code.import_classes(settings, given=own_code.classes_named(settings))
    train(Config.from_settings(settings | {"allow_changes": True}), path)  # the first process has checked


@contextlib.contextmanager
def _requeueing(trap: SignalTrap, is_first: bool) -> Iterator[None]:
    """Gives the signals back to the caller, and with them a scheduler's warning."""
    try:
        try:
            yield
        finally:
            trap.disarm()
        trap.raise_if_received()  # too late to stop anything here, but the caller's loop should stop
    except Interrupted as interruption:
        if is_first:
            trap.pass_warning_on(interruption)
        raise


def _holds_average(callback: Callback) -> bool:
    """Whether this is one of Lightning's callbacks that average the weights, and has begun to."""
    if isinstance(callback, StochasticWeightAveraging):
        return bool(callback.state_dict()["latest_update_epoch"] >= 0)
    return isinstance(callback, WeightAveraging) and callback.state_dict()["latest_update_step"] > 0


class _AssembledRun:
    """Holds the parts of one run. Building it makes every check, and writes nothing."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        started: float,
        extra: Sequence[Callback],
        trap: SignalTrap,
    ) -> None:
        self.config = config
        self.settings = config.as_settings()
        options = self.options = config.trainer
        self.folder = folder
        self.device = processes.own_device(options)
        check_callbacks(extra, config)
        history.keep_to_time_loops(config, folder)
        prepared = prepare(config, folder, self.device)
        self.notes = prepared.notes
        self.module = build_module(config, prepared.corpus, prepared.model)
        self.module.ledger.started = started
        self.data = TextDataModule(config, prepared.corpus)
        saved_trainer = saved_settings(folder.path).get("trainer") if config.resume else None
        self.loop = loop_arguments(options, self.data, saved_trainer)

        self.checkpoint_io = AtomicCheckpointIO(prepared.checkpoint)
        self.resumed_from: Path | None = None
        self.resumed_step = 0
        if prepared.checkpoint is not None:
            self.resumed_from = folder.checkpoints / "last.ckpt"
            self._note_position(prepared.checkpoint["wordlm"]["progress"])

        pacer = Pacer(trap, config.checkpoint_minutes)
        write = options.enable_checkpointing and not options.is_dry_run
        self.checkpoints = RunCheckpoints(pacer, folder.checkpoints, self._report, write)
        self.callbacks = [*leading_callbacks(options, self.loop), pacer, *prepared.callbacks, *extra, self.checkpoints]
        if config.snapshots and not options.is_dry_run:
            self.notes += snapshots.check_snapshots(self.module, self.data, self.loop, folder.path)
            self.callbacks.insert(0, snapshots.Snapshots(snapshots.counts_of(config), folder.path))
        if config.minutes is not None and config.resume is None:
            self.callbacks.insert(0, BudgetKeeper(config.minutes, self.data, self._save_cuts))
        build_trainer(options, self.loop, folder.path, self.callbacks)  # for Lightning's own checks

    def _save_cuts(self) -> None:
        self.settings.update(self.config.as_settings())
        self.folder.write_config(self.settings)

    def _note_position(self, progress: dict[str, Any]) -> None:
        """Notes where a resumed run stands. With nothing left to train, it is restored and its model saved again."""
        self.resumed_step = progress["step"]
        if 0 < self.loop["max_steps"] <= progress["step"]:
            limit = "trainer.max_steps" if self.loop["max_steps"] == self.options.max_steps else "trainer.max_epochs"
            self.notes.append(f"The run has reached its limit; raise {limit} to train on")
        elif 0 < self.loop["max_epochs"] <= progress["epoch"]:
            self.notes.append("The run has reached its limit; raise trainer.max_epochs to train on")
        if 0 < self.loop["max_epochs"] < progress["epoch"]:
            self.loop["max_epochs"] = progress["epoch"]  # Lightning refuses a limit that has been passed

    @contextlib.contextmanager
    def loggers(self, is_first: bool, trap: SignalTrap) -> Iterator[list[Logger]]:
        if not self.options.logger or not any(self.config.logger.values()):
            yield []
        elif not is_first or self.options.is_dry_run:
            yield [DummyLogger()]
        else:
            section = self.config.logger
            with open_loggers(section, self.folder.path, self.resumed_step, lambda: bool(trap.received)) as relays:
                self.checkpoints.relays = relays
                yield [relay.logger for relay in relays]

    def train_and_test(self, loggers: list[Logger]) -> None:
        module = self.module
        may_have_unused_weights = bool(self.config.module or self.config.model.own_parts)
        trainer = build_trainer(
            self.options,
            self.loop,
            self.folder.path,
            self.callbacks,
            loggers,
            self.checkpoint_io,
            may_have_unused_weights,
        )
        gc.freeze()  # or each full collection walks every object of the imported libraries
        trainer.fit(module, self.data, ckpt_path=self.resumed_from)
        if module.progress.step == self.resumed_step:
            self._adopt_callbacks_average(trainer)
        if module.valid_ppl is None and trainer.enable_validation:  # the run ended between two validations
            trainer.validate(module, self.data, verbose=False)
        if module.valid_ppl is None:
            module.ledger.check_perplexity("training", module.train_ppl)
        module.ledger.check_perplexity("validation", module.valid_ppl)
        if trainer.is_global_zero:
            self._save_model()
        if self.options.limit_test_batches != 0:
            self._test(trainer)
        if trainer.is_global_zero:
            self._report(status="finished")
            reporting.report_end(self.folder, module)

    def _adopt_callbacks_average(self, trainer: Trainer) -> None:
        """Puts in the average that one of Lightning's callbacks holds. With nothing to train, Lightning does not."""
        for callback in self.callbacks:
            if _holds_average(callback):
                callback.on_train_end(trainer, self.module)
                self.module.ledger.valid_ppl = None

    def _save_model(self) -> None:
        """Saves the weights that the recipe keeps, and their figures."""
        module = self.module
        valid_ppl = module.valid_ppl
        best = self.checkpoints.best() if module.recipe.keep == "best" else None
        if best is not None and (valid_ppl is None or best.valid_ppl < valid_ppl):
            module.replace_weights(best.state_dict)
            valid_ppl = best.valid_ppl
        with module.validated_weights():
            corpus = module.corpus
            model_folder.save(self.folder.model, module.model, corpus.vocabulary, self.config.data, corpus.token_hashes)
        self._report(valid_ppl=valid_ppl, test_ppl=None, test_tokens=None, test_known_ppl=None)

    def _test(self, trainer: Trainer) -> None:
        module = self.module
        trainer.test(module, self.data, verbose=False)
        if module.ledger.test_ppl is None:  # the module has a `test_step` of its own
            return
        self._report(test_ppl=module.ledger.test_ppl)
        tokens = module.results["test_tokens"]
        log.info(
            f"Test perplexity {module.ledger.test_ppl:.2f} over {tokens:,} tokens, after {module.ledger.seconds:.0f} s"
        )
        if (bits := self.folder.results.get("test_bits_per_character")) is not None:
            log.info(f"That is {bits:.3f} bits per character")
        elif trainer.is_global_zero and not self.config.data.is_published:
            bits = self.folder.results["test_bits_per_byte"]
            unknown = module.corpus.unknown_rates()["test"]
            log.info(f"That is {bits:.3f} bits per byte, with unknown words ({unknown:.1%} of the tokens) spelled")

    def _report(self, **figures: Any) -> None:
        if self.module.trainer.is_global_zero:
            reporting.report_progress(self.folder, self.module, **figures)
