"""Counts any network's weights and matrix products, without allocating it."""

import torch
from torch import nn

from lm.model.architecture import Architecture
from lm.model.heads.softmax import Softmax
from lm.model.network import LanguageModel
from lm.system.errors import UserError, first_line


def outline(architecture: Architecture, vocab_size: int) -> LanguageModel:
    """Builds the network with shapes and no values. If a user's head reads the embedding's, it is built in full."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return LanguageModel(architecture, vocab_size, "unrolled")
        except (RuntimeError, TypeError, UserError) as error:
            if architecture.own_parts:
                return LanguageModel(architecture, vocab_size, "unrolled")
            if isinstance(error, UserError):
                raise
            raise UserError(f"the model is too large ({first_line(error)}); lower model.hidden_size") from error


def count_weights(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def training_flops(network: LanguageModel, output_words: int) -> int:
    """Returns the floating-point operations of the matrix products for one token, forward and backward.

    For a user's own part it counts each matrix once, which is only an estimate.
    """
    not_products = {network.embedding.weight}
    products = output_words * network.architecture.head_width
    for module in network.modules():
        products += getattr(module, "mixing_products", 0)
        if isinstance(module, Softmax):
            not_products.add(module.weight)
    for name, weight in network.named_parameters():
        if weight.dim() == 2 and weight not in not_products and "vectors_l" not in name:
            products += weight.numel()
    return 6 * products
