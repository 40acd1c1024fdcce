"""Finds this process's rank in a run on several devices, and connects the run's processes to each other."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from lm.cluster import slurm
from lm.cluster.signals import SignalTrap
from lm.cluster.worker import report_ready
from lm.cluster.workers import Work, is_lost_peer, supervised_workers
from lm.system import hardware
from lm.system.environment import environment_with
from lm.system.errors import UserError
from lm.training.trainer_options import TrainerOptions

_MEETING_ON_ONE_NODE = timedelta(seconds=20)  # Slurm starts its tasks together
_LONG_WAIT = timedelta(minutes=30)


def started_by_slurm() -> bool:
    return slurm.tasks() > 1 and "LOCAL_RANK" not in os.environ


def _is_slurm_task(options: TrainerOptions) -> bool:
    """Returns whether `srun` started this process as part of a distributed run. If not, each task is its own run."""
    return options.world_size > 1 and started_by_slurm()


def _variables(options: TrainerOptions) -> dict[str, str]:
    return slurm.place_variables() if _is_slurm_task(options) else {}


def rank(options: TrainerOptions) -> int:
    """Returns this process's global rank. It works before Lightning has started."""
    if options.world_size == 1:
        return 0
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"])
    variables = os.environ | _variables(options)
    return int(variables.get("NODE_RANK", "0")) * options.processes + int(variables.get("LOCAL_RANK", "0"))


def check_cluster(options: TrainerOptions) -> None:
    if _is_slurm_task(options):
        fits = (slurm.tasks(), slurm.nodes()) == (options.world_size, options.num_nodes)
        if not fits or not slurm.are_tasks_even():
            raise UserError(
                f"srun has started {slurm.tasks()} tasks on {slurm.nodes()} nodes, which does not fit "
                f"trainer.devices={options.processes} and trainer.num_nodes={options.num_nodes}; "
                f"change those, or use srun --nodes={options.num_nodes} --ntasks-per-node={options.processes}"
            )
        return
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]
    if options.num_nodes > 1 and missing and "LOCAL_RANK" not in os.environ:
        raise UserError(
            f"trainer.num_nodes={options.num_nodes} needs {', '.join(missing)}; set them, or use torchrun or srun"
        )


@contextmanager
def early_meeting(options: TrainerOptions) -> Iterator[Callable[[], None]]:
    """Connects the run's processes early if nothing supervises them, and yields a function that waits for them all.

    They connect before any of them can refuse the run, so that the others notice if one does.
    """
    is_slurm_task = _is_slurm_task(options)
    is_one_a_node = options.num_nodes > 1 and options.processes == 1 and "LOCAL_RANK" not in os.environ
    if not (is_slurm_task or is_one_a_node):
        yield lambda: None
        return
    patience = _MEETING_ON_ONE_NODE if is_slurm_task and options.num_nodes == 1 else _LONG_WAIT
    with environment_with(**_variables(options)), _process_group():
        _meet(options, patience)
        yield _wait_for_all


def _meet(options: TrainerOptions, patience: timedelta) -> None:
    own_rank = rank(options)
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        with _ctrl_c_kills():
            store = distributed.TCPStore(address, port, options.world_size, own_rank == 0, patience)
    except distributed.DistError as error:
        raise UserError(
            f"the run's processes could not meet at {address}:{port}; see the others' errors, or set MASTER_PORT"
        ) from error
    store.set_timeout(_LONG_WAIT)
    backend = "gloo" if options.device_type == "cpu" else "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, store=store, rank=own_rank, world_size=options.world_size)


def _wait_for_all() -> None:
    distributed.all_reduce(torch.zeros(1))


@contextmanager
def _ctrl_c_kills() -> Iterator[None]:
    """Lets Ctrl-C kill the process at once within the block.

    Python's own handler cannot run while torch waits. Killing is safe, since nothing has been written yet.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _process_group() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_lost_peer(error):
            raise UserError("another process of this run has stopped; see its error") from error
        raise
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


@contextmanager
def worker_processes(
    options: TrainerOptions, work: Work, trap: SignalTrap, on_stuck: Callable[[Exception], None] | None
) -> Iterator[None]:
    """Starts this machine's other processes, with this one as the first, unless torchrun or Slurm started them all."""
    if not options.distributed:
        yield
        return
    variables = _variables(options)
    count = 0
    if "LOCAL_RANK" not in os.environ | variables:
        variables = _meeting_place() | {"LOCAL_RANK": "0"}
        count = options.processes - 1
    with (
        environment_with(**variables),  # it also undoes what Lightning adds, for a sweep's next trial
        _process_group(),
        supervised_workers(count, work, trap, on_stuck),
    ):
        report_ready()
        yield


def _meeting_place() -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = str(probe.getsockname()[1])
    return {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT", free_port),
    }


def own_device(options: TrainerOptions) -> torch.device:
    if options.device_type == "cpu":
        return torch.device("cpu")
    local_rank = rank(options) % options.processes
    index = options.devices[local_rank] if isinstance(options.devices, list) else local_rank
    device = torch.device("cuda", index)
    hardware.check_torch_has_code_for(device)
    torch.cuda.set_device(device)
    return device
