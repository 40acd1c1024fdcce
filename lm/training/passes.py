"""The forward and backward passes over training windows, with the state carried from each to the next."""

from torch import Tensor

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.training.graph import GraphedPasses
from lm.training.objective import Objective
from lm.training.recorded import RecordedPasses
from lm.training.replayed import ReplayedPasses


class Passes:
    def __init__(self) -> None:
        self.state: State = []  # after the latest window
        self.graph_steps: int | None = None  # windows of this length are replayed, as a CUDA graph or a recording
        self._state_before: State = []
        self._graph: ReplayedPasses | None = None
        self._replayed: ReplayedPasses | None = None

    def move_on(self, model: LanguageModel, window: Window, starts_epoch: bool) -> None:
        """Until the next call, `forward` starts from the present state, however often an optimizer asks for it."""
        if starts_epoch:
            self.state = model.initial_state(window.inputs.shape[1])
        self._state_before = self.state

    def forward(self, model: LanguageModel, objective: Objective, window: Window) -> tuple[Tensor, Tensor]:
        """What to pass to `backward`, and the mean loss per token."""
        if isinstance(self._graph, RecordedPasses) and self._graph.is_outdated(model, objective):
            self.stop_replaying()  # it may change at every step, and recording costs more than one
        if self._graph is None and len(window.inputs) == self.graph_steps:
            kind = GraphedPasses if window.inputs.is_cuda else RecordedPasses
            self._graph = kind(model, objective, window, self._state_before)
        if self._graph is not None and self._graph.fits(window):
            self._replayed = self._graph
            loss, self.state = self._graph.replay(window, self._state_before)
            return loss, loss
        self._replayed = None
        value, loss, self.state = objective(model, window, self._state_before)
        return value, loss

    def backward(self, value: Tensor, windows_in_step: int) -> None:
        """Lightning has divided `value` by the windows in a step. A graph's gradients are divided here."""
        if self._replayed is None:
            value.backward()
        else:
            self._replayed.add_gradients(1 / windows_in_step)

    def drop_graph(self) -> None:
        """It holds the weights' addresses, which change when they leave the device."""
        self._graph = None
        self._replayed = None

    def stop_replaying(self) -> None:
        self.drop_graph()
        self.graph_steps = None

    def __getstate__(self) -> dict[str, object]:
        """A copy of the module makes a graph of its own."""
        return vars(self) | {"_graph": None, "_replayed": None}
