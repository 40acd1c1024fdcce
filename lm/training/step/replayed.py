"""What a CUDA graph and a CPU's recording share: fixed tensors that each window is copied into and out of."""

import torch
from torch import Tensor, nn

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.training.objective import Objective


class ReplayedPasses:
    """Replays the passes for one shape of window. Masks and sampled words are drawn anew at each replay."""

    _loss: Tensor
    _final: State

    def __init__(self, model: LanguageModel, objective: Objective, window: Window, state: State) -> None:
        self._model = model
        self._objective = objective
        self._window = window.with_tensors(torch.clone)
        self._state = [part.clone() for part in state]
        self._weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._modules = [*model.modules(), *objective.modules()]
        self._all_weights = list(model.parameters())
        self._attributes = self._present_attributes()  # held, so that no other object can get one's id
        self._fingerprint = self._present_fingerprint()

    def _present_attributes(self) -> list[object]:
        attributes: list[object] = []
        for module in self._modules:
            attributes += vars(module).values()
            attributes += module._parameters.values()
            attributes += module._modules.values()
        return attributes

    def _present_fingerprint(self) -> tuple[object, ...]:
        attributes = list(map(id, self._present_attributes()))
        weights = [(weight.data_ptr(), weight.requires_grad) for weight in self._all_weights]
        return attributes, weights, torch.is_autocast_enabled(self._model.device.type), torch.get_num_threads()

    def is_outdated(self, model: LanguageModel, objective: Objective) -> bool:
        """Whether someone has set a rate, frozen a weight or otherwise changed what was recorded."""
        if model is not self._model or objective is not self._objective:
            return True
        return self._present_fingerprint() != self._fingerprint

    def fits(self, window: Window) -> bool:
        return window.inputs.shape == self._window.inputs.shape and not has_hooks(self._modules, self._weights)

    def replay(self, window: Window, state: State) -> tuple[Tensor, State]:
        """Runs the window, and returns the loss and the next state. The gradients wait for `add_gradients`."""
        torch._foreach_copy_(self._window.tensors(), window.tensors())
        torch._foreach_copy_(self._state, state)
        self._run()
        return self._loss.clone(), self._final_to_hand_out()

    def _final_to_hand_out(self) -> State:
        """Copies the state, since an optimizer such as L-BFGS may ask for the next window several times."""
        copies = [torch.empty_like(part) for part in self._final]
        if copies:
            torch._foreach_copy_(copies, self._final)
        return copies

    def _run(self) -> None:
        """Fills `_loss`, `_final` and the gradients from `_window` and `_state`."""
        raise NotImplementedError

    def add_gradients(self, share: float) -> None:
        raise NotImplementedError


def has_hooks(modules: list[nn.Module], weights: list[Tensor]) -> bool:
    """Whether any of these has a hook of torch's, which a replay would not call."""
    if nn.modules.module._has_any_global_hook():
        return True
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
