"""Everything that can refuse a run, done before its folder is made."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import Checkpoint as CheckpointCallback
from pytorch_lightning.callbacks import DeviceStatsMonitor, LearningRateMonitor

from lm.cluster.processes import own_device
from lm.data.corpus import Corpus
from lm.launch.backend_check import ready_backend
from lm.launch.components import build_callbacks
from lm.launch.memory_check import check_memory
from lm.launch.restoring import check_resumed_text, checkpoint_to_resume, resumed_corpus
from lm.model import LanguageModel
from lm.rnn.definition import ModuleCell
from lm.runs.checkpoints import Checkpoint
from lm.runs.folder import RunFolder
from lm.system.errors import UserError, first_line, line_in
from lm.training.config import Config
from lm.training.epochs import check_batches
from lm.training.initialisation import check_parts, first_model, seeded_model
from lm.training.keepers import refuse_unsupported
from lm.training.optim.building import try_optimizer

_MOSTLY_UNKNOWN = 0.5


@dataclass
class Prepared:
    corpus: Corpus
    model: LanguageModel
    callbacks: dict[str, Callback]  # by their names in the configuration
    checkpoint: Checkpoint | None
    notes: list[str]  # for the user


def prepare(config: Config, folder: RunFolder, device: torch.device, new_corpus: Callable[[], Corpus]) -> Prepared:
    """Checks the run and builds its parts. It leaves torch's generators as drawing the first weights left them."""
    callbacks = build_callbacks(config)
    check_callbacks(list(callbacks.values()), config)
    optimizer_copies = try_optimizer(config.model)
    checkpoint = checkpoint_to_resume(config, folder)

    corpus = new_corpus() if checkpoint is None else resumed_corpus(config, checkpoint)
    check_batches(config, corpus, config.trainer.world_size)
    if checkpoint is not None:
        check_resumed_text(config, corpus, checkpoint)
    elif not config.data.has_first_rules:
        _check_vocabulary_suits(config, corpus)
    check_memory(config, corpus, optimizer_copies, device)

    notes = ready_backend(config, device)
    check_parts(config, corpus, device)
    model = first_model(config, corpus) if checkpoint is None else seeded_model(config, corpus)
    if config.model.has_cell and config.model.has_module_cell:
        _try_one_step(model)
    if not config.model.is_classic:
        check_memory(config, corpus, optimizer_copies, device, model.to(device))
    return Prepared(corpus, model, callbacks, checkpoint, notes)


def _check_vocabulary_suits(config: Config, corpus: Corpus) -> None:
    """Refuses a vocabulary from elsewhere that lacks most of the text. The model would mostly predict <unk>."""
    lacking = (corpus.unknown["train"] - corpus.literal_unknown["train"]) / len(corpus.ids["train"])
    if lacking < _MOSTLY_UNKNOWN:
        return
    if config.data.has_pieces:
        cure = "use a SentencePiece model that suits the text, or has byte fallback"
    elif config.init_from is not None and not config.data.grow_vocab:
        cure = "add its words with data.grow_vocab=true"
    else:
        return
    raise UserError(f"the vocabulary lacks {lacking:.0%} of the training text; {cure}")


def check_machine(config: Config, corpus: Corpus) -> None:
    """Makes the checks for a model that is only timed, and builds the kernels."""
    device = own_device(config.trainer)
    check_memory(config, corpus, try_optimizer(config.model), device)
    ready_backend(config, device)
    check_parts(config, corpus, device)


def check_callbacks(callbacks: Sequence[Callback], config: Config) -> None:
    """Refuses the callbacks that Lightning would refuse only once the run has started."""
    refuse_unsupported(callbacks, config.model)
    has_logger = config.trainer.logger and any(config.logger.values())
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not a callback; give an instance of a Lightning Callback")
        if isinstance(callback, CheckpointCallback) and not config.trainer.enable_checkpointing:
            raise UserError(
                "trainer.enable_checkpointing=false, but a callback writes checkpoints; drop one of the two"
            )
        if isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) and not has_logger:
            raise UserError(f"{type(callback).__name__} needs a logger, and this run has none; drop it, or add one")


def _try_one_step(model: LanguageModel) -> None:
    """Runs a user's one-step module once, because its faults show only when it runs."""
    cell = model.architecture.resolved_cell
    assert isinstance(cell, ModuleCell)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()(torch.zeros(1, 2, dtype=torch.int64))
    except UserError:
        raise
    except Exception as error:  # the module is anyone's
        place = line_in(error, inspect.unwrap(cell.module_class.forward).__code__.co_filename)
        raise UserError(
            f"{place}{cell.name} raised {first_line(error)}; its forward must take x and a tuple of {cell.states} "
            "states, or as many as its class attribute `states` says"
        ) from error
    model.train()
