"""The loss of a validation or a test, summed window by window."""

import torch

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.model.perplexity import read_window


class LossTotal:
    """Reads a split's windows in order, from a state of its own."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)  # the loss and the tokens
        self._state: State | None = None

    def read(self, model: LanguageModel, window: Window) -> None:
        if window.inputs.numel() == 0:  # there are more processes than streams
            return
        losses, _, self._state = read_window(model, window, self._state)
        self.sums[0] += losses.sum(dtype=torch.float64)
        self.sums[1] += len(losses)
