"""Starts the other processes of a run on several devices.

Lightning's launcher would run the whole command line again, and so a whole sweep. These processes
are handed one run's resolved settings instead.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lm.launch.trainer_options import TrainerOptions
from lm.runs.settings import Settings
from lm.system import package
from lm.system.environment import environment_with
from lm.system.errors import UserError


def started_by_slurm() -> bool:
    return int(os.environ.get("SLURM_NTASKS", "1")) > 1 and "LOCAL_RANK" not in os.environ


def rank(options: TrainerOptions) -> int:
    """This process's place in the run, before Lightning has started."""
    if options.world_size == 1:
        return 0
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"])
    if started_by_slurm():
        return int(os.environ["SLURM_PROCID"])
    return int(os.environ.get("NODE_RANK", "0")) * options.processes + int(os.environ.get("LOCAL_RANK", "0"))


def check_cluster(options: TrainerOptions) -> None:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]
    if options.num_nodes > 1 and missing and "LOCAL_RANK" not in os.environ and not started_by_slurm():
        raise UserError(f"trainer.num_nodes={options.num_nodes} needs {', '.join(missing)}; set them, or use torchrun")


@contextmanager
def worker_processes(options: TrainerOptions, settings: Settings, folder: Path) -> Iterator[None]:
    """Makes this process the first on its machine, unless torchrun or Slurm has started them all."""
    if not options.distributed:
        yield
        return
    is_started_by_others = "LOCAL_RANK" in os.environ or (options.world_size > 1 and started_by_slurm())
    variables = {} if is_started_by_others else _meeting_place() | {"LOCAL_RANK": "0"}
    workers = []
    with environment_with(**variables):  # it also undoes what Lightning adds, for a sweep's next trial
        try:
            if not is_started_by_others:
                for local_rank in range(1, options.processes):
                    workers.append(_start_worker(local_rank, settings, folder))
            yield
        except BaseException:
            for worker in workers:
                worker.kill()
            raise
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            for worker in workers:
                worker.wait()


def _meeting_place() -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = str(probe.getsockname()[1])
    return {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT", free_port),
    }


def _start_worker(local_rank: int, settings: Settings, folder: Path) -> subprocess.Popen[bytes]:
    """It finds modules where this process does, so it finds the user's callbacks and optimizer too."""
    search = [str(package.FOLDER.parent), *map(os.path.abspath, sys.path)]
    environment = os.environ | {"LOCAL_RANK": str(local_rank), "PYTHONPATH": os.pathsep.join(search)}
    command = [sys.executable, "-P", "-m", "lm.launch.worker", str(folder), json.dumps(settings)]
    return subprocess.Popen(command, env=environment)


def own_device(options: TrainerOptions) -> torch.device:
    if options.device_type == "cpu":
        return torch.device("cpu")
    local_rank = rank(options) % options.processes
    index = options.devices[local_rank] if isinstance(options.devices, list) else local_rank
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device
