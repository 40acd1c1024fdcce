"""The sLSTM (Beck et al. 2024), with one head, an exponential input gate and a sigmoid forget gate.

c and its normaliser n are both stored divided by exp(m), which cancels in h and keeps them in range.
"""

import torch
import torch.nn.functional as F

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=4, states=4, forget_gate=1)
def slstm(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    i, f, z, o = (a + b for a, b in zip(x, r, strict=True))
    _, c, n, m = state
    # A zero state has nothing to forget, and must not outweigh its first input.
    log_keep = torch.where(n == 0, i, F.logsigmoid(f) + m)
    m = torch.maximum(log_keep, i)
    keep = torch.exp(log_keep - m)
    write = torch.exp(i - m)
    c = keep * c + write * torch.tanh(z)
    n = keep * n + write
    return torch.sigmoid(o) * c / n, c, n, m
