"""`bench scan`: times the fused matrix scan against chunked PyTorch, and its layers against transformers' layers."""

import functools
import importlib.util
import statistics
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.bench import timing
from lm.rnn import matrix_scan
from lm.rnn.matrix import chunks
from lm.rnn.matrix.unrolled import Inputs
from lm.text.printing import format_table

_CPU = torch.device("cpu")
_SCAN_SHAPES = ((32, 4, 32, 48), (8, 4, 256, 64))  # batch, heads, steps, and the size of a key and of a value
_LAYER_SHAPES = ((32, 32), (8, 128))  # batch, steps
_WIDTH = 192
_CHUNKS = (16, 32, 64)

Pass = Callable[[], object]


def _both_ways(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Pass:
    upstream = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, upstream)


def _scans(shape: tuple[int, int, int, int], has_beta: bool, compiles: bool) -> dict[str, Pass]:
    batch, heads, steps, size = shape
    q, k, v = (F.normalize(torch.randn(steps, batch, heads, size), dim=3).requires_grad_() for _ in range(3))
    log_decay = (-0.2 * torch.rand(steps, batch, heads)).requires_grad_()
    beta = torch.rand(steps, batch, heads, requires_grad=True) if has_beta else None
    state = torch.randn(batch, heads, size, size)

    def in_chunks(chunk: int) -> Tensor:
        return chunks.scan(Inputs(q, k, v, log_decay[..., None], beta, state), chunk)[0]

    ways: dict[str, Callable[[], Tensor]] = {"fused": lambda: matrix_scan(q, k, v, log_decay, beta, state)[0]}
    for chunk in _CHUNKS:
        if chunk <= steps:
            ways[f"chunks of {chunk}"] = functools.partial(in_chunks, chunk)
            if compiles:
                ways[f"compiled chunks of {chunk}"] = functools.partial(torch.compile(in_chunks, dynamic=False), chunk)
    leaves = [each for each in (q, k, v, log_decay, beta) if each is not None]
    return {name: _both_ways(way, leaves) for name, way in ways.items()}


def _layers(name: str, batch: int, steps: int) -> dict[str, Pass]:
    from transformers import logging

    from lm.bench import peers

    logging.set_verbosity_error()  # Otherwise it warns that it is falling back to plain PyTorch.

    x = torch.randn(steps, batch, _WIDTH, requires_grad=True)
    by_row = x.detach().transpose(0, 1).contiguous().requires_grad_()
    ways = {}
    for chunk in _CHUNKS:
        ours, theirs = (
            peers.gated_deltanet(_WIDTH, 4, chunk) if name == "gated_deltanet" else peers.mamba2(_WIDTH, 8, 64, chunk)
        )
        ways[f"transformers, chunks of {chunk}"] = _both_ways(
            functools.partial(theirs, by_row), [by_row, *theirs.parameters()]
        )
    return {"fused": _both_ways(functools.partial(_output_of, ours, x), [x, *ours.parameters()])} | ways


def _output_of(layer: nn.Module, x: Tensor) -> Tensor:
    output: Tensor = layer(x, layer.initial_state(x.shape[1]))[0]  # type: ignore[operator]
    return output


def _race(case: str, ways: Mapping[str, Pass], seconds: float) -> dict[str, Any]:
    times = timing.interleave(ways, _CPU, seconds, warmup=5, rounds=200)
    milliseconds = {name: 1000 * statistics.median(values) for name, values in times.items()}
    rival = min(milliseconds.keys() - {"fused"}, key=milliseconds.__getitem__)
    speedup = milliseconds[rival] / milliseconds["fused"]
    return {
        "case": case,
        "milliseconds": milliseconds,
        "rival": rival,
        "speedup": speedup,
        "spread": timing.spread(times["fused"]),
    }


def main(args: Namespace) -> None:
    rows = []
    for shape in _SCAN_SHAPES:
        for has_beta in (True, False):
            torch.compiler.reset()
            case = f"scan {list(shape)}, {'with' if has_beta else 'without'} beta"
            rows.append(_race(case, _scans(shape, has_beta, args.compile), args.seconds))
    for name in ("gated_deltanet", "mamba2") if importlib.util.find_spec("transformers") else ():
        rows += [_race(f"{name} {list(shape)}", _layers(name, *shape), args.seconds) for shape in _LAYER_SHAPES]
    header = ["forward and backward", "fused ms", "spread", "the best of PyTorch", "its ms", "speedup"]
    body = [
        [
            row["case"],
            f"{row['milliseconds']['fused']:.2f}",
            f"{row['spread']:.0%}",
            row["rival"],
            f"{row['milliseconds'][row['rival']]:.2f}",
            f"{row['speedup']:.1f}x",
        ]
        for row in rows
    ]
    timing.publish(timing.conditions(_CPU, "32-true") | {"rows": rows}, format_table(header, body), args)
