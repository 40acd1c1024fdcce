"""`bench layers`: our layers beside one multi-layer call of `nn.LSTM` or `nn.GRU`."""

import itertools
import statistics
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from tqdm import tqdm

from lm import rnn
from lm.bench import timing
from lm.kernels import buffers
from lm.runs.tables import format_table, plotting
from lm.system import hardware, memory
from lm.system.errors import UserError


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int


SHAPES = [Shape(64, steps, 500, 500) for steps in range(15, 51, 5)] + [
    Shape(batch, 25, width, width) for width in (512, 1024, 2048, 4096) for batch in (16, 32, 64, 128)
]


def _contenders(
    shape: Shape, cell: str, training: bool, device: torch.device, args: Namespace
) -> dict[str, Callable[[], None]]:
    torch.manual_seed(0)
    batch_first = args.layout == "NTC"
    options = {"num_layers": args.layers, "batch_first": batch_first, "bidirectional": args.bidirectional}
    options |= {"dropout": args.dropout if args.layers > 1 else 0.0, "device": device}
    stock = getattr(nn, cell.upper())(shape.inputs, shape.hidden, **options)
    layers = {"stock": stock}
    for backend in args.backends:
        zoneout = {"zoneout_h": args.zoneout, "zoneout_c": args.zoneout * (cell == "lstm")}
        layers[backend] = getattr(rnn, cell.upper())(shape.inputs, shape.hidden, backend=backend, **options, **zoneout)
        layers[backend].load_state_dict(stock.state_dict())
    leading = (shape.batch, shape.steps) if batch_first else (shape.steps, shape.batch)
    x = torch.randn(*leading, shape.inputs, device=device, requires_grad=training)
    upstream = torch.randn(*leading, shape.hidden * (1 + args.bidirectional), device=device)
    lengths = torch.randint(1, shape.steps + 1, (shape.batch,))
    lengths[-1] = shape.steps

    def contender(layer: nn.Module) -> Callable[[], None]:
        run = torch.compile(layer.train(training)) if args.compile else layer.train(training)

        def forward() -> torch.Tensor:
            if not args.variable_lengths:
                return run(x)[0]
            if layer is not stock:
                return run(x, lengths=lengths)[0]
            return pad_packed_sequence(run(pack_padded_sequence(x, lengths, batch_first, False))[0], batch_first)[0]

        def step() -> None:
            with torch.set_grad_enabled(training), timing.autocast(device, args.precision):
                output = forward()
            if training:
                torch.autograd.grad(output, [x, *layer.parameters()], upstream.to(output.dtype))

        return step

    return {name: contender(layer) for name, layer in layers.items()}


def _measure(shape: Shape, cell: str, mode: str, device: torch.device, args: Namespace) -> dict[str, Any]:
    per_layer = 4 * shape.hidden * (max(shape.inputs, shape.hidden) + shape.hidden + 4 * shape.batch * shape.steps)
    needed = 4 * per_layer * args.layers * (1 + args.bidirectional) * (len(args.backends) + 4)
    memory.require(needed, f"the shape {list(shape)}", "use --max-hidden or a smaller --shape")
    if args.compile:
        torch.compiler.reset()
    contenders = _contenders(shape, cell, mode == "training", device, args)
    times = timing.interleave(contenders, device, args.seconds, args.warmup, args.iterations)
    buffers.release()
    ms = {name: 1000 * statistics.median(values) for name, values in times.items()}
    return {
        "cell": cell,
        "mode": mode,
        "shape": list(shape),
        "iterations": len(times["stock"]),
        "ms": ms,
        "spread": {name: timing.spread(values) for name, values in times.items()},
        "speedup": {name: ms["stock"] / ms[name] for name in args.backends},
    }


def _plot(rows: list[dict[str, Any]], path: Path) -> None:
    with plotting(path, (9, 4.5)) as axes:
        for (cell, mode), group in itertools.groupby(rows, lambda row: (row["cell"], row["mode"])):
            cases = list(group)
            for name in cases[0]["speedup"]:
                shapes = [" x ".join(map(str, row["shape"])) for row in cases]
                axes.plot(shapes, [row["speedup"][name] for row in cases], "o", label=f"{name}, {cell.upper()} {mode}")
        axes.axhline(1, color="black", linewidth=1)
        axes.set(ylabel="speed relative to stock PyTorch", xlabel="batch x steps x input x hidden", ylim=(0, None))
        axes.tick_params("x", labelrotation=90, labelsize="small")
        axes.legend(fontsize="small")


def main(args: Namespace) -> None:
    device = hardware.find_device(args.device)
    hardware.set_tf32(True)
    if args.zoneout and "cudnn" in args.backends:
        raise UserError("the cudnn backend has no zoneout; use --backends fused unrolled")
    shapes = [Shape(*args.shape)] if args.shape else [s for s in SHAPES if s.hidden <= (args.max_hidden or s.hidden)]
    if not shapes:
        raise UserError(f"--max-hidden {args.max_hidden} leaves no shape; use 500 or more, or --shape")
    if args.latency:
        shapes = list(dict.fromkeys(shape._replace(batch=1) for shape in shapes))
    cells = ("lstm", "gru") if args.cell == "both" else (args.cell,)
    modes = ("training", "inference") if args.mode == "both" else (args.mode,)
    cases = tqdm(list(itertools.product(cells, modes, shapes)), unit="shape", leave=False, disable=None)
    rows = [_measure(shape, cell, mode, device, args) for cell, mode, shape in cases]

    means = {name: statistics.geometric_mean(row["speedup"][name] for row in rows) for name in args.backends}
    options = ("layers", "layout", "dropout", "bidirectional", "variable_lengths", "zoneout", "compile")
    report = timing.conditions(device, args.precision) | {name: getattr(args, name) for name in options}
    header = [
        "cell",
        "mode",
        "shape",
        *(f"{n} ms" for n in ["stock", *args.backends]),
        *(f"{n} speedup" for n in means),
    ]
    body = [
        [row["cell"], row["mode"], row["shape"]]
        + [f"{ms:.2f}" + f" +-{row['spread'][name]:.0%}" * (row["iterations"] > 1) for name, ms in row["ms"].items()]
        + [f"{ratio:.2f}x" for ratio in row["speedup"].values()]
        for row in rows
    ]
    summary = [
        f"{n}: geometric mean {m:.2f}x, lowest {min(r['speedup'][n] for r in rows):.2f}x" for n, m in means.items()
    ]
    if args.plot:
        _plot(rows, args.plot)
    timing.publish(
        report | {"geometric_mean": means, "rows": rows}, "\n".join([format_table(header, body), *summary]), args
    )
