"""Finds a module's network and weights, and tells whether the weights have changed."""

from collections.abc import Mapping
from typing import cast

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lm.model import LanguageModel

_NETWORK = "model."


def network_of(module: nn.Module) -> LanguageModel:
    """Returns a `LanguageModelModule`'s `model`, for the code that Lightning hands a plain LightningModule."""
    return cast(LanguageModel, module.model)


def trainable_weights(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the weights of all groups, in the order in which the optimizer's `state_dict` numbers them."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimized_weights(trainer: Trainer) -> list[Tensor]:
    return [weight for optimizer in trainer.optimizers for weight in weights_of(optimizer)]


def layer_names(module: nn.Module) -> dict[Tensor, str]:
    """Names each weight's layer. For a weight that a subclass has added, that is the attribute that holds it."""
    names: dict[Tensor, str] = {}
    for name, weight in module.named_parameters():
        if name.startswith(_NETWORK):
            names[weight] = network_of(module).layer_of(name.removeprefix(_NETWORK))
        else:
            names[weight] = name.partition(".")[0]
    return names


def saved_names(module: nn.Module) -> dict[Tensor, str]:
    """Names each weight as a checkpoint does: by its name in the network, or by a slash and its name in the module."""
    names: dict[Tensor, str] = {}
    for name, weight in module.named_parameters():
        names[weight] = name.removeprefix(_NETWORK) if name.startswith(_NETWORK) else f"/{name}"
    return names


def checksum(module: nn.Module, state_dict: Mapping[str, Tensor] | None = None) -> int:
    """Sums the bits of the network's weights, or of their values in `state_dict`. Every device gives the same sum."""
    sums = []
    for name, weight in network_of(module).named_parameters():
        value = weight if state_dict is None else state_dict.get(_NETWORK + name, weight)
        sums.append(int(value.detach().view(torch.int32).sum(dtype=torch.int32)))
    return hash(tuple(sums))
