"""Times trainers in turns, each in a process of its own, along with large matrix products as a yardstick."""

import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from lm.bench import contenders, timing
from lm.kernels import abi, buffers
from lm.ops.linear import own_product
from lm.system import startup
from lm.system.environment import environment_with
from lm.system.errors import UserError

_PRODUCT_SIZE = {"cpu": 2048, "cuda": 8192}
_TURN_SECONDS = 0.5
_SETTLE_SECONDS = 0.02  # for the last contender's threads to stop spinning


Figures = dict[str, Any]  # what a contender reports of a turn; the keys depend on the contender


@dataclass
class Race:
    product_gflops: dict[torch.dtype, dict[str, float]]  # the median of each way to multiply
    turns: dict[str, list[Figures]]  # of the contenders that ran to the end
    failures: dict[str, str]  # why the others did not


def _products(device: torch.device, dtype: torch.dtype, with_ours: bool) -> dict[str, Callable[[], object]]:
    """Returns a function for each available way of computing a large matrix product."""
    size = _PRODUCT_SIZE[device.type]
    a, b = torch.randn(2, size, size, device=device)
    rounded_a = a.to(dtype)
    rounded_b = b.to(dtype)
    ways: dict[str, Callable[[], object]] = {"torch.mm": lambda: rounded_a @ rounded_b}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(rounded_b, size)
        ways["oneDNN, packed"] = lambda: torch.ops.mkldnn._linear_pointwise(rounded_a, packed, None, "none", [], "")
    if device.type == "cpu" and with_ours:
        ways["wordlm"] = lambda: own_product(a, b, abi.PRECISIONS.index(dtype), buffers.empty(a.shape, a))
    return ways


def run_race(
    names: list[str],
    overrides: list[str],
    device: torch.device,
    dtypes: list[torch.dtype],
    seconds: float,
    folder: Path,
) -> Race:
    """Times the contenders in rounds. In each round the matrix products take a turn, and then each contender does."""
    context = multiprocessing.get_context("spawn")
    processes = []
    connections: dict[str, Connection] = {}
    turns: dict[str, list[Figures]] = {name: [] for name in names}
    with_ours = any(name.startswith("fused") for name in names)
    gflop = 2 * _PRODUCT_SIZE[device.type] ** 3 / 1e9
    products = {dtype: _products(device, dtype, with_ours) for dtype in dtypes}
    rates: dict[torch.dtype, dict[str, list[float]]] = {dtype: defaultdict(list) for dtype in dtypes}
    failures = {}

    def receive(name: str) -> Figures | None:
        """Returns a contender's figures for its turn, or None if it failed.

        A contender that fails sends the reason in place of its figures, and leaves the race.
        """
        try:
            reply = connections[name].recv()
        except EOFError:
            reply = "its process died"
        if isinstance(reply, str):
            failures[name] = reply
            del connections[name]
            return None
        return reply

    try:
        for name in names:
            connections[name], theirs = context.Pipe()
            process = context.Process(target=contenders.serve, args=(name, overrides, device, folder / name, theirs))
            processes.append(process)
            with environment_with(**({} if name in contenders.PLAIN else startup.waiting_policy())):
                process.start()
            theirs.close()
            receive(name)  # waits until the contender has warmed up
        deadline = time.perf_counter() + seconds
        rounds = 0
        while connections and (rounds < timing.FEWEST_ROUNDS or time.perf_counter() < deadline):
            rounds += 1
            for dtype in dtypes:
                for name, function in products[dtype].items():
                    function()
                    rates[dtype][name].append(gflop / timing.time_once(function, device))
            for name in list(connections):
                time.sleep(_SETTLE_SECONDS)
                connections[name].send(min(_TURN_SECONDS, seconds / 10))
                figures = receive(name)
                if figures is not None:
                    turns[name].append(figures)
    finally:
        for process in processes:
            process.kill()
            process.join()
        buffers.release()
    if not connections:
        raise UserError(next(iter(failures.values())))
    return Race(
        product_gflops={dtype: _medians(rates[dtype]) for dtype in dtypes},
        turns={name: turns[name] for name in connections},
        failures=failures,
    )


def _medians(rates: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in rates.items()}
