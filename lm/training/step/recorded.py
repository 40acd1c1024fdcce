"""Replays a window's forward and backward passes on a CPU, without most of the Python in a small model's step."""

import torch

from lm.data.batches import Window
from lm.kernels.recording import Recording
from lm.model import LanguageModel, State
from lm.training.objective import Objective
from lm.training.step.replayed import ReplayedPasses


class RecordedPasses(ReplayedPasses):
    """Records the passes at the first replay, and repeats them at each later one, with the eager results."""

    def __init__(self, model: LanguageModel, objective: Objective, window: Window, state: State) -> None:
        super().__init__(model, objective, window, state)
        self._recording: Recording | None = None

    def fits(self, window: Window) -> bool:
        return super().fits(window) and not torch.autograd._profiler_enabled()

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
        """Gives the weights the recording's own tensors as gradients. The next replay overwrites them."""
        assert share == 1, "accumulated windows are not recorded"
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
