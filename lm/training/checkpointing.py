"""What the module adds to a checkpoint, and takes from one.

A full checkpoint's `state_dict` has the weights that training goes on from, and its optimizer's state has their
average, if any. A checkpoint of the weights alone has those that validate: the average, if there is one.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lm.data.corpus import Corpus, load_corpus
from lm.data.vocabulary import Vocabulary
from lm.runs import model_folder
from lm.runs.checkpoints import FORMAT_VERSION, Checkpoint, saved_vocabulary, vocabulary_entries
from lm.runs.settings import saved_settings, with_defaults
from lm.system import schema
from lm.system.errors import UserError
from lm.training import loop_state
from lm.training.config import Config
from lm.training.datamodule import TextDataModule
from lm.training.optim import averaging
from lm.training.optim.averaging import AVERAGE, AVERAGED_STEPS
from lm.training.optim.schedule import TrainingProgress
from lm.training.recent import RecentSteps, WindowLoss

if TYPE_CHECKING:
    from lm.training.module import LanguageModelModule


@dataclass
class RandomState:
    cpu: Tensor
    cuda: Tensor | None = None

    @classmethod
    def of(cls, device: torch.device) -> RandomState:
        cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return cls(torch.get_rng_state(), cuda)

    def restore(self, device: torch.device, seed: int) -> None:
        """A GPU that has no state here starts from the seed."""
        torch.set_rng_state(self.cpu.cpu())
        if device.type != "cuda":
            return
        if self.cuda is None:
            torch.cuda.manual_seed(seed)
        else:
            torch.cuda.set_rng_state(self.cuda.cpu(), device)


def save(module: LanguageModelModule, checkpoint: Checkpoint) -> None:
    """Every process must call this."""
    _put_weights_in_place(module, checkpoint)
    random = module.random_state or RandomState.of(module.device)
    times = {"seconds": module.seconds, "training_seconds": module.training_seconds}
    checkpoint["epoch"] = module.progress.epoch
    checkpoint["wordlm"] = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(module.config) | {"resume": None},
        **vocabulary_entries(module.corpus.vocabulary),
        "counts": torch.from_numpy(module.corpus.counts),
        "trained": module.weight_names,
        "progress": dataclasses.asdict(module.progress) | times,
        "epoch_sums": [module.steps.epoch_loss, module.steps.epoch_tokens],
        "valid_ppl": module.valid_ppl,
        "results": module.results,
        "state": [_of_whole_batch(module, part) for part in module.passes.state],
        "accumulated": _accumulated(module) if "optimizer_states" in checkpoint else None,
        "cpu_random": random.cpu,
        "cuda_random": random.cuda,
    }


def _of_whole_batch(module: LanguageModelModule, part: Tensor) -> Tensor:
    if module.trainer.world_size > 1:
        parts = module.trainer.strategy.all_gather(part.to(module.trainer.strategy.root_device))
        part = parts.transpose(0, 1).flatten(1, 2)  # [ranks, layers, batch, width] -> [layers, whole batch, width]
    return part.to("cpu", copy=True)


def _accumulated(module: LanguageModelModule) -> dict[str, Any] | None:
    """The windows whose gradients wait for a step, if the checkpoint falls between two."""
    if not module.is_within_step:
        return None
    return {
        "losses": [module.mean_over_processes(window.loss).cpu() for window in module.steps.windows],
        "tokens": [window.tokens for window in module.steps.windows],
        "gradients": [None if w.grad is None else module.mean_over_processes(w.grad).cpu() for w in module.weights],
    }


def _put_weights_in_place(module: LanguageModelModule, checkpoint: Checkpoint) -> None:
    """While the module holds the average, its optimizer holds the weights to train on."""
    if not module.has_average:
        return
    held = dict(averaging.averages(module.optimizer))
    if "optimizer_states" not in checkpoint:
        if not module.holds_average:
            _replace_weights(module, checkpoint, held)
    elif module.holds_average:
        _replace_weights(module, checkpoint, held)
        saved = checkpoint["optimizer_states"][0]
        # New dictionaries, because these are the live optimizer's own.
        saved["state"] = {
            index: state | {AVERAGE: module.weights[index].detach()} for index, state in saved["state"].items()
        }


def _replace_weights(module: LanguageModelModule, checkpoint: Checkpoint, value_of: dict[Tensor, Tensor]) -> None:
    """A tied weight has two names in the `state_dict`."""
    for name, weight in module.named_parameters(remove_duplicate=False):
        if weight in value_of:
            checkpoint["state_dict"][name] = value_of[weight]


def check_vocabulary(module: LanguageModelModule, checkpoint: Checkpoint) -> None:
    saved = checkpoint["wordlm"]["results"].get("vocabulary_hash")
    if saved is not None and saved != module.corpus.vocabulary.digest():
        raise UserError(
            "the checkpoint has another vocabulary than this module; "
            "give the module the text that it was trained on, or use load_from_checkpoint"
        )


def choose_validated_weights(module: LanguageModelModule, checkpoint: Checkpoint) -> None:
    """Makes Lightning load the average, if the checkpoint has one."""
    if not checkpoint.get("optimizer_states"):
        return
    saved = checkpoint["optimizer_states"][0]
    if saved["param_groups"][0].get(AVERAGED_STEPS):
        names = checkpoint["wordlm"]["trained"] or module.weight_names
        weights: list[Tensor] = [module.model.get_parameter(name) for name in names]
        averages = {weight: saved["state"][index][AVERAGE] for index, weight in enumerate(weights)}
        _replace_weights(module, checkpoint, averages)


def resume(module: LanguageModelModule, checkpoint: Checkpoint) -> None:
    """Puts the module, and through the checkpoint Lightning's loop, where the run stood."""
    saved = checkpoint["wordlm"]
    trainer = module.trainer
    device = trainer.strategy.root_device
    module.progress = TrainingProgress(**saved["progress"])
    data = getattr(trainer, "datamodule", None)
    if "tokens" not in saved["progress"] and isinstance(data, TextDataModule):  # format 1 did not count them
        module.progress.tokens = data.tokens_before(module.progress.epoch, module.progress.window)
    module.valid_ppl = saved["valid_ppl"]
    module.results = saved["results"] | module.corpus_results()
    module.random_state = RandomState(saved["cpu_random"], saved["cuda_random"])
    module.passes.state = [
        part.chunk(trainer.world_size, dim=1)[trainer.global_rank].to(device) for part in saved["state"]
    ]
    module.steps = RecentSteps()
    module.steps.epoch_loss, module.steps.epoch_tokens = saved["epoch_sums"]
    accumulated = saved["accumulated"]
    if accumulated is not None:
        for loss, tokens in zip(accumulated["losses"], accumulated["tokens"], strict=True):
            module.steps.windows.append(WindowLoss(loss.to(device), tokens))
        module.resumed_gradients = accumulated["gradients"]
    checkpoint["loops"] = {"fit_loop": loop_state.fit_loop_state(module.progress, module.valid_ppl is not None)}


def saved_config(checkpoint: Checkpoint, path: Path) -> Config:
    settings = checkpoint["wordlm"]["config"]
    if settings is None:
        settings = saved_settings(_run_of(path))
    return schema.parse(Config, with_defaults(settings))


def saved_corpus(checkpoint: Checkpoint, path: Path, config: Config) -> Corpus:
    """All that a model needs of its corpus, without the text."""
    saved = checkpoint["wordlm"]
    vocabulary = saved_vocabulary(checkpoint)
    if vocabulary is not None:
        counts = saved["counts"]
    else:
        vocabulary = _vocabulary_of_run(_run_of(path), config)
        counts = torch.ones(len(vocabulary), dtype=torch.int64)  # `fit` takes the true ones from its text
    token_hashes = saved["results"].get("token_hashes", {})
    return Corpus(vocabulary, ids={}, counts=counts.numpy(), unknown={}, token_hashes=token_hashes, file_hashes={})


def _run_of(path: Path) -> Path:
    run = path.absolute().parent.parent
    if not (run / "config.yaml").is_file():
        raise UserError(f"{path} is of format 1, which holds no settings or vocabulary; load it from within its run")
    return run


def _vocabulary_of_run(run: Path, config: Config) -> Vocabulary:
    if config.init_from is not None:
        return Vocabulary.load(run / "checkpoints" / "vocab.txt")
    if (run / "model").is_dir():
        return model_folder.load_vocabulary(run / "model", model_folder.describe(run / "model"))
    return load_corpus(config.data).vocabulary
