"""Reads what Slurm's environment variables say about this process, and asks Slurm to requeue a job."""

import os
import subprocess
import sys

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # ids from here up are not srun's steps, such as the shell of `salloc`
_FIRST_PORT = 15000
_PORTS = 10000
_REQUEUE_SECONDS = 20


def job_id() -> str | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if job.isdecimal() else None


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _step() -> int | None:
    """Returns the number of the job step, or None unless `srun` has started this process.

    A batch script and `salloc` set most of the same variables, so those alone do not show that it has.
    """
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if step is None:
        return 0 if "SLURM_STEP_NUM_TASKS" in os.environ else None
    return int(step) if 0 <= int(step) < _FIRST_SPECIAL_STEP else None


def tasks() -> int:
    """Returns how many copies of this command `srun` has started."""
    if _step() is None:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1"))


def nodes() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES", "1"))


def task_number() -> int:
    return int(os.environ.get("SLURM_PROCID", "0")) if tasks() > 1 else 0


def is_first_process() -> bool:
    """Returns whether this is the first copy of the command that torchrun or srun started, or the only one."""
    return task_number() == 0 and all(os.environ.get(name, "0") == "0" for name in ("RANK", "NODE_RANK"))


def are_tasks_even() -> bool:
    """Returns whether every node has the same number of tasks.

    Slurm writes 2(x3) for two tasks on each of three nodes, and a list with commas if the numbers differ.
    """
    return "," not in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")


def place_variables() -> dict[str, str]:
    """Returns the variables with this task's ranks and meeting address, as if the user had started it by hand."""
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    address = "127.0.0.1"
    if nodes() > 1:
        names = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_NODELIST"]
        address = SLURMEnvironment.resolve_root_node_address(names)
    port = _FIRST_PORT + (int(job_id() or 0) * 16 + (_step() or 0)) % _PORTS  # jobs and steps may share a node
    return {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", address),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
        "NODE_RANK": os.environ.get("SLURM_NODEID", "0"),
        "LOCAL_RANK": os.environ.get("SLURM_LOCALID", str(task_number())),
    }


def requeue() -> None:
    job = job_id()
    if job is None:
        return
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, timeout=_REQUEUE_SECONDS)
    except (OSError, subprocess.SubprocessError):
        print(f"warning: `scontrol requeue {job}` failed; continue the run with resume=", file=sys.stderr)
