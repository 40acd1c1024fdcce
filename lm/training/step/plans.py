"""Chooses the fast paths that nobody would notice: sparse updates and a recording on a CPU, graphs on a GPU."""

from dataclasses import dataclass

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn

from lm.model import LanguageModel
from lm.model.sizes import training_flops
from lm.training import loop_state
from lm.training.config import Config, Recipe
from lm.training.optim.fused import Optimizer
from lm.training.step.replayed import has_hooks
from lm.training.weights import network_of, trainable_weights, weights_of

# Whoever has one of these may need a true loss to differentiate, or keep a gradient that a replay would overwrite.
_GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_STEP_HOOKS = ("training_step", "backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_TORCHS_IN_BLOCKS = (nn.ModuleList, nn.LayerNorm)
_MOST_RECORDED_FLOPS = 30e9  # a recording holds every tensor of a step, which pays only where the step is short


@dataclass(frozen=True)
class Plan:
    """Says how windows are run. By default they run eagerly, with dense gradients."""

    sparse_gradients: bool = False
    rows_may_lag: bool = False  # the optimizer leaves behind the rows of the words that a step does not use
    replayed_length: int | None = None  # windows of this length are replayed
    every_length: bool = False  # each length has a graph of its own
    optimizer: Optimizer | None = None  # one whose step is part of the graph
    through_autograd: bool = False  # the graph's gradients reach the weights by `backward`
    scaler: torch.amp.GradScaler | None = None

    def replays(self, length: int) -> bool:
        return self.every_length or length == self.replayed_length

    def still_suits(self, trainer: Trainer) -> bool:
        """Whether no callback has since raised the accumulation, or added a group to the optimizer."""
        needs_single_windows = self.sparse_gradients or self.optimizer is not None
        if needs_single_windows and trainer.accumulate_grad_batches != 1:
            return False
        return self.optimizer is None or len(self.optimizer.param_groups) == 1

    def updates_all_of(self, model: LanguageModel) -> bool:
        """Whether the optimizer has exactly the weights that a graph computes gradients for."""
        return self.optimizer is not None and set(weights_of(self.optimizer)) == set(trainable_weights(model))


def choose_plan(
    module: LightningModule, base: type[LightningModule], config: Config, optimizer: torch.optim.Optimizer | None
) -> Plan:
    """Returns the fastest plan that gives the eager result. `optimizer` is the recipe's, if that has been built."""
    trainer = module.trainer
    alone = isinstance(trainer.strategy, SingleDeviceStrategy)  # DDP must see dense gradients arrive
    hook = _users_hook(module, base)
    passes_gradients_on = alone and trainer.accumulate_grad_batches == 1 and not trainer.gradient_clip_val and not hook
    kernel = None  # our fused optimizer, if nothing else reads the gradients
    if passes_gradients_on and isinstance(optimizer, Optimizer) and optimizer.fused:
        kernel = optimizer if trainer.optimizers == [optimizer] else None
    obstacle = hook or _other_obstacle(module)

    if not module.on_gpu:
        if kernel is None:
            return Plan()
        records = config.cuda_graph and not obstacle and _recording_pays(config.model, network_of(module))
        sparse = config.model.head not in config.model.own_parts  # a user's head gives a tied matrix a dense one
        return Plan(
            sparse_gradients=sparse,
            rows_may_lag=sparse and reads_only_used_rows(module, base),
            replayed_length=config.model.bptt if records else None,
        )

    if not config.cuda_graph:
        return Plan()
    if obstacle:
        module.print(f"Training without a CUDA graph, which is slower, because {obstacle}.")
        return Plan()
    scaler = loop_state.loss_scaler(trainer)
    has_fixed_options = not trainer.lr_scheduler_configs  # a scheduler may change the betas, which a graph holds
    holds_update = kernel is not None and scaler is None and len(kernel.param_groups) == 1 and has_fixed_options
    return Plan(
        replayed_length=config.model.bptt,
        every_length=config.model.vary_bptt,
        optimizer=kernel if holds_update else None,
        through_autograd=not alone or scaler is not None,
        scaler=scaler,
    )


def reads_only_used_rows(module: LightningModule, base: type[LightningModule]) -> bool:
    """Whether, from one step to the next, nothing reads the vocabulary's rows but the sampled softmax and the lookup.

    Before a validation, a checkpoint, an epoch's end or an error, every row is caught up.
    """
    trainer = module.trainer
    if type(module) is not base or _has_replaced_method(module) or _other_obstacle(module):
        return False
    if module.get_submodule("objective").sampler is None or has_hooks(
        list(module.modules()), list(module.parameters())
    ):
        return False
    data = [trainer.train_dataloader, getattr(trainer, "datamodule", None)]
    if not all(_is_our_own(source) for source in data if source is not None):
        return False
    if any(each._optimizer_step_pre_hooks or each._optimizer_step_post_hooks for each in trainer.optimizers):
        return False
    return not any(map(_may_read_weights, loop_state.callbacks_of(trainer)))


def _may_read_weights(callback: Callback) -> bool:
    """Whether it runs between two steps, and its own class does not say that it leaves the weights alone."""
    runs_between_steps = any(is_overridden(hook, callback) for hook in _BATCH_HOOKS + _GRADIENT_HOOKS)
    return runs_between_steps and bool(vars(type(callback)).get("reads_weights_between_steps", True))


def _recording_pays(recipe: Recipe, network: LanguageModel) -> bool:
    flops_per_word = training_flops(network, recipe.output_words(network.vocab_size))
    return not recipe.vary_bptt and flops_per_word * recipe.batch_size * recipe.bptt <= _MOST_RECORDED_FLOPS


def _users_hook(module: LightningModule, base: type[LightningModule]) -> str | None:
    """Names a hook of the user's that takes part in a step, if there is one."""
    for hook in _GRADIENT_HOOKS + _STEP_HOOKS:
        if is_overridden(hook, module, base):
            return f"{type(module).__name__} has {hook}"
    for callback in loop_state.callbacks_of(module.trainer):
        for hook in _GRADIENT_HOOKS:
            if is_overridden(hook, callback) and not _is_our_own(callback):
                return f"{type(callback).__name__} has {hook}"
    return None


def _other_obstacle(module: LightningModule) -> str | None:
    """Names whatever else would notice a replay, if anything would."""
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    parts: list[nn.Module] = [*network_of(module).modules(), *module.get_submodule("objective").modules()]
    for part in parts:
        if not _is_our_own(part) or _has_replaced_method(part):
            return f"{type(part).__name__} runs code of your own"
    return None


def _is_our_own(thing: object) -> bool:
    return type(thing).__module__.startswith("lm.") or type(thing) in _TORCHS_IN_BLOCKS


def _has_replaced_method(part: nn.Module) -> bool:
    return any(callable(getattr(type(part), name, None)) for name in vars(part))
