"""The losses and norms of the latest steps, and the sums over the epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lm.training.guard import Step, check_finite


@dataclass
class WindowLoss:
    tokens: int  # of all processes
    counted: int  # the tokens that count towards the loss
    loss: Tensor | None = None  # the mean over this process's tokens; None unless wordlm's `training_step` has run


class RecentSteps:
    def __init__(self) -> None:
        self.windows: list[WindowLoss] = []  # those whose gradients wait for the next step
        self.steps: list[Step] = []  # since the last log point
        self.losses: list[float] = []  # of those steps over all processes, as far as they have been read
        self.log_due = False
        self.epoch_loss = 0.0
        self.epoch_tokens = 0

    def begin_window(self, tokens: int, counted: int) -> None:
        if self.log_due:
            self.steps = []
            self.losses = []
            self.log_due = False
        self.windows.append(WindowLoss(tokens, counted))

    def note_loss(self, loss: Tensor) -> None:
        """Keeps the window's first loss. L-BFGS asks for the same window several times."""
        if self.windows[-1].loss is None:
            self.windows[-1].loss = loss

    @property
    def waiting_tokens(self) -> int:
        return sum(window.tokens for window in self.windows)

    @property
    def _waiting_counted(self) -> int:
        return sum(window.counted for window in self.windows)

    def add_step(self, number: int, rate: float, norms: Tensor | None, weights: list[Tensor]) -> None:
        """Makes one step of the waiting windows. `norms` are those of the gradients of `weights`."""
        self.steps.append(
            Step(number, self._waiting_loss(), self.waiting_tokens, rate, norms, weights, self._waiting_counted)
        )
        self.windows = []

    def _waiting_loss(self) -> Tensor | None:
        if len(self.windows) == 1:
            return self.windows[0].loss
        sums = [window.loss * window.counted for window in self.windows if window.loss is not None]
        if len(sums) < len(self.windows):
            return None
        return torch.stack(sums).sum() / self._waiting_counted

    @property
    def has_unread_losses(self) -> bool:
        return len(self.steps) > len(self.losses)

    def read_losses(self, mean_over_processes: Callable[[Tensor], Tensor], module: nn.Module) -> None:
        """Fills `losses`, with NaN for a step that has none. Raises `Diverged` for a step that is not finite."""
        unread = self.steps[len(self.losses) :]
        known = [step.loss for step in unread if step.loss is not None]
        values = iter(mean_over_processes(torch.stack(known)).tolist() if known else [])
        for step in unread:
            loss = None if step.loss is None else next(values)
            check_finite(step, loss, module)
            self.losses.append(math.nan if loss is None else loss)
            if loss is not None:
                self.epoch_loss += loss * step.counted
                self.epoch_tokens += step.counted
