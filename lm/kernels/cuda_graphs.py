"""Capturing work as a CUDA graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the device's one stream for captures. There is one because graphs share memory only within a stream."""
    return torch.cuda.Stream(device)


def warm_up(device: torch.device, work: Callable[[], object]) -> None:
    """Runs the work once before a capture, since libraries make their handles at first use, which a capture forbids."""
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream(device).wait_stream(stream)


@contextlib.contextmanager
def capturing(device: torch.device, shares_with: torch.cuda.CUDAGraph | None = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Captures the block's work as a CUDA graph, which it yields.

    The graph shares the memory of `shares_with`, if given. Graphs that share memory overwrite each other's results.
    """
    graph = torch.cuda.CUDAGraph()
    pool = None if shares_with is None else shares_with.pool()
    # cuBLAS's workspace must lie in the graph's own memory: torch frees the stream's when any graph of it is dropped.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # Other threads, such as NCCL's, go on meanwhile.
        with torch.cuda.graph(graph, pool, _side_stream(device), capture_error_mode="thread_local"):
            yield graph
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def captured(device: torch.device, work: Callable[[], object]) -> Callable[[], object]:
    """Captures the work as a CUDA graph, and returns a function that replays it.

    A CPU, where the tests run the GPU's kernels, has no graphs, so there `work` itself is returned.
    """
    if device.type != "cuda":
        return work
    warm_up(device, work)
    with capturing(device) as graph:
        work()
    return graph.replay
