"""The forward and backward passes over training windows, with the state carried from each to the next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.system.errors import warn
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.step.graphed import GraphedPasses
from lm.training.step.recorded import RecordedPasses
from lm.training.step.replayed import ReplayedPasses


@dataclass(frozen=True)
class GraphOptions:
    """How a GPU replays."""

    every_length: bool = False  # has a graph of its own
    optimizer: Optimizer | None = None  # whose step is part of the graph
    through_autograd: bool = False
    scaler: torch.amp.GradScaler | None = None


class Passes:
    def __init__(self) -> None:
        self.state: State = []  # after the latest window
        self.replayed_steps: int | None = None  # windows of this length are replayed, as a CUDA graph or a recording
        self.options = GraphOptions()
        self._state_before: State = []
        self._replays: dict[int, ReplayedPasses] = {}  # by length
        self._replayed: ReplayedPasses | None = None  # if its gradients are waiting

    def move_on(self, model: LanguageModel, window: Window, starts_epoch: bool) -> None:
        """Until the next call, `forward` starts from the present state, however often an optimizer asks for it."""
        if starts_epoch:
            self.state = model.initial_state(window.inputs.shape[1])
        self._state_before = self.state

    def forward(self, model: LanguageModel, objective: Objective, window: Window) -> tuple[Tensor, Tensor]:
        """What to pass to `backward`, and the mean loss per token."""
        self._replayed = None
        passes = self._replay_for(model, objective, window)
        if passes is None:
            value, loss, self.state = objective(model, window, self._state_before)
            return value, loss
        if isinstance(passes, GraphedPasses) and self.options.scaler is not None:
            passes.loss_scale.copy_(self.options.scaler.scale(torch.ones_like(passes.loss_scale)))
        loss, self.state = passes.replay(window, self._state_before)
        if isinstance(passes, GraphedPasses) and self.options.through_autograd:
            return passes.differentiable(loss), loss
        self._replayed = passes
        return loss, loss

    def _replay_for(self, model: LanguageModel, objective: Objective, window: Window) -> ReplayedPasses | None:
        steps = len(window.inputs)
        if self.replayed_steps is None or (steps != self.replayed_steps and not self.options.every_length):
            return None
        if steps not in self._replays:
            self._replays[steps] = self._new_replay(model, objective, window)
        passes = self._replays[steps]
        if passes.is_outdated(model, objective):
            if window.inputs.is_cuda:
                warn("the model has changed, so training goes on without a CUDA graph; change it before `fit`")
            self.stop_replaying()  # it may change at every step, and recording costs more than one
            return None
        return passes if passes.fits(window) else None

    def _new_replay(self, model: LanguageModel, objective: Objective, window: Window) -> ReplayedPasses:
        if not window.inputs.is_cuda:
            return RecordedPasses(model, objective, window, self._state_before)
        captured = (
            passes for passes in self._replays.values() if isinstance(passes, GraphedPasses) and passes.is_captured
        )
        sibling = next(captured, None)
        return GraphedPasses(model, objective, window, self._state_before, self.options.optimizer, sibling)

    def backward(self, value: Tensor, windows_in_step: int) -> None:
        """Lightning has divided `value` by the windows in a step. A replay's gradients are divided here."""
        if self._replayed is None:
            value.backward()
        else:
            self._replayed.add_gradients(1 / windows_in_step)

    def drop_replays(self) -> None:
        """They hold the weights' addresses, which change when they leave the device."""
        self._replays = {}
        self._replayed = None

    def stop_replaying(self) -> None:
        self.drop_replays()
        self.replayed_steps = None
        self.options = GraphOptions()

    def __getstate__(self) -> dict[str, object]:
        """A copy of the module makes replays of its own."""
        return vars(self) | {"_replays": {}, "_replayed": None, "options": GraphOptions()}
