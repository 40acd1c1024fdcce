"""Assembles one run, trains it, saves the model and tests it."""

import contextlib
import copy
import functools
import gc
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger

from lm.cluster import processes
from lm.cluster.signals import Interrupted, SignalTrap
from lm.cluster.workers import Work
from lm.data.corpus import Corpus
from lm.launch import history, reporting, snapshots
from lm.launch.budget.keeping import BudgetKeeper
from lm.launch.checkpoint_io import AtomicCheckpointIO
from lm.launch.components import build_module, open_loggers, tell_results
from lm.launch.loop_control import SaveTriggers, has_timed_out
from lm.launch.prepare import check_callbacks, prepare
from lm.launch.process_state import borrowed_process
from lm.launch.pruning import Judge, Pruning
from lm.launch.remeasuring import Validation
from lm.launch.restoring import restore_best
from lm.launch.saving import RunCheckpoints
from lm.launch.trainer import build_trainer, leading_callbacks, loop_arguments, own_errors
from lm.runs import model_folder
from lm.runs.folder import RunFolder, log
from lm.runs.monitor import MONITORED
from lm.settings import resolving
from lm.system.digests import hash_of_file
from lm.training import Config, TextDataModule
from lm.training.first_text import training_corpus


def train(
    config: Config,
    path: Path,
    started: float | None = None,
    callbacks: Sequence[Callback] = (),
    job_name: str | None = None,
    corpus: Callable[[], Corpus] | None = None,
    judge: Judge | None = None,
) -> dict[str, Any]:
    """Runs `config` in the folder `path`, and returns what results.json holds.

    `job_name` is saved in the results, so that a resumed sweep or a requeued job can recognise the run. `corpus`
    returns the text, which the caller may already have loaded. `judge` decides whether a search prunes the run.
    """
    started = time.monotonic() if started is None else started
    corpus = corpus or functools.partial(training_corpus, config)
    options = config.trainer
    processes.check_cluster(options)
    folder = RunFolder(path, job_name)
    is_first = processes.rank(options) == 0
    resuming = config.resume is not None
    trap = SignalTrap()
    with _requeueing(trap, is_first), borrowed_process(config.threads, options), contextlib.ExitStack() as stack:
        wait_for_all = stack.enter_context(processes.early_meeting(options))
        if is_first and resuming:
            stack.enter_context(folder.locked(resuming=True))
        elif is_first:
            folder.check_unused(name for name, settings in config.logger.items() if settings)
        run = _AssembledRun(config, folder, started, callbacks, trap, corpus, judge)
        history.check_repeated_text(config, run.module.corpus)
        history.check_repeated_callbacks(config, run.as_used)
        wait_for_all()
        if is_first and not resuming:  # only now that nothing has refused it
            stack.enter_context(folder.locked(resuming=False))
        loggers = stack.enter_context(run.loggers(is_first, trap))
        trap.arm()
        if is_first:
            folder.on_report = functools.partial(tell_results, loggers, run.module)
            history.record(config, folder, run.as_used, run.checkpoint_io.resumed)
            stack.enter_context(reporting.recording(folder, run.module))
            reporting.report_start(folder, run.module, run.device, run.notes)
        on_stuck = functools.partial(reporting.report_failure, folder, run.module) if is_first else None
        work = Work(_train_as_worker, resolving.for_worker(config), path)
        with processes.worker_processes(options, work, trap, on_stuck), own_errors():
            wait_for_all()
            run.train_and_test(loggers)
    return folder.results


def _train_as_worker(config: str, path: Path) -> None:
    train(resolving.in_worker(config), path)


@contextlib.contextmanager
def _requeueing(trap: SignalTrap, is_first: bool) -> Iterator[None]:
    """Gives the signals back to the caller, and with them a scheduler's warning."""
    try:
        try:
            yield
        finally:
            trap.disarm()
        trap.raise_if_received()  # The run is over, but a loop or a sweep around it must stop too.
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
        corpus: Callable[[], Corpus],
        judge: Judge | None,
    ) -> None:
        self.config = config
        options = self.options = config.trainer
        self.folder = folder
        self.device = processes.own_device(options)
        check_callbacks(extra, config)
        history.keep_to_time_loops(config, folder)
        prepared = prepare(config, folder, self.device, corpus)
        self.notes = prepared.notes
        self.as_used = history.as_used(config, self.device, prepared.callbacks, extra)
        self.module = build_module(config, prepared.corpus, prepared.model)
        self.module.ledger.started = started
        self.data = TextDataModule(config, prepared.corpus)
        self.loop = loop_arguments(config, self.data)

        self.checkpoint_io = AtomicCheckpointIO(prepared.checkpoint)
        self.resumed_from: Path | None = None
        self.resumed_step = 0
        if prepared.checkpoint is not None:
            self.resumed_from = folder.checkpoints / "last.ckpt"
            self._note_position(prepared.checkpoint["wordlm"]["progress"])

        triggers = SaveTriggers(trap, config.checkpoint_minutes)
        write = options.enable_checkpointing and not options.is_dry_run
        self.checkpoints = RunCheckpoints(triggers, folder, self._report, write)
        self.callbacks = [
            *leading_callbacks(options, self.loop),
            triggers,
            *prepared.callbacks.values(),
            *extra,
            Pruning(judge),
            self.checkpoints,
        ]
        if config.snapshots and not options.is_dry_run:
            self.notes += snapshots.check_snapshots(self.module, self.data, self.loop, folder.path)
            self.callbacks.insert(0, snapshots.Snapshots(snapshots.counts_of(config, self.data), folder.path))
        if config.minutes is not None and config.resume is None:
            self.callbacks.insert(0, BudgetKeeper(config.minutes, self.data, self._save_cuts))
        trainer = build_trainer(options, self.loop, folder.path, self.callbacks)  # for Lightning's own checks
        self.validation = Validation(self.module, trainer.limit_val_batches)
        if prepared.checkpoint is not None:
            restore_best(config, folder, prepared.checkpoint, self.validation)

    def _save_cuts(self) -> None:
        self.folder.write_config(self.module.config.as_settings())
        self._report()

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
            with open_loggers(self.config, self.folder.path, self.resumed_step, lambda: bool(trap.received)) as relays:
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
        if self.config.init_from is not None and self.resumed_from is None and trainer.limit_val_batches > 0:
            trainer.validate(module, self.data, verbose=False)
            self.checkpoints.enter_first_weights(trainer, module)
        trainer.fit(module, self.data, ckpt_path=self.resumed_from)
        if module.progress.step == self.resumed_step:
            self._adopt_callbacks_average(trainer)
        else:
            self.folder.results["timed_out"] = has_timed_out(self.callbacks)
        if module.figures is None and trainer.enable_validation:  # the run ended between two validations
            trainer.validate(module, self.data, verbose=False)
        module.ledger.check_perplexity(module.valid_ppl)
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
                self.module.ledger.figures = None

    def _save_model(self) -> None:
        """Saves the weights that the recipe keeps, and their figures."""
        module = self.module
        figures = module.figures or {}
        cost = self.config.monitored.cost
        keeps_first = False
        has_the_best = MONITORED in figures and figures[MONITORED] == module.progress.best_monitored
        best = self.checkpoints.best(self.validation) if module.recipe.keep == "best" and not has_the_best else None
        if best is not None and (MONITORED not in figures or cost(best.figures[MONITORED]) < cost(figures[MONITORED])):
            module.replace_weights(best.state_dict)
            figures = best.figures
            keeps_first = best.step == 0
        if keeps_first:
            log.info("No validation was better than the init_from model's, so its weights are saved; lower model.lr")
        self._copy_changed_model()
        with module.validated_weights():
            corpus = module.corpus
            model_folder.save(self.folder.model, module.model, corpus.vocabulary, self.config.data, corpus.token_hashes)
            # The text was added when the run was resumed.
            if any(f"{name}_ppl" not in figures for name in corpus.further):
                figures = figures | self.validation.further_figures(copy.deepcopy(module.model).eval())
        self.folder.results["weights_hash"] = model_folder.describe(self.folder.model).weights_hash
        if self.config.init_from is not None:
            self.folder.results["kept_first_weights"] = keeps_first
        self.folder.results.pop("test_accuracy", None)
        self._report(**dict.fromkeys(["valid_ppl", MONITORED, "test_ppl", "test_tokens", "test_known_ppl"]) | figures)

    def _copy_changed_model(self) -> None:
        """Keeps a copy of model/, if its weights are not those that this run last saved there."""
        weights = self.folder.model / model_folder.WEIGHTS
        saved = self.folder.results.get("weights_hash")
        if saved and weights.is_file() and (found := hash_of_file(weights)) != saved:
            kept = self.folder.path / f"model-changed-{found[:8]}"
            shutil.copytree(self.folder.model, kept, dirs_exist_ok=True)
            log.info(f"{self.folder.model} was modified after the run saved it, so a copy is kept in {kept}")

    def _test(self, trainer: Trainer) -> None:
        module = self.module
        trainer.test(module, self.data, verbose=False)
        if module.ledger.test_figures:  # A user's own `test_step` may report no metrics.
            self._report(**module.ledger.test_figures)
            if trainer.is_global_zero:
                reporting.report_test(self.folder, module)

    def _report(self, **figures: Any) -> None:
        if self.module.trainer.is_global_zero:
            reporting.report_progress(self.folder, self.module, **figures)
