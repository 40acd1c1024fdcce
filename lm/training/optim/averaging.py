"""A running average of the weights. It is kept in the optimizer's state, and so saved and moved with it."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lm.training.config import AverageSettings

AVERAGE = "average"  # in each weight's state
AVERAGED_STEPS = "averaged_steps"  # in the first group of parameters


def average_share(settings: AverageSettings, count: int) -> float:
    """The share of the average that goes to the weights of the `count`th averaged step."""
    if settings.average == "triggered":
        return 1 / count
    # A young average has a short memory, so that the initial weights leave it quickly.
    return max(1 - settings.average_decay, 9 / (count + 8))


@torch.no_grad()
def update_average(optimizer: Optimizer, settings: AverageSettings) -> None:
    group = optimizer.param_groups[0]
    group[AVERAGED_STEPS] = group.get(AVERAGED_STEPS, 0) + 1
    share = average_share(settings, group[AVERAGED_STEPS])
    for weight in group["params"]:
        state = optimizer.state[weight]
        if AVERAGE in state:
            state[AVERAGE].lerp_(weight, share)
        else:
            state[AVERAGE] = weight.clone()


def averages(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Each weight with its average; nothing until averaging has begun."""
    group = optimizer.param_groups[0]
    if not group.get(AVERAGED_STEPS):
        return []
    return [(weight, optimizer.state[weight][AVERAGE]) for weight in group["params"]]


@torch.no_grad()
def swap_average(optimizer: Optimizer) -> None:
    """Exchanges the weights with their average, if there is one. A second call undoes it."""
    for weight, average in averages(optimizer):
        held = weight.clone()
        weight.copy_(average)
        average.copy_(held)
