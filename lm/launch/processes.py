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
from typing import Any
from unittest import mock

import torch

import lm
from lm.launch.trainer_options import TrainerOptions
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
def companions(options: TrainerOptions, settings: dict[str, Any], folder: Path) -> Iterator[None]:
    """Makes this process the first on its machine, unless torchrun or Slurm has started them all."""
    if options.world_size == 1:
        yield
        return
    shared, children = {}, []
    if "LOCAL_RANK" not in os.environ and not started_by_slurm():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        shared = {name: os.environ.get(name, value) for name, value in defaults.items()} | {"LOCAL_RANK": "0"}
        search = os.pathsep.join(filter(None, [str(Path(lm.__file__).parent.parent), os.environ.get("PYTHONPATH")]))
        for local in range(1, options.processes):
            command = [sys.executable, "-P", "-m", "lm.launch.worker", str(folder), json.dumps(settings)]
            environment = os.environ | shared | {"LOCAL_RANK": str(local), "PYTHONPATH": search}
            children.append(subprocess.Popen(command, env=environment))
    try:
        with mock.patch.dict(os.environ, shared):  # also undoes what Lightning adds, for a sweep's next trial
            yield
    except BaseException:
        for child in children:
            child.kill()
        raise
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        for child in children:
            child.wait()
