"""Everything that can refuse a run, done before its folder holds anything."""

from dataclasses import dataclass
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback

from lm.data.corpus import Corpus, load_corpus
from lm.data.vocabulary import Vocabulary
from lm.kernels import library
from lm.kernels.abi import GATES
from lm.launch.gpu_check import check_backend
from lm.launch.trainer_options import TrainerOptions
from lm.model import LanguageModel
from lm.runs import model_folder
from lm.runs.checkpoints import read_checkpoint
from lm.runs.folder import RunFolder
from lm.system import hardware, memory
from lm.system.errors import UserError
from lm.training.config import Config
from lm.training.objective import initial_model


@dataclass
class Prepared:
    corpus: Corpus
    model: LanguageModel
    callbacks: list[Callback]
    checkpoint: dict[str, Any] | None
    notes: list[str]  # for the user


def prepare(config: Config, options: TrainerOptions, folder: RunFolder, device: torch.device) -> Prepared:
    if config.model.batch_size % options.world_size:
        raise UserError(
            f"model.batch_size={config.model.batch_size} does not divide among {options.world_size} processes; "
            f"use a multiple of {options.world_size}"
        )
    callbacks = _callbacks(config)
    last = folder.checkpoints / "last.ckpt"
    checkpoint = read_checkpoint(last) if config.resume and last.exists() else None
    if config.resume and checkpoint is None and folder.results["steps"]:
        raise UserError(
            f"{last} is missing, so the run cannot resume; use init_from={folder.path} to go on from its model"
        )

    vocabulary, source = None, None
    if config.init_from and checkpoint is not None:
        vocabulary = Vocabulary.load(folder.checkpoints / "vocab.txt")
    elif config.init_from:
        path = model_folder.locate(config.init_from)
        description = model_folder.describe(path)
        vocabulary = model_folder.load_vocabulary(path, description)
        source = model_folder.load_model(path, description, len(vocabulary), "unrolled")
    corpus = load_corpus(config.data, vocabulary)
    _check_corpus(config, corpus, checkpoint)
    _check_memory(config, options, len(corpus.vocabulary), device)

    notes = _check_backend(config, options, device)
    if corpus.unknown["valid"] and not corpus.unknown["train"]:
        notes.append(
            "The training text has no <unk>, so unknown words will score very badly; data.min_count=2 cures that."
        )
    torch.manual_seed(config.seed % 2**64)
    model = initial_model(config.model, corpus.counts, config.backend)
    if source is not None:
        model.load_state_dict(source.state_dict())
    return Prepared(corpus, model, callbacks, checkpoint, notes)


def _callbacks(config: Config) -> list[Callback]:
    callbacks = []
    for name, settings in config.callbacks.items():
        try:
            callback = None if settings is None else instantiate(settings, _convert_="all")
        except InstantiationException as error:
            raise UserError(f"callbacks.{name}: {error.__cause__ or error}") from error
        if callback is not None and not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name} is not a callback; give it a _target_, or set it to null")
        if callback is not None:
            callbacks.append(callback)
    return callbacks


def _check_corpus(config: Config, corpus: Corpus, checkpoint: dict[str, Any] | None) -> None:
    recipe, sizes = config.model, {split: len(ids) for split, ids in corpus.ids.items()}
    needed = recipe.batch_size * recipe.bptt
    if sizes["train"] < needed or not all(sizes.values()):
        raise UserError(
            f"too little text ({', '.join(f'{n:,} {split}' for split, n in sizes.items())} tokens): training needs at "
            f"least {needed:,} tokens (model.batch_size x model.bptt) and the other splits 1; add text, or lower those"
        )
    if checkpoint is not None:
        saved = checkpoint["wordlm"]["results"]
        changed = [split for split, digest in corpus.token_hashes.items() if digest != saved["token_hashes"][split]]
        if changed or saved["vocabulary_hash"] != corpus.vocabulary.digest():
            raise UserError(
                f"the {(changed or ['train'])[0]} text at data.path={config.data.path} has changed since "
                "this run began; point data.path at the original, or start a new run with init_from="
            )


def _check_memory(config: Config, options: TrainerOptions, vocab_size: int, device: torch.device) -> None:
    recipe = config.model
    weights = recipe.weights(vocab_size)
    copies = 2 + 2 * (recipe.optimizer == "adamw") + (recipe.average != "none")
    per_token = recipe.num_layers * recipe.hidden_size * (GATES[recipe.cell] + 5)
    needed = 4 * (weights * copies + recipe.batch_size // options.world_size * recipe.bptt * per_token)
    what = f"training {weights:,} weights (a vocabulary of {vocab_size:,})"
    cure = "lower model.hidden_size, model.batch_size or data.max_vocab"
    if device.type == "cuda":
        memory.require(needed, what, cure, torch.cuda.mem_get_info(device)[0])
    else:
        memory.require(needed * options.processes, what, cure)


def _check_backend(config: Config, options: TrainerOptions, device: torch.device) -> list[str]:
    notes: list[str] = []
    bfloat16 = options.precision_name == "bf16-mixed"
    if config.backend == "fused":
        library.library_for(device)
    if device.type == "cuda":
        if bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError("this GPU has no bfloat16 products; use trainer.precision=16-mixed")
        check_backend(config.model, config.backend, device, config.cuda_graph)
        hardware.set_tf32(config.tf32)
        return notes
    if config.backend == "cudnn":
        notes.append("There is no cuDNN on a CPU: backend=cudnn runs PyTorch's native RNN.")
    if bfloat16 and config.backend == "fused" and not library.has_fast_bfloat16():
        notes.append(
            "This CPU has no AVX-512 bfloat16 instructions: bf16-mixed will not be faster, and runs in float32."
        )
    elif bfloat16 and config.backend != "fused" and not torch.cpu._is_avx512_bf16_supported():
        notes.append("This CPU has no AVX-512 bfloat16 instructions: bf16-mixed will not be faster.")
    return notes
