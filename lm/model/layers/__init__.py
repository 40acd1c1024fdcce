"""The built-in layers, one file each. docs/reference/architectures.md gives their interface.

A saved model holds only the arguments that were given, so a constructor's defaults must never change.
"""

from torch import Tensor

RECURRENT = "recurrent"  # the network builds this one from `model.cell` and its other keys
BUILT_IN = {
    "attention": "lm.model.layers.attention.Attention",
    "gated_deltanet": "lm.model.layers.gated_deltanet.GatedDeltaNet",
    "mamba2": "lm.model.layers.mamba2.Mamba2",
    "gla": "lm.model.layers.gla.GatedLinearAttention",
}

LayerState = tuple[Tensor, ...]  # each [batch, ...]
