"""Everything that can refuse a run, done before its folder is made."""

import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import Checkpoint as CheckpointCallback
from pytorch_lightning.callbacks import DeviceStatsMonitor, LearningRateMonitor

from lm.cluster.processes import own_device
from lm.data.corpus import Corpus, load_corpus
from lm.data.vocabulary import Vocabulary
from lm.kernels import library, products
from lm.launch.components import build_callbacks
from lm.launch.gpu_check import Arithmetic, check_backend
from lm.launch.memory_check import check_memory
from lm.launch.saving import BestWeights
from lm.model import LanguageModel
from lm.rnn.backends.building import build_kernels
from lm.rnn.definition import ModuleCell
from lm.runs.checkpoints import Checkpoint, read_checkpoint, saved_vocabulary
from lm.runs.folder import RunFolder
from lm.runs.results import saved_position
from lm.runs.settings import saved_settings
from lm.system import hardware
from lm.system.errors import UserError, first_line, line_in
from lm.training.config import Config
from lm.training.datamodule import check_batches
from lm.training.initialisation import check_parts, first_model, seeded_model, training_corpus
from lm.training.keepers import refuse_unsupported
from lm.training.optim.building import try_optimizer

_MOSTLY_UNKNOWN = 0.5


@dataclass
class Prepared:
    corpus: Corpus
    model: LanguageModel
    callbacks: list[Callback]
    checkpoint: Checkpoint | None
    notes: list[str]  # for the user


def prepare(config: Config, folder: RunFolder, device: torch.device) -> Prepared:
    """Checks the run and builds its parts. It leaves torch's generators as drawing the first weights left them."""
    callbacks = build_callbacks(config.callbacks)
    check_callbacks(callbacks, config)
    optimizer_copies = try_optimizer(config.model)
    checkpoint = _checkpoint_to_resume(config, folder)
    if checkpoint is not None:
        _check_reaches_model(config, folder, checkpoint)

    corpus = training_corpus(config) if checkpoint is None else _resumed_corpus(config, folder, checkpoint)
    check_batches(config.model, corpus, config.trainer.world_size)
    if checkpoint is not None:
        _check_same_text(config, corpus, checkpoint)
    elif not config.data.has_first_rules:
        _check_vocabulary_suits(config, corpus)
    check_memory(config, len(corpus.vocabulary), optimizer_copies, device)

    notes = _check_backend(config, device)
    check_parts(config, corpus, device)
    model = first_model(config, corpus) if checkpoint is None else seeded_model(config, corpus)
    if config.model.has_cell and config.model.has_module_cell:
        _try_one_step(model)
    if not config.model.is_classic:
        check_memory(config, len(corpus.vocabulary), optimizer_copies, device, model.to(device))
    return Prepared(corpus, model, callbacks, checkpoint, notes)


def _resumed_corpus(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> Corpus:
    """Returns the run's corpus. A resumed run needs neither the model nor the file that gave its vocabulary."""
    vocabulary = saved_vocabulary(checkpoint)
    if vocabulary is None and config.init_from:
        vocabulary = Vocabulary.load(folder.checkpoints / "vocab.txt")
    return load_corpus(config.data, vocabulary)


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
    check_memory(config, len(corpus.vocabulary), try_optimizer(config.model), device)
    _check_backend(config, device)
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


def _checkpoint_to_resume(config: Config, folder: RunFolder) -> Checkpoint | None:
    if config.resume is None:
        return None
    if config.trainer.is_dry_run:
        raise UserError("trainer.fast_dev_run would replace the run's model and results; try it in a new run")
    last = folder.checkpoints / "last.ckpt"
    if not last.exists():
        had_checkpoints = saved_settings(folder.path).get("trainer", {}).get("enable_checkpointing")
        if folder.model.exists() or (saved_position(folder.results)["steps"] and had_checkpoints):
            raise UserError(
                f"{last} is missing, so the run cannot resume; use init_from={folder.path} to go on from its model"
            )
        return None
    checkpoint = read_checkpoint(last)
    if "optimizer_states" not in checkpoint:
        raise UserError(f"{last} holds only weights, so the run cannot resume; restore it, or use init_from=")
    if config.model.keep == "best":
        _check_best(folder, checkpoint)
    return checkpoint


def _check_reaches_model(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Refuses to replace a model that is ahead of last.ckpt, as it is after training without checkpoints."""
    position = saved_position(folder.results)
    steps = position["steps"]
    if not folder.model.exists() or steps <= checkpoint["wordlm"]["progress"]["step"]:
        return
    fewer_steps = 0 < (config.trainer.max_steps or -1) < steps
    fewer_epochs = 0 < (config.trainer.max_epochs or config.model.epochs) < position["epochs"]
    if fewer_steps or fewer_epochs or (config.trainer.seconds and folder.results["status"] == "finished"):
        raise UserError(
            f"{folder.path} reached step {steps} without checkpoints, and this run could replace its model with an "
            f"earlier one; lift the trainer's limits, or use init_from={folder.path}"
        )


def _check_best(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Refuses to resume without the best weights, since the run would replace its model with a worse one."""
    path = folder.checkpoints / "best.ckpt"
    progress = checkpoint["wordlm"]["progress"]
    best = BestWeights.read(path) if path.exists() else None
    if best is not None:
        # It is newer than last.ckpt if the run was killed between the two.
        progress["best_valid_ppl"] = best.valid_ppl
    elif progress["best_valid_ppl"] is not None:
        raise UserError(
            f"{path} is missing, and model.keep=best needs it; restore it, or start anew with init_from={folder.path}"
        )


def _check_same_text(config: Config, corpus: Corpus, checkpoint: Checkpoint) -> None:
    saved = checkpoint["wordlm"]["results"]
    changed = [split for split, digest in corpus.token_hashes.items() if digest != saved["token_hashes"][split]]
    if saved["vocabulary_hash"] != corpus.vocabulary.digest():
        changed.append("train")
    if changed:
        raise UserError(
            f"the {changed[0]} text at data.path={config.data.path} has changed since "
            "this run began; point data.path at the original, or start a new run with init_from="
        )


def _check_backend(config: Config, device: torch.device) -> list[str]:
    notes: list[str] = []
    bfloat16 = config.trainer.precision_name == "bf16-mixed"
    cell = config.model.resolved_cell
    has_cell = config.model.has_cell
    if config.backend == "fused":
        build_kernels(cell if has_cell else None, config.model.has_zoneout, device)
    if has_cell and config.model.weight_drop and not config.model.has_recurrent_matrix:
        notes.append(f"{config.model.cell} has no recurrent matrix weight_hh, so model.weight_drop drops nothing.")
    if has_cell and config.model.forget_bias and cell.forget_gate is None:
        notes.append(f"{config.model.cell} names no forget gate, so model.forget_bias adds nothing.")
    if device.type == "cuda":
        if bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError("this GPU has no bfloat16 products; use trainer.precision=16-mixed")
        own_share = dataclasses.replace(config.model, batch_size=config.model.batch_size // config.trainer.world_size)
        arithmetic = Arithmetic(config.trainer.autocast_type, config.tf32)
        check_backend(own_share, config.backend, device, config.cuda_graph, arithmetic)
        return notes
    if has_cell and config.backend == "cudnn":
        notes.append("There is no cuDNN on a CPU: backend=cudnn runs PyTorch's native RNN.")
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    has_own_products = config.backend == "fused" and not products.go_to_torch(dtype)
    if config.backend == "fused" and not has_own_products:
        notes.append("The large products go to PyTorch's library.")
    if bfloat16 and has_own_products and not library.has_fast_bfloat16():
        notes.append(
            "This CPU has no AVX-512 bfloat16 instructions: bf16-mixed will not be faster, and runs in float32."
        )
    elif bfloat16 and not has_own_products and not hardware.has_bfloat16("cpu"):
        notes.append("This CPU has no bfloat16 instructions: bf16-mixed will not be faster.")
    return notes
