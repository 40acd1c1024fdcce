"""Replays a training window's forward and backward passes, from a CPU's recording or as a CUDA graph."""

from collections import Counter
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from lm.data.batches import Window
from lm.kernels.arena import Arena
from lm.model import LanguageModel, State
from lm.system.errors import warn
from lm.training.config import Config
from lm.training.ledger import Ledger
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.optim.updates import Updates
from lm.training.step.graphed import GraphedPasses
from lm.training.step.plans import Plan, choose_plan, reads_only_used_rows
from lm.training.step.recorded import RecordedPasses
from lm.training.step.replayed import ReplayedPasses
from lm.training.weights import network_of

_TIMES_BEFORE_A_REPLAY = 3
_MOST_REPLAYS = 128


class StepRunner:
    """Carries the network's state from each window to the next. It replays only what gives the eager result."""

    def __init__(self, config: Config, ledger: Ledger, updates: Updates, base: type[LightningModule]) -> None:
        """`base` is wordlm's module class, against which a subclass's overridden hooks are found."""
        self.state: State = []  # after the latest window
        self.state_before: State = []  # before the latest window
        self._config = config
        self._ledger = ledger
        self._updates = updates
        self._base = base
        self._plan: Plan | None = None  # chosen at the first window of each `fit`
        self._replays: dict[object, ReplayedPasses] = {}  # by the window's shape
        self._seen: Counter[object] = Counter()  # how often each shape of line batch has occurred in this epoch
        self._arena: Arena | None = None  # memory that the recordings of line batches share
        self._replayed: ReplayedPasses | None = None  # if its gradients are waiting

    def begin_window(self, module: LightningModule, window: Window, starts_epoch: bool) -> None:
        """Saves the state that this window starts from, since an optimizer may evaluate the window several times."""
        model = network_of(module)
        if starts_epoch:
            self._seen.clear()
        if starts_epoch or window.starts_afresh:
            self.state = model.initial_state(window.inputs.shape[1])
        self.state_before = self.state
        if self._plan is None:
            self._plan = choose_plan(module, self._base, self._config, self._updates.optimizer)
            model.sparse_gradients = self._plan.sparse_gradients
        optimizer = self._updates.optimizer
        if self._plan.rows_may_lag and isinstance(optimizer, Optimizer) and not optimizer.rows_may_lag:
            # All rows have been caught up for someone, who may have changed the module.
            optimizer.rows_may_lag = reads_only_used_rows(module, self._base)

    def catch_up(self, words: Tensor) -> None:
        """Brings these words' rows up to date before they are read, if the optimizer has left them behind."""
        if isinstance(self._updates.optimizer, Optimizer):
            self._updates.optimizer.catch_up(words)

    def overrides(self, module: LightningModule, hook: str) -> bool:
        """Whether the module is of a subclass that has its own version of this hook."""
        return is_overridden(hook, module, self._base)

    def replay(self, model: LanguageModel, objective: Objective, window: Window) -> Tensor | None:
        """Replays the standard training step. Returns the value to pass to `backward`, or None if it cannot replay."""
        trainer = self._ledger.trainer  # This raises an error if the module's own callbacks are not running.
        if self._plan is not None and not self._plan.still_suits(trainer):
            self._stop_replaying()
        self._replayed = None
        passes = self._replay_for(model, objective, window)
        plan = self._plan
        if passes is None or plan is None:
            return None
        if plan.optimizer is not None:  # its step is taken along with the passes
            self._updates.begin_step(self._ledger)
        if isinstance(passes, GraphedPasses) and plan.scaler is not None:
            passes.loss_scale.copy_(plan.scaler.scale(torch.ones_like(passes.loss_scale)))
        loss, self.state = passes.replay(window, self.state_before)
        self._ledger.steps.note_loss(loss)
        if isinstance(passes, GraphedPasses) and plan.through_autograd:
            return passes.differentiable(loss)
        self._replayed = passes
        return loss

    def _replay_for(self, model: LanguageModel, objective: Objective, window: Window) -> ReplayedPasses | None:
        if self._plan is None or not self._plan.replays(len(window.inputs)):
            return None
        shape = window.shape()
        if shape not in self._replays:
            if window.counts is not None and not self._is_common(shape):
                return None
            self._replays[shape] = self._new_replay(self._plan, model, objective, window)
        passes = self._replays[shape]
        if passes.is_outdated(model, objective):
            if window.inputs.is_cuda:
                warn("the model has changed, so training goes on without a CUDA graph; change it before `fit`")
            self._stop_replaying()  # it may change at every step, and recording costs more than one
            return None
        return passes if passes.fits(window) else None

    def _is_common(self, shape: object) -> bool:
        """Counts one more line batch of this shape, and returns whether the shape is now worth recording.

        A recording costs several steps, so only shapes that recur get one.
        """
        self._seen[shape] += 1
        return self._seen[shape] >= _TIMES_BEFORE_A_REPLAY and len(self._replays) < _MOST_REPLAYS

    def _new_replay(self, plan: Plan, model: LanguageModel, objective: Objective, window: Window) -> ReplayedPasses:
        if not window.inputs.is_cuda:
            if window.counts is not None and self._arena is None:
                self._arena = Arena()
            return RecordedPasses(model, objective, window, self.state_before, self.catch_up, self._arena)
        graphs = [passes for passes in self._replays.values() if isinstance(passes, GraphedPasses)]
        sibling = next((graph for graph in graphs if graph.is_captured), None)
        optimizer = plan.optimizer if plan.updates_all_of(model) else None
        return GraphedPasses(model, objective, window, self.state_before, optimizer, sibling)

    def backward(self, value: Tensor, *args: Any, **kwargs: Any) -> None:
        """Gives the weights their gradients. Lightning has divided `value` by the windows in a step."""
        if self._replayed is None:
            value.backward(*args, **kwargs)
        else:
            self._replayed.add_gradients(1 / self._ledger.trainer.accumulate_grad_batches)

    def _stop_replaying(self) -> None:
        self._plan = Plan()
        self._replays = {}
        self._arena = None
        self._replayed = None

    def release(self, module: LightningModule) -> None:
        """Drops the plan and its replays. They hold the weights' addresses, which change when they leave the device."""
        self._stop_replaying()
        self._plan = None
        network_of(module).sparse_gradients = False

    def __getstate__(self) -> dict[str, object]:
        """A copy of the module makes replays of its own."""
        return vars(self) | {"_plan": None, "_replays": {}, "_arena": None, "_replayed": None}
