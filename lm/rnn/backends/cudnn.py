"""PyTorch's own recurrent operator: cuDNN on a GPU, its native RNN on a CPU."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lm.rnn.definition import AnyCell, DefinedCell
from lm.rnn.spec import Direction, Result, Stack

# Each operator takes padded or packed input. Their types cannot say which, so they are loose here.
_OPERATORS: dict[str | None, Callable[..., tuple[Tensor, ...]]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


def check(cell: AnyCell, zoneout: bool) -> None:
    others = "backend=fused or backend=unrolled" if isinstance(cell, DefinedCell) else "backend=unrolled"
    if cell.torch_mode is None:
        raise ValueError(
            f"the cudnn backend cannot run this {cell.name}: it has only lstm, gru, rnn_tanh and rnn_relu, "
            f"with no choice of gate_activation or cell_activation; use {others}"
        )
    if zoneout:
        raise ValueError(f"the cudnn backend has no zoneout; use {others}")


def check_projection(cell: AnyCell) -> None:
    if cell.torch_mode != "LSTM":
        raise ValueError("the cudnn backend has proj_size only for the LSTM; use backend=fused or backend=unrolled")


def _has_zoneout(direction: Direction) -> bool:
    return any(isinstance(keep, Tensor) or keep > 0 for keep in (direction.keep_h, direction.keep_c))


def _flat_weights(directions: list[Direction]) -> list[Tensor]:
    weights = []
    for direction in directions:
        assert direction.weight_hh is not None
        weights += [direction.weight_ih, direction.weight_hh]
        if direction.bias_ih is not None:  # the operator takes both biases or neither
            bias_hh = torch.zeros_like(direction.bias_ih) if direction.bias_hh is None else direction.bias_hh
            weights += [direction.bias_ih, bias_hh]
        if direction.weight_hr is not None:
            weights.append(direction.weight_hr)
    return weights


def run(cell: DefinedCell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    directions = [direction for layer in layers for direction in layer]
    check(cell, zoneout=any(_has_zoneout(direction) for direction in directions))
    if directions[0].weight_hr is not None:
        check_projection(cell)
    if x.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16:
        return _run_in_bfloat16(cell, x, layers, lengths)
    weights = _flat_weights(directions)
    state = [torch.stack([direction.h for direction in directions])]
    if cell.states > 1:
        state.append(torch.stack([direction.c for direction in directions if direction.c is not None]))

    if lengths is None:
        if x.is_cpu and x.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
            # PyTorch chooses oneDNN by the input's type, and fails if autocast then gives it one that the CPU lacks.
            x = x.to(torch.get_autocast_dtype("cpu"))
        output, *final = _call(cell, layers, x, None, state, weights)
    else:
        packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
        state = [part[:, packed.sorted_indices].contiguous() for part in state]
        data, *final = _call(cell, layers, packed.data, packed.batch_sizes, state, weights)
        output, _ = pad_packed_sequence(packed._replace(data=data), total_length=x.shape[0])
        final = [part[:, packed.unsorted_indices] for part in final]
    hs = list(final[0])
    cs = list(final[1]) if cell.states > 1 else []
    return Result(output, hs, cs)


def _run_in_bfloat16(cell: DefinedCell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    """Runs the layers in bfloat16 with autocast off, since autocast runs cuDNN in float16 whatever it is asked for."""

    def cast(direction: Direction) -> Direction:
        tensors = {name: value for name, value in direction._asdict().items() if isinstance(value, Tensor)}
        return direction._replace(**{name: value.bfloat16() for name, value in tensors.items()})

    with torch.autocast("cuda", enabled=False):
        return run(cell, x.bfloat16(), [[cast(direction) for direction in layer] for layer in layers], lengths)


def _call(
    cell: DefinedCell, layers: Stack, x: Tensor, batch_sizes: Tensor | None, state: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, ...]:
    """Returns the output, then the final state. `batch_sizes` comes with a packed x."""
    operator = _OPERATORS[cell.torch_mode]
    hx = state if cell.states > 1 else state[0]
    has_biases = layers[0][0].bias_ih is not None
    dropout = 0.0  # the layers draw their own masks
    training = torch.is_grad_enabled()  # cuDNN refuses a backward pass unless told that it is training
    bidirectional = len(layers[0]) == 2
    options = (has_biases, len(layers), dropout, training, bidirectional)
    arguments: tuple[object, ...]
    if batch_sizes is None:
        batch_first = False
        arguments = (x, hx, weights, *options, batch_first)
    else:
        arguments = (x, batch_sizes, hx, weights, *options)
    if not x.is_cuda or torch.compiler.is_compiling():
        return operator(*arguments)
    with warnings.catch_warnings():
        # Weight drop makes new weights at every call, so cuDNN has to copy them.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return operator(*arguments)


def flatten(cell: DefinedCell, weights: Sequence[Tensor], layers: int, bidirectional: bool) -> None:
    """Moves the weights of one call into one buffer, where cuDNN reads them without a copy."""
    if not all(w.is_cuda and torch.backends.cudnn.is_acceptable(w) for w in weights):
        return
    from torch.backends.cudnn.rnn import get_cudnn_mode

    directions = layers * (2 if bidirectional else 1)
    weights_per_direction = len(weights) // directions
    inputs = weights[0].shape[1]
    hidden = weights[1].shape[0] // cell.gates
    outputs = weights[1].shape[1]
    proj_size = 0 if outputs == hidden else outputs
    with torch.cuda.device_of(weights[0]), torch.no_grad():
        mode = get_cudnn_mode(cell.torch_mode)
        torch._cudnn_rnn_flatten_weight(
            list(weights), weights_per_direction, inputs, mode, hidden, proj_size, layers, False, bidirectional
        )
