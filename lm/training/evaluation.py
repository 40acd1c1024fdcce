"""The loss of a validation or a test, summed window by window."""

import torch

from lm.data.batches import PADDING, Window
from lm.data.vocabulary import UNK_ID
from lm.model import LanguageModel, State
from lm.model.perplexity import read_window


class LossTotal:
    """Reads a split's windows in order, from a state of its own."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)  # the loss and the tokens
        self.unknown_sums = torch.zeros_like(self.sums)  # those of the <unk> targets
        self.has_read = False  # it stays so under a subclass's own `validation_step` or `test_step`
        self._state: State | None = None

    def read(self, model: LanguageModel, window: Window) -> None:
        self.has_read = True
        if window.inputs.numel() == 0:  # there are more processes than streams
            return
        losses, _, self._state = read_window(model, window, self._state)
        self.sums[0] += losses.sum(dtype=torch.float64)
        self.sums[1] += len(losses)
        targets = window.targets[window.targets != PADDING] if window.padded else window.targets.flatten()
        is_unknown = targets.to(losses.device) == UNK_ID
        self.unknown_sums[0] += losses.where(is_unknown, 0).sum(dtype=torch.float64)
        self.unknown_sums[1] += is_unknown.sum()
