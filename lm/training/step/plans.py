"""Chooses the fast paths that nobody would notice: sparse updates and a recording on a CPU, graphs on a GPU."""

import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn

from lm.model import LanguageModel
from lm.model.sizes import training_flops
from lm.ops.sampling import Sampler
from lm.training import loop_state
from lm.training.built_in_callback import reads_weights_between_steps
from lm.training.config import Config
from lm.training.datamodule import TextDataModule
from lm.training.loaders import TrainingWindows
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.step.replayed import has_hooks
from lm.training.weights import network_of, trainable_weights, weights_of

# Whoever has one of these may need a true loss to differentiate, or keep a gradient that a replay would overwrite.
_GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_STEP_HOOKS = ("training_step", "backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_MOST_RECORDED_FLOPS = 30e9  # a recording holds every tensor of a step, which pays only where the step is short


@dataclass(frozen=True)
class Plan:
    """Says how windows are run. By default they run eagerly, with dense gradients."""

    sparse_gradients: bool = False
    rows_may_lag: bool = False  # the optimizer leaves behind the rows of the words that a step does not use
    replayed_lengths: Container[int] = ()  # windows of these lengths are replayed
    optimizer: Optimizer | None = None  # one whose step is part of the graph
    through_autograd: bool = False  # the graph's gradients reach the weights by `backward`
    scaler: torch.amp.GradScaler | None = None

    def replays(self, length: int) -> bool:
        return length in self.replayed_lengths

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
        records = config.cuda_graph and not obstacle
        sparse = config.model.head not in config.model.own_parts  # a user's head gives a tied matrix a dense one
        return Plan(
            sparse_gradients=sparse,
            rows_may_lag=sparse and reads_only_used_rows(module, base),
            replayed_lengths=_recorded_lengths(config, network_of(module)) if records else (),
        )

    if not config.cuda_graph:
        return Plan()
    if obstacle:
        module.print(f"Training without a CUDA graph, which is slower, because {obstacle}.")
        return Plan()
    if not alone:
        # Lightning builds DDP on another stream, and torch warns that this may break a capture. Our graph uses
        # detached aliases of the weights, so DDP's gradient accumulators are not captured.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    scaler = loop_state.loss_scaler(trainer)
    has_fixed_options = not trainer.lr_scheduler_configs  # a scheduler may change the betas, which a graph holds
    holds_update = kernel is not None and scaler is None and len(kernel.param_groups) == 1 and has_fixed_options
    return Plan(
        replayed_lengths=range(sys.maxsize) if config.model.vary_bptt or config.data.by_line else [config.model.bptt],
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
    if module.get_submodule("objective").sampler is None:
        return False
    if has_hooks(list(module.modules()), list(module.parameters())):
        return False
    data = [trainer.train_dataloader, getattr(trainer, "datamodule", None)]
    if any(type(source) not in (TrainingWindows, TextDataModule) for source in data if source is not None):
        return False
    if any(each._optimizer_step_pre_hooks or each._optimizer_step_post_hooks for each in trainer.optimizers):
        return False
    return not any(map(_may_read_weights, _added_callbacks(module)))


def _added_callbacks(module: LightningModule) -> list[Callback]:
    """Returns the Trainer's callbacks, except the two that are part of the module."""
    keepers = cast(list[Callback], module.keepers)
    return [callback for callback in loop_state.callbacks_of(module.trainer) if callback not in keepers]


def _may_read_weights(callback: Callback) -> bool:
    runs_between_steps = any(is_overridden(hook, callback) for hook in _BATCH_HOOKS + _GRADIENT_HOOKS)
    return runs_between_steps and reads_weights_between_steps(callback)


def _recorded_lengths(config: Config, network: LanguageModel) -> Container[int]:
    """Returns the window lengths for which recording and replaying a step is worthwhile."""
    recipe = config.model
    flops_per_word = training_flops(network, recipe.output_words(network.vocab_size))
    longest = int(_MOST_RECORDED_FLOPS / (flops_per_word * recipe.batch_size))
    if config.data.by_line:
        return range(longest + 1)
    return [recipe.bptt] if recipe.bptt <= longest and not recipe.vary_bptt else []


def _users_hook(module: LightningModule, base: type[LightningModule]) -> str | None:
    """Names a hook of a subclass or a callback that takes part in a step, if there is one."""
    for hook in _GRADIENT_HOOKS + _STEP_HOOKS:
        if is_overridden(hook, module, base):
            return f"{type(module).__name__} has {hook}"
    for callback in _added_callbacks(module):
        for hook in _GRADIENT_HOOKS:
            if is_overridden(hook, callback):
                return f"{type(callback).__name__} has {hook}"
    return None


def _other_obstacle(module: LightningModule) -> str | None:
    """Names whatever else would notice a replay, if anything would."""
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    network = network_of(module)
    objective = module.get_submodule("objective")
    if paths := network.architecture.imported_paths:
        return f"{paths[0]} is code of your own"
    if (changed := network.changed_part()) is not None:
        return f"the network's {changed} has been changed"
    is_built_in = type(network) is LanguageModel and {type(part) for part in objective.modules()} <= {
        Objective,
        Sampler,
    }
    if not is_built_in or any(map(_has_replaced_method, [*network.modules(), *objective.modules()])):
        return "the network or its loss runs code of your own"
    return None


def _has_replaced_method(part: nn.Module) -> bool:
    return any(callable(getattr(type(part), name, None)) for name in vars(part))
