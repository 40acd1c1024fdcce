"""How much memory there is, and how much this process has used."""

import sys
from pathlib import Path

import psutil

from lm.system.errors import UserError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    machine = psutil.virtual_memory()
    if sys.platform == "darwin":  # macOS keeps its memory full, and makes room by compressing what is not wired
        return int(machine.total - machine.wired)
    limits = [int(machine.available)]
    for path in map(Path, _CONTAINER_LIMITS):
        if not path.is_file():
            continue
        text = path.read_text().strip()
        if text.isdigit():
            limits.append(int(text))
    return min(limits)


def require(needed: int, what: str, cure: str, available: int | None = None) -> None:
    if available is None:
        available = available_bytes()
    if needed > available:
        raise UserError(
            f"{what} needs about {needed / 2**30:,.1f} GiB and {available / 2**30:,.1f} GiB is free; {cure}"
        )


def peak_mib() -> float:
    """Returns the most resident memory that this process has used so far, in MiB."""
    if sys.platform == "linux":  # getrusage would include the parent's peak from before the exec
        status = Path("/proc/self/status").read_text()
        kibibytes = status.split("VmHWM:")[1].split()[0]
        return int(kibibytes) / 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
