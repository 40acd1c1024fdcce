"""The chunked scan in plain PyTorch.

Matrix multiplications compute all steps of a chunk at once, so only the loop over the chunks is sequential. With beta,
the values that a chunk writes depend on each other, and are found by solving a triangular system (Yang et al. 2024).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.rnn.matrix import unrolled
from lm.rnn.matrix.unrolled import Inputs

_CHUNK = 32
_CHUNK_WITH_A_DECAY_FOR_EACH_ROW = 8  # It is smaller, since such a chunk needs [chunk, chunk, key] decays.


def scan(inputs: Inputs, chunk: int | None = None) -> tuple[Tensor, Tensor]:
    steps = inputs.k.shape[0]
    if steps == 1:
        return unrolled.scan(inputs)
    chunk = min(steps, chunk or (_CHUNK if inputs.log_decay.shape[3] == 1 else _CHUNK_WITH_A_DECAY_FOR_EACH_ROW))
    q, k, v, log_decay = (_in_chunks(each, chunk) for each in inputs[:4])  # [chunks, batch, heads, chunk, size]
    between = _decays_between(log_decay)
    from_start = log_decay.cumsum(3).exp()
    of_state = None  # With beta, each step writes v - of_state @ state, where `state` is the state before its chunk.
    if inputs.beta is not None:
        beta = _in_chunks(inputs.beta[..., None], chunk)
        system = _decayed_products(beta * k, k, between)  # The solver reads only what is below the diagonal.
        sides = beta * torch.cat([v, k * from_start], dim=4)
        if system.is_cuda:  # This keeps a library's solver out of the CUDA graph.
            solved = unit_lower_inverse(system) @ sides
        else:
            solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        v, of_state = solved.split([v.shape[4], k.shape[4]], dim=4)

    state = inputs.state
    states = []
    written = []
    keys_at_end = (k * between[..., -1, :, :]).mT
    maps = [None] * len(v) if of_state is None else of_state.unbind()
    for values, expects, keys, decay in zip(
        v.unbind(), maps, keys_at_end.unbind(), from_start[..., -1, :].unbind(), strict=True
    ):
        states.append(state)
        written.append(values if expects is None else values - expects @ state)
        state = decay[..., None] * state + keys @ written[-1]
    output = (q * from_start) @ torch.stack(states) + _decayed_products(q, k, between) @ torch.stack(written)
    return output.movedim(3, 1).flatten(0, 1)[:steps], state


def unit_lower_inverse(system: Tensor) -> Tensor:
    """Inverts matrices that have ones on the diagonal and `system` below it, by matrix multiplications alone.

    Each round joins pairs of inverted blocks on the diagonal. A power series would be shorter, but it loses precision
    when keys repeat.
    """
    size = system.shape[-1]
    places = torch.arange(size, device=system.device)
    inverse = (places[:, None] == places).to(system.dtype).expand_as(system)
    for level in range((size - 1).bit_length()):
        blocks = places >> level
        joins_a_pair = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ (system * joins_a_pair) @ inverse
    return inverse


def _in_chunks(x: Tensor, chunk: int) -> Tensor:
    """Cuts x [steps, batch, heads, size] into chunks. The last is padded with zeros, which leave the state as it is."""
    if missing := -x.shape[0] % chunk:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, missing))
    return x.unflatten(0, (-1, chunk)).movedim(1, 3).contiguous()


def _decays_between(log_decay: Tensor) -> Tensor:
    """Returns the decay factor from step s to step t as [..., t, s, 1 or key]. It is 0 where s is later than t.

    Each span's log-decays are summed separately. A difference of two cumulative sums would round away a weak decay that
    follows a strong one.
    """
    steps = torch.arange(log_decay.shape[3], device=log_decay.device)
    distances = (steps[:, None] - steps)[..., None]
    return log_decay[..., None, :].where(distances > 0, 0).cumsum(3).exp() * (distances >= 0)


def _decayed_products(readers: Tensor, keys: Tensor, between: Tensor) -> Tensor:
    """Returns the dot product of `readers` at step t with the key of step s, decayed up to t, as [..., t, s]."""
    if between.shape[5] == 1:
        return readers @ keys.mT * between[..., 0]
    return (between * keys[..., None, :, :] * readers[..., None, :]).sum(5)
