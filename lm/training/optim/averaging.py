"""A running average of the weights. It is kept in the optimizer's state, and so saved and moved with it."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lm.training.config import AverageSettings

AVERAGE = "average"  # in each weight's state
AVERAGED_STEPS = "averaged_steps"  # in each group of parameters


def average_share(settings: AverageSettings, count: int) -> float:
    """Returns the share of the average that goes to the weights of the `count`th averaged step."""
    if settings.average == "triggered":
        return 1 / count
    # A young average has a short memory, so that the initial weights leave it quickly.
    return max(1 - settings.average_decay, 9 / (count + 8))


@torch.no_grad()
def update_average(optimizer: Optimizer, settings: AverageSettings) -> None:
    """Moves each average towards its weight. That of a frozen weight stays as it is."""
    for group in optimizer.param_groups:
        group[AVERAGED_STEPS] = group.get(AVERAGED_STEPS, 0) + 1
        share = average_share(settings, group[AVERAGED_STEPS])
        for weight in group["params"]:
            if not weight.requires_grad:
                continue
            state = optimizer.state[weight]
            if AVERAGE in state:
                state[AVERAGE].lerp_(weight, share)
            else:
                state[AVERAGE] = weight.clone()


def averages(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """Returns the average of each weight that has one. None has until averaging has begun."""
    found = {}
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if group.get(AVERAGED_STEPS) and AVERAGE in optimizer.state.get(weight, {}):
                found[weight] = optimizer.state[weight][AVERAGE]
    return found


@torch.no_grad()
def swap_average(optimizer: Optimizer) -> None:
    """Exchanges the weights with their average, if there is one. A second call undoes it."""
    for weight, average in averages(optimizer).items():
        held = weight.clone()
        weight.copy_(average)
        average.copy_(held)
