"""Replays a window's forward and backward passes as one CUDA graph."""

import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.training.objective import Objective
from lm.training.replayed import ReplayedPasses


class GraphedPasses(ReplayedPasses):
    def __init__(self, model: LanguageModel, objective: Objective, window: Window, state: State) -> None:
        super().__init__(model, window, state)
        mixed = torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda")

        def passes() -> tuple[Tensor, State, tuple[Tensor, ...]]:
            # A cached cast would be made once and never follow the weights.
            with torch.autocast("cuda", dtype, enabled=mixed, cache_enabled=False):
                value, loss, final = objective(model, self._window, self._state)
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(value, self._weights)
            return loss, final, tuple(gradient.contiguous() for gradient in gradients)

        # Capturing must leave the random state where an eager step would have found it.
        with torch.random.fork_rng([model.device]):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):  # libraries make their handles and workspaces at first use
                    passes()
            torch.cuda.current_stream().wait_stream(stream)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._loss, self._final, self._gradients = passes()

    def _run(self) -> None:
        self._graph.replay()

    def add_gradients(self, share: float) -> None:
        """With a share of 1 the weights get the graph's own tensors, which the next replay overwrites."""
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            if share == 1:
                weight.grad = gradient
            elif weight.grad is None:
                weight.grad = gradient * share
            else:
                weight.grad.add_(gradient, alpha=share)

    def __call__(self, window: Window, state: State) -> tuple[Tensor, State]:
        """Replays the window and sets the gradients."""
        loss, state = self.replay(window, state)
        self.add_gradients(1)
        return loss, state
