"""Replays a window's forward and backward passes, and where it can the update, as one CUDA graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lm.data.batches import Window
from lm.kernels import cuda_graphs
from lm.model import LanguageModel, State
from lm.ops.update import Rule, update
from lm.system.errors import BackendError, first_line, is_out_of_memory
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.step.replayed import ReplayedPasses


class _ModelWithObjective(nn.Module):
    def __init__(self, model: LanguageModel, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, window: Window, state: State) -> tuple[Tensor, Tensor, State]:
        return self.objective.forward(self.model, window, state)


class GraphedPasses(ReplayedPasses):
    """Replays a CUDA graph, with the step of a fused `optimizer`.

    It shares memory with a `sibling` of another length.
    """

    def __init__(
        self,
        model: LanguageModel,
        objective: Objective,
        window: Window,
        state: State,
        optimizer: Optimizer | None = None,
        sibling: "GraphedPasses | None" = None,
    ) -> None:
        super().__init__(model, objective, window, state)
        self._optimizer = optimizer
        self._sibling = sibling
        self._varying = torch.zeros(4, dtype=torch.float64, device=model.device)  # see `Rule.varying`
        self.loss_scale = torch.ones((), device=model.device)  # for float16
        self._gradients: Sequence[Tensor] = ()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured_with: tuple[object, ...] = ()  # all of the optimizer that is fixed in the graph

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def _passes(self) -> Sequence[Tensor]:
        # Other names for the weights, or autograd would wait for the stream on which they were first used.
        trained = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        aliases = {f"model.{name}": weight.detach().requires_grad_() for name, weight in trained.items()}
        loss = _ModelWithObjective(self._model, self._objective)
        mixed = torch.is_autocast_enabled("cuda")
        # A cached cast would be made once and never follow the weights.
        with torch.autocast("cuda", torch.get_autocast_dtype("cuda"), enabled=mixed, cache_enabled=False):
            value, self._loss, self._final = torch.func.functional_call(loss, aliases, (self._window, self._state))
        with torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(value, list(aliases.values()), self.loss_scale, materialize_grads=True)
        return [gradient.contiguous() for gradient in gradients]

    def _capture(self, rule: Rule | None) -> torch.cuda.CUDAGraph:
        device = self._model.device
        optimizer = self._optimizer
        slots = []
        if optimizer is not None:
            slots = [optimizer.slot(optimizer.param_groups[0], weight, weight) for weight in self._weights]
        relative = self._graph if self._sibling is None else self._sibling._graph
        # Capturing must leave the random state where an eager step would have found it.
        with torch.random.fork_rng([device]):
            cuda_graphs.warm_up(device, self._passes)
            with cuda_graphs.capturing(device, relative) as graph:
                gradients = self._passes()
                if rule is not None:
                    slots = [slot._replace(gradient=gradient) for slot, gradient in zip(slots, gradients, strict=True)]
                    self._norms = update(slots, rule, fused=True, varying=self._varying)
                elif self._sibling is None:
                    self._gradients = gradients
                else:  # or each length would hold gradients of its own
                    self._gradients = self._sibling._gradients
                    torch._foreach_copy_(list(self._gradients), list(gradients))
        return graph

    def _run(self) -> None:
        optimizer = self._optimizer
        rule = None
        fixed_rule: tuple[object, ...] = ()
        if optimizer is not None:
            group = optimizer.param_groups[0]
            rule = optimizer.next_rule(group)
            fixed_rule = (rule.clip, rule.beta1, rule.beta2, rule.average_share > 0, group["weight_decay"])
        if self._graph is None or (fixed_rule, self._state_addresses()) != self._captured_with:
            self._graph = self._capture_or_explain(rule)
            self._captured_with = (fixed_rule, self._state_addresses())
        if optimizer is None or rule is None:
            self._graph.replay()
            return
        self._varying.copy_(rule.varying(), non_blocking=True)
        self._graph.replay()
        optimizer.norms = self._norms.clone()
        optimizer.weights_with_norms = self._weights
        torch.autograd.graph.increment_version(self._weights)

    def _state_addresses(self) -> list[int]:
        """Returns where the optimizer keeps its state. That changes if someone clears or reloads it."""
        if self._optimizer is None:
            return []
        return [part.data_ptr() for state in self._optimizer.state.values() for part in state.values()]

    def _capture_or_explain(self, rule: Rule | None) -> torch.cuda.CUDAGraph:
        try:
            return self._capture(rule)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = first_line(error.__context__ or error)
            raise BackendError(
                f"the step cannot be captured as a CUDA graph ({cause}); use cuda_graph=false"
            ) from error

    def add_gradients(self, share: float) -> None:
        """Adds the replayed gradients. A share of 1 gives the graph's own tensors, which the next replay overwrites."""
        if self._optimizer is not None:
            return
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            if share == 1:
                weight.grad = gradient
            elif weight.grad is None:
                weight.grad = gradient * share
            else:
                weight.grad.add_(gradient, alpha=share)

    def differentiable(self, loss: Tensor) -> Tensor:
        """Returns the loss with the replayed gradients behind it, so that DDP and float16's scaler see them arrive."""
        result: Tensor = _ReplayedLoss.apply(loss, self._gradients, self.loss_scale, *self._weights)
        return result

    def __call__(self, window: Window, state: State) -> tuple[Tensor, State]:
        """Replays the window and sets the gradients."""
        loss, state = self.replay(window, state)
        self.add_gradients(1)
        return loss, state


class _ReplayedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], loss_scale: Tensor, *weights: Tensor) -> Tensor:
        ctx.gradients = list(gradients)
        ctx.loss_scale = loss_scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(ctx.gradients, upstream / ctx.loss_scale)
