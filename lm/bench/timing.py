"""The timing rules: warm up, interleave the contenders, wait for the GPU, report median and spread."""

import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from lm.system import hardware
from lm.system.outputs import JSON, Kind, Output
from lm.tracking.plotting import plot_output

FEWEST_ROUNDS = 3


def time_once(function: Callable[[], object], device: torch.device) -> float:
    hardware.synchronize(device)
    start = time.perf_counter()
    function()
    hardware.synchronize(device)
    return time.perf_counter() - start


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    seconds: float,
    warmup: int,
    rounds: int,
    rest: float = 0.0,
) -> dict[str, list[float]]:
    """Times the contenders in turn, and returns each one's times in seconds.

    The budget of `seconds` can cut warm-up and timing to one round each. `rest` is the seconds of pause before each
    turn, in which another library's idle threads stop spinning.
    """
    deadline = time.perf_counter() + seconds / 4
    for _ in range(warmup):
        for function in contenders.values():
            time_once(function, device)
        if time.perf_counter() > deadline:
            break
    deadline = time.perf_counter() + seconds * 3 / 4
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for done in range(1, rounds + 1):
        for name, function in contenders.items():
            if rest:
                time.sleep(rest)
            times[name].append(time_once(function, device))
        # The budget may be overrun, up to a limit, to get enough rounds for a median.
        overrun = 3 * seconds if done < FEWEST_ROUNDS else 0
        if time.perf_counter() > deadline + overrun:
            break
    return times


def spread(values: Sequence[float]) -> float:
    """Returns the interquartile range as a share of the median."""
    if len(values) < 2:
        return 0.0
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return (high - low) / median


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    mixed = precision == "bf16-mixed"
    with ExitStack() as stack:
        if mixed and device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            # PyTorch's LSTM would still choose oneDNN, and fail.
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        stack.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False))
        yield


def conditions(device: torch.device, precision: str) -> dict[str, Any]:
    return {"hardware": hardware.describe(device), "torch": torch.__version__, "precision": precision}


class Files(NamedTuple):
    """Holds the files that a benchmark is asked to write."""

    report: Output | None
    plot: Output | None

    @classmethod
    def of(cls, args: Namespace, command: str) -> "Files":
        """Returns the files that `args` names. A file that could not be written is refused now, before the timing."""
        report = args.output and Output(args.output, Kind(f"a report by wordlm {command}", JSON), args.force)
        return cls(report, args.plot and plot_output(args.plot, command, args.force))


def publish(report: dict[str, Any], text: str, args: Namespace, output: Output | None = None) -> None:
    if output is not None:
        content = json.dumps(report, indent=2).encode()
        output.write(content)
        report = json.loads(output.kind.sealed(content))  # The printed report gets the file's checksum too.
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        heading = f"{report['hardware']}; torch {report['torch']}; {report['precision']}"
        print(f"{heading}\n{text}")
