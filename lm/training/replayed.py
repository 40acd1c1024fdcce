"""What a CUDA graph and a CPU's recording share: fixed tensors that each window is copied into and out of."""

from torch import Tensor

from lm.data.batches import Window
from lm.model import LanguageModel, State


class ReplayedPasses:
    """For one shape of window. Masks and sampled words are drawn anew at each replay."""

    _loss: Tensor
    _final: State

    def __init__(self, model: LanguageModel, window: Window, state: State) -> None:
        self._window = Window(window.inputs.clone(), window.targets.clone())
        self._state = [part.clone() for part in state]
        self._weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]

    def fits(self, window: Window) -> bool:
        return window.inputs.shape == self._window.inputs.shape

    def replay(self, window: Window, state: State) -> tuple[Tensor, State]:
        """The loss and the next state. The gradients wait for `add_gradients`."""
        self._window.inputs.copy_(window.inputs)
        self._window.targets.copy_(window.targets)
        for static, part in zip(self._state, state, strict=True):
            static.copy_(part)
        self._run()
        return self._loss.clone(), [part.clone() for part in self._final]

    def _run(self) -> None:
        """Fills `_loss`, `_final` and the gradients from `_window` and `_state`."""
        raise NotImplementedError

    def add_gradients(self, share: float) -> None:
        raise NotImplementedError
