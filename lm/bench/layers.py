"""`bench layers`: our layers beside stock PyTorch.

The baseline is one multi-layer call of PyTorch's own layer. For a cell that PyTorch lacks, it is a Python loop: the
`unrolled` backend.
"""

import itertools
import statistics
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from tqdm import tqdm

from lm.bench import timing
from lm.kernels import buffers
from lm.rnn.backends import check_support
from lm.rnn.definition import AnyCell
from lm.rnn.layers import Layers, layers_of
from lm.rnn.naming import find_cell
from lm.system import hardware, memory
from lm.system.errors import UserError
from lm.system.outputs import Output
from lm.text.printing import format_table
from lm.tracking.plotting import plotting


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int


_LENGTH_SWEEP = [Shape(64, steps, 500, 500) for steps in range(15, 51, 5)]
_WIDTH_SWEEP = [Shape(batch, 25, width, width) for width in (512, 1024, 2048, 4096) for batch in (16, 32, 64, 128)]
SHAPES = _LENGTH_SWEEP + _WIDTH_SWEEP

_REPORTED_OPTIONS = ("layers", "layout", "dropout", "bidirectional", "variable_lengths", "zoneout", "compile")


class _Row(TypedDict):
    """One case of the report. The dictionaries are keyed by contender."""

    cell: str
    mode: str
    shape: list[int]
    iterations: int
    ms: dict[str, float]
    spread: dict[str, float]
    speedup: dict[str, float]


def _directions(args: Namespace) -> int:
    return 2 if args.bidirectional else 1


def _build_layers(shape: Shape, name: str, device: torch.device, args: Namespace) -> dict[str, nn.Module]:
    """Builds the layers to time: the baseline as "stock", and one with the same weights for each backend.

    For a cell that PyTorch lacks, our fused LSTM is added as "lstm".
    """
    cell = find_cell(name)

    def build(cell: AnyCell, backend: str, zoneout: float) -> Layers:
        return layers_of(
            cell,
            shape.inputs,
            shape.hidden,
            args.layers,
            backend=backend,
            batch_first=args.layout == "NTC",
            bidirectional=args.bidirectional,
            dropout=args.dropout if args.layers > 1 else 0.0,
            zoneout_h=zoneout,
            zoneout_c=zoneout if cell.states > 1 else 0.0,
            device=device,
        )

    in_pytorch = cell.torch_mode is not None
    stock = build(cell, "unrolled", 0.0).to_torch() if in_pytorch else build(cell, "unrolled", args.zoneout)
    layers = {"stock": stock}
    for backend in args.backends:
        layers[backend] = build(cell, backend, args.zoneout)
        layers[backend].load_state_dict(stock.state_dict())
    if not in_pytorch:
        layers["lstm"] = build(find_cell("lstm"), "fused", args.zoneout)
    return layers


def _contenders(
    shape: Shape, cell: str, training: bool, device: torch.device, args: Namespace
) -> dict[str, Callable[[], None]]:
    torch.manual_seed(0)
    layers = _build_layers(shape, cell, device, args)
    batch_first = args.layout == "NTC"
    leading = (shape.batch, shape.steps) if batch_first else (shape.steps, shape.batch)
    x = torch.randn(*leading, shape.inputs, device=device, requires_grad=training)
    upstream = torch.randn(*leading, shape.hidden * _directions(args), device=device)
    lengths = torch.randint(1, shape.steps + 1, (shape.batch,))
    lengths[-1] = shape.steps

    def contender(layer: nn.Module) -> Callable[[], None]:
        layer.train(training)
        run = torch.compile(layer) if args.compile else layer

        def forward() -> torch.Tensor:
            if not args.variable_lengths:
                return run(x)[0]
            if isinstance(layer, Layers):
                return run(x, lengths=lengths)[0]
            packed_x = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
            packed_output = run(packed_x)[0]
            return pad_packed_sequence(packed_output, batch_first)[0]

        def step() -> None:
            with torch.set_grad_enabled(training), timing.autocast(device, args.precision):
                output = forward()
            if training:
                torch.autograd.grad(output, [x, *layer.parameters()], upstream.to(output.dtype), allow_unused=True)

        step()  # a first call may compile, which must not use up the warm-up
        return step

    return {name: contender(layer) for name, layer in layers.items()}


def _bytes_needed(shape: Shape, args: Namespace) -> int:
    gate_width = 4 * shape.hidden
    weights = gate_width * (max(shape.inputs, shape.hidden) + shape.hidden)
    activations = 4 * gate_width * shape.batch * shape.steps
    copies = len(args.backends) + 4
    floats = (weights + activations) * args.layers * _directions(args) * copies
    return floats * torch.float32.itemsize


def _measure(shape: Shape, cell: str, mode: str, device: torch.device, args: Namespace) -> _Row:
    needed = _bytes_needed(shape, args)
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


def _plot(rows: list[_Row], output: Output) -> None:
    with plotting(output, (9, 4.5)) as (axes,):
        for (cell, mode), group in itertools.groupby(rows, lambda row: (row["cell"], row["mode"])):
            cases = list(group)
            shapes = [" x ".join(map(str, row["shape"])) for row in cases]
            for name in cases[0]["speedup"]:
                speedups = [row["speedup"][name] for row in cases]
                axes.plot(shapes, speedups, "o", label=f"{name}, {cell.upper()} {mode}")
        axes.axhline(1, color="black", linewidth=1)
        axes.set(ylabel="speed relative to stock PyTorch", xlabel="batch x steps x input x hidden", ylim=(0, None))
        axes.tick_params("x", labelrotation=90, labelsize="small")
        axes.legend(fontsize="small")


def _table_line(row: _Row) -> list[object]:
    line: list[object] = [row["cell"], row["mode"], row["shape"]]
    for name, ms in row["ms"].items():
        if row["iterations"] > 1:
            line.append(f"{ms:.2f} +-{row['spread'][name]:.0%}")
        else:
            line.append(f"{ms:.2f}")
    line += [f"{speedup:.2f}x" for speedup in row["speedup"].values()]
    return line


def _text(rows: list[_Row], means: dict[str, float]) -> str:
    header = ["cell", "mode", "shape"]
    header += [f"{name} ms" for name in rows[0]["ms"]]
    header += [f"{name} speedup" for name in means]
    lines = [format_table(header, [_table_line(row) for row in rows])]
    for name, mean in means.items():
        lowest = min(row["speedup"][name] for row in rows)
        lines.append(f"{name}: geometric mean {mean:.2f}x, lowest {lowest:.2f}x")
    if "lstm" in rows[0]["ms"]:
        lines.append("PyTorch lacks this cell: stock is a Python loop over it, and lstm is our fused LSTM.")
    return "\n".join(lines)


def _chosen_shapes(args: Namespace) -> list[Shape]:
    if args.shape:
        shapes = [Shape(*args.shape)]
    elif args.max_hidden:
        shapes = [shape for shape in SHAPES if shape.hidden <= args.max_hidden]
    else:
        shapes = SHAPES
    if not shapes:
        raise UserError(f"--max-hidden {args.max_hidden} leaves no shape; use 500 or more, or --shape")
    if args.latency:
        return list(dict.fromkeys(shape._replace(batch=1) for shape in shapes))
    return shapes


def _check_backends(cells: Sequence[str], args: Namespace) -> None:
    for cell, backend in itertools.product(map(find_cell, cells), args.backends):
        try:
            check_support(backend, cell, bool(args.zoneout))
        except ValueError as error:
            raise UserError(str(error).replace("backend=", "--backends ")) from None


def main(args: Namespace) -> None:
    files = timing.Files.of(args, "bench layers")
    device = hardware.find_device(args.device)
    hardware.set_tf32(True)
    shapes = _chosen_shapes(args)
    cells = ("lstm", "gru") if args.cell == "both" else (args.cell,)
    _check_backends(cells, args)
    modes = ("training", "inference") if args.mode == "both" else (args.mode,)
    cases = tqdm(list(itertools.product(cells, modes, shapes)), unit="shape", leave=False, disable=None)
    rows = [_measure(shape, cell, mode, device, args) for cell, mode, shape in cases]

    means = {name: statistics.geometric_mean(row["speedup"][name] for row in rows) for name in args.backends}
    report = timing.conditions(device, args.precision)
    for name in _REPORTED_OPTIONS:
        report[name] = getattr(args, name)
    report["geometric_mean"] = means
    report["rows"] = rows
    if files.plot:
        _plot(rows, files.plot)
    timing.publish(report, _text(rows, means), args, files.report)
