"""Chooses a GPU's time loop: on a shape's first use, each loop is checked against `unrolled` and timed."""

import contextlib
import functools
import hashlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from lm.kernels import abi, cuda_graphs, cuda_loops, library, scan, watching
from lm.kernels.cuda_loops import GENERAL, PERSISTENT, LoopShape
from lm.kernels.scan import Call
from lm.rnn.backends import unrolled
from lm.rnn.definition import DefinedCell, kernel_of
from lm.rnn.operators import direction_of
from lm.system import atomic, hardware
from lm.system.cache import cache_folder
from lm.system.errors import BackendError, first_line, is_out_of_memory, warn

_STEPS = 32
_CHECKED_STEPS = 4  # few, since over many steps an unstable cell's rounding errors could grow without limit
_INPUTS = 16
_TIMINGS = 7
_ROUNDINGS_ALLOWED = 16


class Choice(TypedDict):
    cell: str
    batch: int
    hidden: int
    precision: str
    loop: str
    milliseconds: dict[str, float]  # each correct loop's time, forward and backward over 32 steps
    wrong: dict[str, str]  # each wrong loop's error


_choices: dict[LoopShape, Choice] = {}
_earlier: list[Choice] = []


def choose_time_loop(cell: DefinedCell, call: Call) -> None:
    """Chooses the fastest correct time loop for this call's shape, unless one has been chosen already.

    Does nothing if only one loop can run, if `WORDLM_PERSISTENT` forces one, or if the loops cannot be tried out, as
    during tracing or the capture of a CUDA graph.
    """
    x = call.x
    if torch.compiler.is_compiling() or watching.is_watched(x):
        return
    if not cell.recurrent or call.weight_hr is not None or cuda_loops.forced():
        return
    kernels = library.cell_library_for(cell.source(), x.device)
    shape = LoopShape(kernels, x.device, call.precision, x.shape[1], call.h.shape[1])
    if shape not in _choices:
        is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or not cuda_loops.can_be_persistent(shape):
            return
        _choices[shape] = _as_earlier(_cached_choice(cell, shape))
        cuda_loops.chosen[shape] = _choices[shape]["loop"]
        _announce(_choices[shape], x.device)


def choices() -> list[Choice]:
    """Returns the choices made since the last call of `forget`."""
    return list(_choices.values())


def forget() -> None:
    _choices.clear()
    _earlier.clear()


def keep_to(earlier: Sequence[Choice]) -> None:
    """Makes later choices reuse the loops in `earlier`, wherever those loops are correct on this device.

    The loops round differently, so a resumed run keeps the ones that it used before.
    """
    _earlier[:] = earlier


def _as_earlier(choice: Choice) -> Choice:
    for earlier in _earlier:
        is_same_layer = all(earlier.get(key) == choice.get(key) for key in ("cell", "batch", "hidden", "precision"))
        if is_same_layer and earlier.get("loop") in choice["milliseconds"]:
            choice["loop"] = earlier["loop"]
    return choice


def _cache_file(shape: LoopShape) -> Path:
    """Returns the path of the file that caches the choice for this shape.

    The key includes the library's file name, which depends on the cell, the kernels' source and the compiler.
    """
    card = hardware.describe(shape.device)
    key = [card, torch.__version__, shape.kernels.path.name, shape.precision, shape.batch, shape.hidden]
    return cache_folder() / "time-loops" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"


def _cached_choice(cell: DefinedCell, shape: LoopShape) -> Choice:
    path = _cache_file(shape)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        saved: Choice = json.loads(path.read_bytes())
        if saved.keys() == Choice.__required_keys__ and saved["loop"] in (GENERAL, PERSISTENT):
            return saved
    choice = _try_loops(cell, shape)
    with contextlib.suppress(OSError):  # the cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_json(path, choice)
    return choice


def _announce(choice: Choice, device: torch.device) -> None:
    layer = f"{choice['cell']} at batch {choice['batch']}, width {choice['hidden']}, {choice['precision']}"
    for loop, fault in choice["wrong"].items():
        warn(f"the {loop} time loop is WRONG on {hardware.describe(device)} for {layer} ({fault}); please report this")
    times = ", ".join(f"{loop} {value:.2f} ms" for loop, value in choice["milliseconds"].items())
    print(f"Time loop for {layer}: {choice['loop']} ({times})", file=sys.stderr)


def _try_loops(cell: DefinedCell, shape: LoopShape) -> Choice:
    dtype = abi.PRECISIONS[shape.precision]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(shape.device.type, enabled=False):
        milliseconds, wrong = _check_and_time(cell, shape)
    if not milliseconds:
        raise BackendError(f"no time loop is right on {hardware.describe(shape.device)}: {wrong}; use backend=unrolled")
    return Choice(
        cell=cell.name,
        batch=shape.batch,
        hidden=shape.hidden,
        precision="tf32" if dtype == torch.float32 else str(dtype).removeprefix("torch."),
        loop=min(milliseconds, key=milliseconds.__getitem__),
        milliseconds=milliseconds,
        wrong=wrong,
    )


def error_allowed(operands: torch.dtype) -> float:
    """Returns the relative error that products on tensor cores may cause.

    Tensor cores read float32 as TF32, which has as many digits as float16.
    """
    return _ROUNDINGS_ALLOWED * torch.finfo(torch.float16 if operands == torch.float32 else operands).eps


def _check_and_time(cell: DefinedCell, shape: LoopShape) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the milliseconds that each correct loop takes, and the fault of each wrong loop."""
    short = _random_call(cell, shape, _CHECKED_STEPS)
    long = _random_call(cell, shape, _STEPS)
    expected = _unrolled_results(cell, short)
    if any(result.isnan().any() or result.isinf().any() for result in expected):  # the cell needs other inputs
        with cuda_loops.trying(GENERAL):
            return {GENERAL: _milliseconds(cell, long, GENERAL)}, {}
    milliseconds = {}
    wrong = {}
    for loop in (GENERAL, PERSISTENT):
        try:
            with cuda_loops.trying(loop):
                error = largest_error(_fused_results(cell, short), expected)
                if error < error_allowed(abi.PRECISIONS[shape.precision]):
                    milliseconds[loop] = _milliseconds(cell, long, loop)
                else:
                    wrong[loop] = f"it differs from unrolled by {error:.1e}"
        except BackendError as fault:
            wrong[loop] = str(fault)
    return milliseconds, wrong


def _random_call(cell: DefinedCell, shape: LoopShape, steps: int) -> Call:
    """Returns a call with random inputs and weights. Uses its own generator, to leave the run's random state alone."""
    generator = torch.Generator().manual_seed(0)
    width = cell.gates * shape.hidden

    def uniform(bound: float, *sizes: int) -> Tensor:
        values = torch.empty(sizes, dtype=torch.float32, device="cpu")
        return values.uniform_(-bound, bound, generator=generator).to(shape.device)

    others = (cell.states - 1) * shape.hidden
    return Call(
        x=uniform(1, steps, shape.batch, _INPUTS),
        h=uniform(1, shape.batch, shape.hidden),
        c=1 + uniform(0.5, shape.batch, others) if others else None,  # a cell may divide by a state
        weight_ih=uniform(_INPUTS**-0.5, width, _INPUTS),
        weight_hh=uniform(shape.hidden**-0.5, width, shape.hidden),
        weight_hr=None,
        bias_ih=None,
        bias_hh=None,
        vectors=uniform(0.1, cell.vectors, shape.hidden) if cell.vectors else None,
        lengths=None,
        keep_h=None,
        keep_c=None,
        rate_h=0.0,
        rate_c=0.0,
        precision=shape.precision,
        reverse=False,
    )


def _fused_results(cell: DefinedCell, call: Call) -> list[Tensor]:
    """Returns the kernels' output, and the gradients of half its sum of squares for x and for the initial h."""
    kernel = kernel_of(cell.json)
    output, h, c, *saved = scan.forward(kernel, call)
    wanted = [name in ("x", "h") for name in Call._fields[: scan.DIFFERENTIABLE]]
    d_x, d_h, *_ = scan.backward(kernel, call, [output, torch.zeros_like(h), torch.zeros_like(c), *saved], wanted)
    return [output, d_x, d_h]


def _unrolled_results(cell: DefinedCell, call: Call) -> list[Tensor]:
    wide = Call(*(value.double() if isinstance(value, Tensor) else value for value in call))  # type: ignore[arg-type]
    inputs = [wide.x.requires_grad_(), wide.h.requires_grad_()]
    # The caller's hooks, such as those of checkpointing, must not see this pass.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        output, _, _ = unrolled.scan(cell, wide.x, direction_of(wide), None, False)
        gradients = torch.autograd.grad(output, inputs, output.detach(), materialize_grads=True)
    return [output.detach(), *gradients]


def largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Returns the largest mean error of any row of the batch or any unit of the output.

    Each error is a share of the mean magnitude of the expected tensor.

    A gradient is not judged unit by unit, since at a cell's kinks rounding flips a few of its values.
    """
    differences = []
    for ours, right in zip(found, expected, strict=True):
        differences.append((ours - right).abs() / right.abs().mean().clamp(min=1e-30))
    by_row = [difference.transpose(0, -2).flatten(1).mean(1) for difference in differences]
    by_unit = differences[0].mean((0, 1))
    return float(torch.cat([*by_row, by_unit]).max())


def _milliseconds(cell: DefinedCell, call: Call, loop: str) -> float:
    """Returns the median time of a forward and backward pass, run as a CUDA graph because training runs it so."""
    device = call.x.device
    run: Callable[[], object] = functools.partial(_fused_results, cell, call)
    try:
        run = cuda_graphs.captured(device, run)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        warn(f"the {loop} time loop cannot be captured as a CUDA graph ({first_line(error)}), and is timed without one")
    times = []
    for _ in range(_TIMINGS):
        hardware.synchronize(device)
        start = time.perf_counter()
        run()
        hardware.synchronize(device)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
