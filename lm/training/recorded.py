"""Replays a window's forward and backward passes on a CPU, without most of the Python in a small model's step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lm.data.batches import Window
from lm.kernels.recording import Recording
from lm.model import LanguageModel, State
from lm.training.objective import Objective
from lm.training.replayed import ReplayedPasses

if TYPE_CHECKING:
    from lm.training.module import LanguageModelModule

_MOST_FLOPS = 30e9  # a recording holds every tensor of a step, which pays only where the step is short
# Whoever has one of these may need a true loss to differentiate, or keep a gradient that a replay would overwrite.
_GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_STEP_HOOKS = ("training_step", "backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad")


def suits(module: LanguageModelModule, base: type[LanguageModelModule]) -> bool:
    """Whether a recording pays, and no code of the user's would notice it."""
    recipe = module.recipe
    flops_per_word = recipe.training_flops(recipe.output_words(module.model.vocab_size))
    if recipe.vary_bptt or flops_per_word * recipe.batch_size * recipe.bptt > _MOST_FLOPS:
        return False
    parts = [*module.model.modules(), *module.objective.modules()]
    if torch.is_anomaly_enabled() or not all(map(_is_our_own, parts)):
        return False
    if any(is_overridden(hook, module, base) for hook in _GRADIENT_HOOKS + _STEP_HOOKS):
        return False
    callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
    return not any(is_overridden(hook, callback) for callback in callbacks for hook in _GRADIENT_HOOKS)


def _is_our_own(part: nn.Module) -> bool:
    has_replaced_method = any(callable(getattr(type(part), name, None)) for name in vars(part))
    return type(part).__module__.startswith("lm.") and not has_replaced_method


class RecordedPasses(ReplayedPasses):
    """The first replay is the one that is recorded, and all give the usual results."""

    def __init__(self, model: LanguageModel, objective: Objective, window: Window, state: State) -> None:
        super().__init__(model, window, state)
        self._model = model
        self._objective = objective
        self._recording: Recording | None = None
        self._modules = [*model.modules(), *objective.modules()]
        self._all_weights = list(model.parameters())
        self._attributes = self._present_attributes()  # held, so that no other object can get one's id
        self._premises = self._present_premises()

    def _present_attributes(self) -> list[object]:
        attributes: list[object] = []
        for module in self._modules:
            attributes += vars(module).values()
            attributes += module._parameters.values()
            attributes += module._modules.values()
        return attributes

    def _present_premises(self) -> tuple[object, ...]:
        attributes = list(map(id, self._present_attributes()))
        weights = [(weight.data_ptr(), weight.requires_grad) for weight in self._all_weights]
        return attributes, weights, torch.is_autocast_enabled("cpu"), torch.get_num_threads()

    def is_outdated(self, model: LanguageModel, objective: Objective) -> bool:
        """Whether someone has set a rate, frozen a weight or otherwise changed what was recorded."""
        if model is not self._model or objective is not self._objective:
            return True
        return self._present_premises() != self._premises

    def fits(self, window: Window) -> bool:
        if not super().fits(window) or torch.autograd._profiler_enabled():
            return False
        return not _has_hooks(self._modules, self._weights)

    def _run(self) -> None:
        if self._recording is None:
            self._record()
        else:
            self._recording.repeat()

    def _record(self) -> None:
        with Recording() as recording:
            value, self._loss, self._final = self._objective(self._model, self._window, self._state)
            with torch.autocast("cpu", enabled=False):
                self._gradients = torch.autograd.grad(value, self._weights, allow_unused=True)
        self._recording = recording

    def add_gradients(self, share: float) -> None:
        """The weights get the recording's own tensors, which the next replay overwrites."""
        assert share == 1, "accumulated windows are not recorded"
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient


def _has_hooks(modules: list[nn.Module], weights: list[Tensor]) -> bool:
    """A replay would not call them."""
    if nn.modules.module._has_any_global_hook():
        return True
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
