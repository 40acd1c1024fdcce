"""What a CUDA graph and a CPU's recording share: fixed tensors that each window is copied into and out of."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.training.objective import Objective

if TYPE_CHECKING:
    from lm.training.module import LanguageModelModule

# Whoever has one of these may need a true loss to differentiate, or keep a gradient that a replay would overwrite.
_GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_STEP_HOOKS = ("training_step", "backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad")


def obstacle(module: LanguageModelModule, base: type[LanguageModelModule]) -> str | None:
    """What would notice a replay, if anything would."""
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    for part in [*module.model.modules(), *module.objective.modules()]:
        if not _is_our_own(part):
            return f"{type(part).__name__} runs code of your own"
    for hook in _GRADIENT_HOOKS + _STEP_HOOKS:
        if is_overridden(hook, module, base):
            return f"{type(module).__name__} has {hook}"
    for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
        for hook in _GRADIENT_HOOKS:
            if is_overridden(hook, callback):
                return f"{type(callback).__name__} has {hook}"
    return None


def _is_our_own(part: nn.Module) -> bool:
    has_replaced_method = any(callable(getattr(type(part), name, None)) for name in vars(part))
    return type(part).__module__.startswith("lm.") and not has_replaced_method


class ReplayedPasses:
    """For one shape of window. Masks and sampled words are drawn anew at each replay."""

    _loss: Tensor
    _final: State

    def __init__(self, model: LanguageModel, objective: Objective, window: Window, state: State) -> None:
        self._model = model
        self._objective = objective
        self._window = Window(window.inputs.clone(), window.targets.clone())
        self._state = [part.clone() for part in state]
        self._weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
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
        return attributes, weights, torch.is_autocast_enabled(self._model.device.type), torch.get_num_threads()

    def is_outdated(self, model: LanguageModel, objective: Objective) -> bool:
        """Whether someone has set a rate, frozen a weight or otherwise changed what was recorded."""
        if model is not self._model or objective is not self._objective:
            return True
        return self._present_premises() != self._premises

    def fits(self, window: Window) -> bool:
        return window.inputs.shape == self._window.inputs.shape and not has_hooks(self._modules, self._weights)

    def replay(self, window: Window, state: State) -> tuple[Tensor, State]:
        """The loss and the next state. The gradients wait for `add_gradients`."""
        torch._foreach_copy_([self._window.inputs, self._window.targets], [window.inputs, window.targets])
        torch._foreach_copy_(self._state, state)
        self._run()
        results = [self._loss, *self._final]
        copies = [torch.empty_like(result) for result in results]
        torch._foreach_copy_(copies, results)
        return copies[0], copies[1:]

    def _run(self) -> None:
        """Fills `_loss`, `_final` and the gradients from `_window` and `_state`."""
        raise NotImplementedError

    def add_gradients(self, share: float) -> None:
        raise NotImplementedError


def has_hooks(modules: list[nn.Module], weights: list[Tensor]) -> bool:
    """A replay would not call them."""
    if nn.modules.module._has_any_global_hook():
        return True
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
