"""Chooses what a Trainer's settings allow: sparse gradients and a recording on a CPU, and graphs on a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytorch_lightning.strategies import SingleDeviceStrategy

from lm.training.optim.fused import Optimizer
from lm.training.step import recorded
from lm.training.step.passes import GraphOptions
from lm.training.step.replayed import obstacle

if TYPE_CHECKING:
    from lm.training.module import LanguageModelModule


def choose(module: LanguageModelModule, base: type[LanguageModelModule]) -> None:
    """`base` is wordlm's own class, by which the hooks that a subclass overrides are told."""
    trainer = module.trainer
    alone = isinstance(trainer.strategy, SingleDeviceStrategy)  # DDP must see dense gradients arrive
    only_the_update_reads_gradients = alone and trainer.accumulate_grad_batches == 1 and not trainer.gradient_clip_val
    sparse = module.updater.takes_sparse_gradients and only_the_update_reads_gradients and not module.on_gpu
    module.model.sparse_gradients = sparse
    module.passes.stop_replaying()
    if not module.config.cuda_graph:
        return
    if not module.on_gpu:
        if sparse and recorded.suits(module, base):  # a recording needs all that sparse gradients do
            module.passes.replayed_steps = module.recipe.bptt
        return
    if reason := obstacle(module, base):
        module.print(f"Training without a CUDA graph, which is slower, because {reason}.")
        return
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    optimizer = module.optimizer
    has_kernel = isinstance(optimizer, Optimizer) and optimizer.fused
    holds_update = has_kernel and only_the_update_reads_gradients and scaler is None
    module.passes.replayed_steps = module.recipe.bptt
    module.passes.options = GraphOptions(
        every_length=module.recipe.vary_bptt,
        optimizer=optimizer if isinstance(optimizer, Optimizer) and holds_update else None,
        through_autograd=not alone or scaler is not None,
        scaler=scaler,
    )
