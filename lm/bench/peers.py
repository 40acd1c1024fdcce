"""Builds a wordlm layer and the same layer from transformers, with equal weights.

The layers from transformers take their input as [batch, steps, width].
"""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.models.mamba2 import Mamba2Config, modeling_mamba2
from transformers.models.qwen3_next import Qwen3NextConfig, modeling_qwen3_next

from lm.model.layers.gated_deltanet import GatedDeltaNet
from lm.model.layers.mamba2 import Mamba2


class _InChunks(nn.Module):
    """Runs transformers' Gated DeltaNet with a given chunk size, for which it has no setting."""

    def __init__(self, layer: nn.Module, chunk: int) -> None:
        super().__init__()
        self.layer = layer
        self._rule = functools.partial(modeling_qwen3_next.torch_chunk_gated_delta_rule, chunk_size=chunk)

    def forward(self, x: Tensor) -> Any:
        with mock.patch.object(modeling_qwen3_next, "torch_chunk_gated_delta_rule", self._rule):
            return self.layer(x)


def _disturbed(layer: nn.Module) -> None:
    for weight in layer.parameters():
        weight.mul_(1 + 0.2 * torch.randn_like(weight)).add_(0.01 * torch.randn_like(weight))


def _give_shared_weights(ours: GatedDeltaNet | Mamba2, theirs: Any) -> None:
    theirs.conv1d.weight.copy_(ours.convolution.taps.permute(2, 1, 0))
    theirs.dt_bias.copy_(ours.decay.bias)
    theirs.A_log.copy_(ours.decay.log_rate)
    theirs.norm.weight.copy_(ours.norm.weight)
    theirs.out_proj.weight.copy_(ours.output.weight)


@torch.no_grad()
def gated_deltanet(width: int, heads: int, chunk: int = 64, backend: str = "fused") -> tuple[nn.Module, nn.Module]:
    ours = GatedDeltaNet(width, heads, backend=backend)
    _disturbed(ours)
    config = Qwen3NextConfig(
        hidden_size=width,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=width // heads,
        linear_value_head_dim=width // heads,
    )
    theirs = modeling_qwen3_next.Qwen3NextGatedDeltaNet(config, layer_idx=0)
    _give_shared_weights(ours, theirs)
    gate, beta_and_decay = ours.gate_beta_decay.weight.split([width, 2 * heads])
    # transformers groups the rows by head. wordlm groups them by projection: query, key, value and gate.
    by_part = torch.cat([ours.query_key_value.weight, gate]).view(4, heads, -1, width)
    theirs.in_proj_qkvz.weight.copy_(by_part.transpose(0, 1).reshape(-1, width))
    theirs.in_proj_ba.weight.copy_(beta_and_decay.view(2, heads, width).transpose(0, 1).reshape(-1, width))
    return ours, _InChunks(theirs, chunk)


@torch.no_grad()
def mamba2(
    width: int, heads: int, state_size: int, chunk: int = 32, backend: str = "fused"
) -> tuple[nn.Module, nn.Module]:
    ours = Mamba2(width, heads, state_size, backend=backend)
    _disturbed(ours)
    config = Mamba2Config(
        hidden_size=width,
        num_heads=heads,
        head_dim=ours.head_width,
        state_size=state_size,
        n_groups=1,
        chunk_size=chunk,
    )
    theirs = modeling_mamba2.Mamba2Mixer(config, layer_idx=0)
    _give_shared_weights(ours, theirs)
    gate, step = ours.gate_step.weight.split([2 * width, heads])
    theirs.in_proj.weight.copy_(torch.cat([gate, ours.value_key_query.weight, step]))
    theirs.conv1d.bias.copy_(ours.convolution.bias)
    theirs.D.copy_(ours.skip)
    return ours, theirs
