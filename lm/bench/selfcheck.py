"""`selfcheck`: each backend's outputs, states and gradients against `unrolled` in float64.

The yardstick is the error of PyTorch's own float32 layer on the same input; where PyTorch lacks
an option, that of `unrolled` in float32.
"""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lm import rnn
from lm.ops.head import cross_entropy
from lm.ops.update import Rule, Slot, update
from lm.runs.tables import format_table
from lm.system import hardware

MULTIPLE = 8  # of the yardstick's error
_ROUNDING = 1e-7  # a yardstick below this was lucky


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

    def __str__(self) -> str:
        flags = [name for name in ("bidirectional", "lengths", "zoneout") if getattr(self, name)]
        sizes = f"{self.cell} {self.layers} x [{self.batch}, {self.steps}, {self.inputs}, {self.hidden}]"
        return " ".join([sizes, *flags, *["saturated"] * (self.scale > 1)])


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


def layer_results(case: Case, backend: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Output, final state and every gradient. The backend "stock" is PyTorch's layer."""
    torch.manual_seed(0)
    options: dict[str, Any] = {"num_layers": case.layers, "bidirectional": case.bidirectional}
    source, extra = (nn, {}) if backend == "stock" else (rnn, {"backend": backend})
    layer = getattr(source, case.cell.upper())(case.inputs, case.hidden, **options, **extra).to(device, dtype)
    count, parts = case.layers * (1 + case.bidirectional), 2 if case.cell == "lstm" else 1
    wide = (case.scale * torch.randn(case.steps, case.batch, 2 * case.inputs)).to(device, dtype).requires_grad_()
    x = wide[..., ::2]  # strided
    state = [torch.randn(count, case.batch, case.hidden).to(device, dtype).requires_grad_() for _ in range(parts)]
    lengths = torch.randint(1, case.steps + 1, (case.batch,)) if case.lengths else None
    shape = (count, case.steps, case.batch, case.hidden)
    masks = {name: (torch.rand(shape) < 0.3).to(device) for name in ("mask_h", "mask_c")[: parts * case.zoneout]}
    initial = tuple(state) if parts == 2 else state[0]
    if backend != "stock":
        output, final = layer(x, initial, lengths, **masks)
    elif lengths is None:
        output, final = layer(x, initial)
    else:
        packed, final = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), initial)
        output, _ = pad_packed_sequence(packed, total_length=case.steps)
    outputs = [output, *(final if parts == 2 else [final])]
    upstream = [torch.randn(value.shape).to(value) for value in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [wide, *state, *layer.parameters()], upstream)]


def head_results(backend: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The head's loss and gradients, then the weights after a clipped update."""
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(s).mul(0.5).to(device, dtype).requires_grad_() for s in ((301, 33), (1007, 33), (1007,))
    )
    targets = torch.randint(1007, (301,)).to(device)
    if backend == "stock":
        loss = F.cross_entropy(F.linear(x, weight, bias), targets, reduction="sum")
    else:
        loss = cross_entropy(x, weight, bias, targets, scale=1.0, fused=backend == "fused")
    gradients = torch.autograd.grad(loss, [x, weight, bias])
    slots = [Slot(weight, gradients[1], weight_decay=0.01), Slot(bias, gradients[2], weight_decay=0.01)]
    norms = update(slots, Rule(0, 5.0, 1.0, 0.9, 0.99, 1e-8, 1.0, 1.0, 0.0), backend == "fused")
    return [loss, *gradients, norms, weight, bias]


def error(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative error, in the Euclidean norm, of any of the tensors."""
    pairs = zip(results, expected, strict=True)
    errors = [
        float((a.detach().double().cpu() - b.detach().cpu()).norm() / b.detach().norm().clamp(min=1e-30))
        for a, b in pairs
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _rows(name: str, results: Callable[..., list[Tensor]], stock: bool, device: torch.device) -> list[dict[str, Any]]:
    expected = results("unrolled", torch.float64, torch.device("cpu"))
    yardstick = error(results("stock" if stock else "unrolled", torch.float32, device), expected)
    limit, rows = MULTIPLE * max(yardstick, _ROUNDING), []
    for backend in [backend for backend in rnn.BACKENDS if stock or backend != "cudnn"]:
        found = error(results(backend, torch.float32, device), expected)
        rows.append({"case": name, "backend": backend, "error": found, "limit": limit, "ok": found <= limit < 1e-2})
    return rows


def check(device: torch.device) -> list[dict[str, Any]]:
    hardware.set_tf32(False)
    rows = []
    for case in CASES:
        rows += _rows(str(case), lambda *rest, case=case: layer_results(case, *rest), not case.zoneout, device)
    return rows + _rows("head and update", head_results, True, device)


def main(args: Namespace) -> None:
    device = hardware.find_device(args.device)
    rows = check(device)
    wrong = list(dict.fromkeys(row["backend"] for row in rows if not row["ok"]))
    if args.json:
        print(json.dumps({"hardware": hardware.describe(device), "ok": not wrong, "rows": rows}, indent=2))
    else:
        body = [
            [r["case"], r["backend"], f"{r['error']:.1e}", f"{r['limit']:.1e}", "ok" if r["ok"] else "WRONG"]
            for r in rows
        ]
        print(f"{hardware.describe(device)}\n{format_table(['case', 'backend', 'error', 'limit', ''], body)}")
    if wrong:
        sys.exit(f"error: {' and '.join(wrong)} gave wrong results here; use another backend, and report this output")
