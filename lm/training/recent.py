"""The losses and norms of the latest steps, and the sums over the epoch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lm.training.guard import Step, check_finite


class WindowLoss(NamedTuple):
    loss: Tensor  # mean over this process's tokens
    tokens: int  # of all processes


class RecentSteps:
    def __init__(self) -> None:
        self.windows: list[WindowLoss] = []  # those whose gradients wait for the next step
        self.steps: list[Step] = []  # since the last log point
        self.losses: list[float] = []  # of those steps over all processes, as far as they have been read
        self.log_due = False
        self.epoch_loss = 0.0
        self.epoch_tokens = 0

    def add_window(self, loss: Tensor, tokens: int) -> None:
        if self.log_due:
            self.steps = []
            self.losses = []
            self.log_due = False
        self.windows.append(WindowLoss(loss, tokens))

    @property
    def waiting_tokens(self) -> int:
        return sum(window.tokens for window in self.windows)

    def add_step(self, number: int, rate: float, norms: Tensor | None) -> None:
        tokens = self.waiting_tokens
        if len(self.windows) == 1:
            loss = self.windows[0].loss
        else:
            loss = torch.stack([window.loss * window.tokens for window in self.windows]).sum() / tokens
        self.steps.append(Step(number, loss, tokens, rate, norms))
        self.windows = []

    def read_losses(self, mean: Callable[[Tensor], Tensor], weights: list[Tensor], layers: list[str]) -> None:
        """Makes a GPU wait, and raises `Diverged`. `mean` averages over the processes."""
        unread = self.steps[len(self.losses) :]
        if not unread:
            return
        losses = mean(torch.stack([step.loss for step in unread])).tolist()
        check_finite(unread, losses, weights, layers)
        self.losses += losses
        for step, loss in zip(unread, losses, strict=True):
            self.epoch_loss += loss * step.tokens
            self.epoch_tokens += step.tokens
