"""Generates the source of `start`, which initialises an export's weights as wordlm initialises a new network's."""

import torch
from torch import Tensor

from lm.model import LanguageModel

_HEADER = '''def start(name, tensor):
    """Initialises the named tensor in place."""
    inf, nan = float("inf"), float("nan")
'''
_LARGEST_OF_UNIFORM = 2.0  # in standard deviations from the mean; a uniform distribution ends at 1.73


def start_function(model: LanguageModel, tensors: dict[str, Tensor], targets: dict[str, str]) -> str:
    """Returns the source of `start`. `targets` maps the name of each traced tensor to its name in the network.

    It builds the network with two seeds, to see which weights are random and to estimate their distributions.
    """
    first, second = (_new_network(model, seed) for seed in (1, 2))
    weights = dict(first.named_parameters(remove_duplicate=False))
    others = dict(second.named_parameters(remove_duplicate=False))
    buffers = dict(first.named_buffers(remove_duplicate=False))
    source = _HEADER
    for name, target in targets.items():
        if target in weights and not torch.equal(weights[target], others[target]):
            statement = _drawing(torch.stack([weights[target], others[target]]))
        else:
            statement = _setting((weights | buffers).get(target, tensors[name]))
        source += f"    if name == {name!r}:\n        {statement}\n"
    return source


def _new_network(model: LanguageModel, seed: int) -> LanguageModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LanguageModel(model.architecture, model.vocab_size, "unrolled").requires_grad_(False)


def _drawing(samples: Tensor) -> str:
    mean = float(samples.mean())
    deviation = float(samples.std())
    if (samples - mean).abs().max() < _LARGEST_OF_UNIFORM * deviation:
        return f"tensor.uniform_({float(samples.min()):.3g}, {float(samples.max()):.3g})"
    return f"tensor.normal_({mean:.3g}, {deviation:.3g})"


def _setting(values: Tensor) -> str:
    distinct = values.unique().tolist()
    if len(distinct) == 1:
        return f"tensor.fill_({distinct[0]})"
    return f"tensor.copy_(torch.tensor({values.flatten().tolist()}).view_as(tensor))"
