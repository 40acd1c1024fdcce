"""Replays a window's forward and backward passes on a CPU, without most of the Python in a small model's step."""

import torch

from lm.data.batches import Window
from lm.kernels.arena import Arena
from lm.kernels.recording import Recording
from lm.model import LanguageModel, State
from lm.training.objective import Objective, WordsHook
from lm.training.step.replayed import ReplayedPasses


class RecordedPasses(ReplayedPasses):
    """Records the passes at the first replay, and repeats them at each later one, with the eager results."""

    def __init__(
        self,
        model: LanguageModel,
        objective: Objective,
        window: Window,
        state: State,
        before_reading: WordsHook,
        arena: Arena | None = None,
    ) -> None:
        super().__init__(model, objective, window, state)
        self._before_reading = before_reading
        self._arena = arena
        self._recording: Recording | None = None

    def fits(self, window: Window) -> bool:
        return super().fits(window) and not torch.autograd._profiler_enabled()

    def _run(self) -> None:
        if self._recording is None:
            self._record()
        else:
            self._recording.repeat()

    def _final_to_hand_out(self) -> State:
        """Returns the state without a copy. A recorded window runs only once, so the next may overwrite it."""
        return self._final

    def _record(self) -> None:
        with Recording(self._arena) as recording:
            value, self._loss, self._final = self._objective(
                self._model, self._window, self._state, self._before_reading
            )
            with torch.autocast("cpu", enabled=False):
                self._gradients = torch.autograd.grad(value, self._weights, allow_unused=True)
        self._recording = recording

    def add_gradients(self, share: float) -> None:
        """Gives the weights the recording's own tensors as gradients. The next replay overwrites them."""
        assert share == 1, "accumulated windows are not recorded"
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
