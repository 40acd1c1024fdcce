"""`selfcheck`: each backend's outputs, states and gradients against `unrolled` in float64.

The yardstick is the error of PyTorch's own float32 layer on the same input; where PyTorch lacks
an option, that of `unrolled` in float32.
"""

import functools
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lm import rnn
from lm.ops.head import cross_entropy
from lm.ops.update import OPTIMIZERS, Rule, Slot, update
from lm.rnn.layers import Layers, layers_of
from lm.rnn.naming import find_cell
from lm.system import hardware
from lm.text.printing import format_table

MULTIPLE = 8  # a backend's error may be this many times the yardstick's
_ROUNDING = 1e-7  # the yardstick's floor: a smaller error is luck in rounding
_LOOSEST_LIMIT = 1e-2  # a limit beyond this means that the yardstick itself is wrong


@dataclass(frozen=True)
class Case:
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    lengths: bool = False
    zoneout: bool = False
    scale: float = 1.0  # of the input: a large one saturates the gates
    proj_size: int = 0

    @property
    def in_pytorch(self) -> bool:
        return find_cell(self.cell).torch_mode is not None and not self.zoneout

    def __str__(self) -> str:
        flags = [name for name in ("bidirectional", "lengths", "zoneout", "proj_size") if getattr(self, name)]
        if self.scale > 1:
            flags.append("saturated")
        sizes = f"{self.cell} {self.layers} x [{self.batch}, {self.steps}, {self.inputs}, {self.hidden}]"
        return " ".join([sizes, *flags])


CASES = [
    case
    for cell in ("lstm", "gru")
    for case in (
        Case(cell, 1, 1, 7, 33),
        Case(cell, 7, 33, 1, 7, layers=2),
        Case(cell, 12, 20, 650, 650),
        Case(cell, 9, 7, 33, 200, scale=30),
        Case(cell, 9, 7, 33, 65, layers=2, bidirectional=True, lengths=True),
        Case(cell, 9, 7, 33, 65, lengths=True, zoneout=True),
    )
]
CASES += [
    Case("lstm", 9, 7, 33, 65, layers=2, bidirectional=True, lengths=True, proj_size=21),
    Case("sru", 9, 7, 33, 65, lengths=True, zoneout=True),  # it has vectors, and no recurrent matrix
]


def _random_leaf(shape: tuple[int, ...], scale: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a random tensor that requires a gradient.

    It is drawn in float32 on the CPU, so that every dtype and device gets the same numbers.
    """
    values = scale * torch.randn(shape)
    return values.to(device, dtype).requires_grad_()


def _build_layer(case: Case, backend: str) -> Layers:
    cell = find_cell(case.cell)
    return layers_of(
        cell,
        case.inputs,
        case.hidden,
        case.layers,
        bidirectional=case.bidirectional,
        proj_size=case.proj_size,
        backend=backend,
    )


def layer_results(case: Case, backend: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Returns a layer's output, final state and every gradient. The backend "stock" is PyTorch's layer."""
    torch.manual_seed(0)
    ours = _build_layer(case, "unrolled" if backend == "stock" else backend).to(device, dtype)
    layer = ours.to_torch() if backend == "stock" else ours
    directions = 2 if case.bidirectional else 1
    count = case.layers * directions

    wide = _random_leaf((case.steps, case.batch, 2 * case.inputs), case.scale, dtype, device)
    x = wide[..., ::2]  # strided
    state = [_random_leaf((count, case.batch, width), 1.0, dtype, device) for width in ours.state_widths]
    lengths = torch.randint(1, case.steps + 1, (case.batch,)) if case.lengths else None
    masks = {}
    if case.zoneout:
        for name, width in zip("hc", ours.state_widths, strict=False):
            mask = torch.rand(count, case.steps, case.batch, width) < 0.3
            masks[f"mask_{name}"] = mask.to(device)

    initial = ours.join_state(state)
    if backend != "stock":
        output, final = layer(x, initial, lengths, **masks)
    elif lengths is None:
        output, final = layer(x, initial)
    else:
        packed, final = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), initial)
        output, _ = pad_packed_sequence(packed, total_length=case.steps)
    outputs = [output, *ours.split_state(final)]
    upstream = [torch.randn(value.shape).to(value) for value in outputs]
    gradients = torch.autograd.grad(outputs, [wide, *state, *layer.parameters()], upstream)
    return [*outputs, *gradients]


def head_results(backend: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Returns the head's loss and gradients, then the gradients' norms and the weights after a clipped update."""
    torch.manual_seed(0)
    tokens = 301
    width = 33
    words = 1007
    x = _random_leaf((tokens, width), 0.5, dtype, device)
    weight = _random_leaf((words, width), 0.5, dtype, device)
    bias = _random_leaf((words,), 0.5, dtype, device)
    targets = torch.randint(words, (tokens,)).to(device)
    if backend == "stock":
        loss = F.cross_entropy(F.linear(x, weight, bias), targets, reduction="sum")
    else:
        loss = cross_entropy(x, weight, bias, targets, scale=1.0, fused=backend == "fused")
    d_x, d_weight, d_bias = torch.autograd.grad(loss, [x, weight, bias])
    slots = [Slot(weight, d_weight, weight_decay=0.01), Slot(bias, d_bias, weight_decay=0.01)]
    rule = Rule(
        optimizer=OPTIMIZERS.index("sgd"),
        clip=5.0,
        rate=1.0,
        beta1=0.9,
        beta2=0.99,
        epsilon=1e-8,
        correction1=1.0,
        correction2=1.0,
        average_share=0.0,
    )
    norms = update(slots, rule, fused=backend == "fused")
    return [loss, d_x, d_weight, d_bias, norms, weight, bias]


def _relative_error(result: Tensor, expected: Tensor) -> float:
    difference = result.detach().double().cpu() - expected.detach().cpu()
    size = expected.detach().norm().clamp(min=1e-30)
    return float(difference.norm() / size)


def error(results: list[Tensor], expected: list[Tensor]) -> float:
    """Returns the largest relative error, in the Euclidean norm, of any of the tensors."""
    errors = [_relative_error(result, right) for result, right in zip(results, expected, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


class _Row(TypedDict):
    case: str
    backend: str
    error: float
    limit: float
    ok: bool


def _check_backends(
    name: str, results: Callable[[str, torch.dtype, torch.device], list[Tensor]], in_pytorch: bool, device: torch.device
) -> list[_Row]:
    """Returns a row for each backend, with its error on one case and the limit that the error must meet.

    `in_pytorch` says whether PyTorch, and so the cudnn backend, offers what the case needs.
    """
    expected = results("unrolled", torch.float64, torch.device("cpu"))
    trusted = "stock" if in_pytorch else "unrolled"
    yardstick = error(results(trusted, torch.float32, device), expected)
    limit = MULTIPLE * max(yardstick, _ROUNDING)
    rows = []
    for backend in rnn.BACKENDS:
        if backend == "cudnn" and not in_pytorch:
            continue
        found = error(results(backend, torch.float32, device), expected)
        ok = found <= limit < _LOOSEST_LIMIT
        rows.append(_Row(case=name, backend=backend, error=found, limit=limit, ok=ok))
    return rows


def check(device: torch.device) -> list[_Row]:
    hardware.set_tf32(False)
    rows = []
    for case in CASES:
        results = functools.partial(layer_results, case)
        rows += _check_backends(str(case), results, in_pytorch=case.in_pytorch, device=device)
    rows += _check_backends("head and update", head_results, in_pytorch=True, device=device)
    return rows


def _table(rows: list[_Row]) -> str:
    body = []
    for row in rows:
        verdict = "ok" if row["ok"] else "WRONG"
        body.append([row["case"], row["backend"], f"{row['error']:.1e}", f"{row['limit']:.1e}", verdict])
    return format_table(["case", "backend", "error", "limit", ""], body)


def main(args: Namespace) -> None:
    device = hardware.find_device(args.device)
    rows = check(device)
    wrong = list(dict.fromkeys(row["backend"] for row in rows if not row["ok"]))
    if args.json:
        print(json.dumps({"hardware": hardware.describe(device), "ok": not wrong, "rows": rows}, indent=2))
    else:
        print(f"{hardware.describe(device)}\n{_table(rows)}")
    if wrong:
        sys.exit(f"error: {' and '.join(wrong)} gave wrong results here; use another backend, and report this output")
