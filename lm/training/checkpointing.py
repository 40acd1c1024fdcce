"""What the module adds to a checkpoint, and takes from one.

A full checkpoint's `state_dict` has the weights that training goes on from, and its optimizer's state has their
average, if any. A checkpoint of the weights alone has those that validate: the average, if there is one.
"""

import copy
import dataclasses
import inspect
from itertools import islice
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lm.data.corpus import Corpus, load_corpus
from lm.model import State
from lm.runs.checkpoints import FORMAT_VERSION, Checkpoint, saved_vocabulary, vocabulary_entries
from lm.system.errors import UserError
from lm.training import loop_state
from lm.training.config import Config, Recipe
from lm.training.datamodule import TextDataModule
from lm.training.ledger import Ledger
from lm.training.optim.averaging import AVERAGE, AVERAGED_STEPS
from lm.training.optim.schedule import TrainingProgress
from lm.training.optim.updates import Updates
from lm.training.random_state import RandomState
from lm.training.recent import RecentSteps, WindowLoss
from lm.training.weights import optimized_weights, saved_names, trainable_weights, weights_of


def add_run(checkpoint: Checkpoint, config: Config, corpus: Corpus, ledger: Ledger, state: State) -> None:
    """Adds all that a resumed run needs beside the weights and the optimizers. Every process must call this."""
    trainer = ledger.trainer
    module = trainer.lightning_module
    random = ledger.random_state or RandomState.of(module.device)
    times = {"seconds": ledger.seconds, "training_seconds": ledger.training_seconds}
    names = saved_names(module)
    checkpoint["epoch"] = ledger.progress.epoch
    checkpoint["wordlm"] = {
        "format_version": FORMAT_VERSION,
        "config": config.as_settings() | {"resume": None},
        **vocabulary_entries(corpus.vocabulary),
        "counts": torch.from_numpy(corpus.counts),
        "trained": [names.get(weight, "") for weight in optimized_weights(trainer)],
        "progress": dataclasses.asdict(ledger.progress) | times,
        "epoch_sums": [ledger.steps.epoch_loss, ledger.steps.epoch_tokens],
        "figures": ledger.figures,
        "results": ledger.results,
        "state": [_of_whole_batch(part, trainer) for part in state],
        "accumulated": _accumulated(ledger) if "optimizer_states" in checkpoint else None,
        "cpu_random": random.cpu,
        "cuda_random": random.cuda,
    }


def _of_whole_batch(part: Tensor, trainer: Trainer) -> Tensor:
    if trainer.world_size > 1:
        parts = trainer.strategy.all_gather(part.to(trainer.strategy.root_device).contiguous())
        part = parts.flatten(0, 1)  # [ranks, batch, ...] -> [whole batch, ...]
    return part.to("cpu", copy=True)


def _accumulated(ledger: Ledger) -> dict[str, Any] | None:
    """Returns the windows whose gradients wait for a step, if the checkpoint falls between two steps."""
    if not ledger.is_within_step:
        return None

    def mean(values: Tensor | None) -> Tensor | None:
        return None if values is None else ledger.mean_over_processes(values).cpu()

    return {
        "losses": [mean(window.loss) for window in ledger.steps.windows],
        "tokens": [window.tokens for window in ledger.steps.windows],
        "counted": [window.counted for window in ledger.steps.windows],
        "gradients": [mean(weight.grad) for weight in optimized_weights(ledger.trainer)],
    }


def put_weights_in_place(checkpoint: Checkpoint, module: LightningModule, updates: Updates) -> None:
    """Sorts the weights and their average into the places that the top of this file names."""
    held = updates.averages()
    if updates.optimizer is None or not held:
        return
    optimizers = module.trainer.optimizers
    saves_optimizer = "optimizer_states" in checkpoint and updates.optimizer in optimizers
    if not saves_optimizer:
        if not updates.holds_average:
            _replace_weights(checkpoint["state_dict"], module, held)
    elif updates.holds_average:
        _replace_weights(checkpoint["state_dict"], module, held)
        saved = checkpoint["optimizer_states"][optimizers.index(updates.optimizer)]
        for index, weight in enumerate(weights_of(updates.optimizer)):
            if weight in held:  # a new dictionary, because the old one is the live optimizer's own
                saved["state"][index] = saved["state"][index] | {AVERAGE: weight.detach()}


def _replace_weights(state_dict: dict[str, Tensor], module: LightningModule, value_of: dict[Tensor, Tensor]) -> None:
    for name, weight in module.named_parameters(remove_duplicate=False):  # a tied weight has two names
        if weight in value_of:
            state_dict[name] = value_of[weight]


def check_vocabulary(checkpoint: Checkpoint, corpus: Corpus) -> None:
    saved = checkpoint["wordlm"]["results"].get("vocabulary_hash")
    if saved is not None and saved != corpus.vocabulary.digest():
        raise UserError(
            "the checkpoint has another vocabulary than this module; "
            "give the module the text that it was trained on, or use load_from_checkpoint"
        )


def validated_state_dict(checkpoint: Checkpoint, module: LightningModule) -> dict[str, Tensor]:
    """Returns the checkpoint's weights that validate: the average, if it has one."""
    averages = {}
    for saved, groups in zip(checkpoint.get("optimizer_states", []), saved_groups(checkpoint, module), strict=True):
        for saved_group, weights in zip(saved["param_groups"], groups, strict=True):
            for index, weight in zip(saved_group["params"], weights, strict=False):
                state = saved["state"].get(index, {})
                if weight is not None and saved_group.get(AVERAGED_STEPS) and AVERAGE in state:
                    averages[weight] = state[AVERAGE]
    state_dict: dict[str, Tensor] = copy.copy(checkpoint["state_dict"])
    _replace_weights(state_dict, module, averages)
    return state_dict


def saved_groups(checkpoint: Checkpoint, module: LightningModule) -> list[list[list[Tensor | None]]]:
    """Returns the module's weights in each group of each saved optimizer, with None for one that it lacks."""
    name_of = saved_names(module)
    weight_named = {name: weight for weight, name in name_of.items()}
    names = checkpoint["wordlm"]["trained"] or [name_of[weight] for weight in trainable_weights(module)]
    weights = map(weight_named.get, names)
    optimizers = []
    for saved in checkpoint.get("optimizer_states", []):
        optimizers.append([list(islice(weights, len(group["params"]))) for group in saved["param_groups"]])
    return optimizers


def _drop_overridden_options(checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Lets our optimizer take the recipe's decay and betas, where these are not the ones that the run began with."""
    before = (checkpoint["wordlm"]["config"] or {}).get("model", {})
    for saved in checkpoint.get("optimizer_states", []):
        group = saved["param_groups"][0]
        if "steps" not in group:  # one of torch's
            continue
        if before.get("weight_decay") != recipe.weight_decay:
            group.pop("weight_decay", None)
        if (before.get("beta1"), before.get("beta2")) != (recipe.beta1, recipe.beta2):
            group.pop("betas", None)


def resume(checkpoint: Checkpoint, ledger: Ledger) -> State:
    """Puts the ledger and Lightning's loop where the run stood, and returns the network's state there."""
    saved = checkpoint["wordlm"]
    trainer = ledger.trainer
    device = trainer.strategy.root_device
    ledger.progress = TrainingProgress(**saved["progress"])
    data = getattr(trainer, "datamodule", None)
    if "tokens" not in saved["progress"] and isinstance(data, TextDataModule):  # format 1 did not count them
        ledger.progress.tokens = data.tokens_before(ledger.progress.epoch, ledger.progress.window)
    ledger.restore_results(saved["results"])
    ledger.random_state = RandomState(saved["cpu_random"], saved["cuda_random"])
    ledger.steps = RecentSteps()
    ledger.steps.epoch_loss, ledger.steps.epoch_tokens = saved["epoch_sums"]
    accumulated = saved["accumulated"]
    if accumulated is not None:
        for loss, tokens, counted in zip(
            accumulated["losses"], accumulated["tokens"], accumulated["counted"], strict=True
        ):
            ledger.steps.windows.append(WindowLoss(tokens, counted, None if loss is None else loss.to(device)))
        ledger.resumed_gradients = accumulated["gradients"]
    _drop_overridden_options(checkpoint, ledger.recipe)
    checkpoint["loops"] = {"fit_loop": loop_state.fit_loop_state(ledger.progress, saved["figures"] is not None)}
    return [part.chunk(trainer.world_size)[trainer.global_rank].to(device) for part in saved["state"]]


def constructor_arguments(kind: type, checkpoint: Checkpoint, parts: dict[str, Any]) -> dict[str, Any]:
    """Returns those of `parts` that the class takes, and the saved hyperparameters that it takes by name."""
    parameters = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    saved = {name: value for name, value in checkpoint.get("hyper_parameters", {}).items() if name in parameters}
    return saved | {name: part for name, part in parts.items() if takes_any or name in parameters}


def saved_corpus(checkpoint: Checkpoint, config: Config) -> Corpus:
    """Returns all that a model needs of its corpus, without the text."""
    saved = checkpoint["wordlm"]
    vocabulary = saved_vocabulary(checkpoint) or load_corpus(config.data).vocabulary
    counts = saved["counts"]
    if counts is None:
        counts = torch.ones(len(vocabulary), dtype=torch.int64)  # `fit` takes the true ones from its text
    token_hashes = saved["results"].get("token_hashes", {})
    return Corpus(vocabulary, ids={}, counts=counts.numpy(), unknown={}, token_hashes=token_hashes, file_hashes={})
