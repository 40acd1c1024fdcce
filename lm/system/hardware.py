"""Names the hardware, and sets how a GPU multiplies float32."""

import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch

from lm.system.errors import UserError

_OPENMP_PINS_THREADS = any(name in os.environ for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"))


def thread_count() -> int:
    """Returns torch's thread count, but no more than the cores that this process may run on."""
    # Under OMP_PROC_BIND the calling thread is pinned to one core, which says nothing of the team.
    if not hasattr(os, "sched_getaffinity") or _OPENMP_PINS_THREADS:
        return torch.get_num_threads()
    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))


@functools.cache
def use_one_thread_after_fork() -> None:
    """Makes forked children use one thread. They have none of OpenMP's threads, and would wait for them for ever."""
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _cpu_name() -> str:
    if sys.platform == "darwin":
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True)
        return answer.stdout.strip() or platform.machine()
    info = Path("/proc/cpuinfo")
    if info.exists():
        found = re.search(r"model name\s*: (.*)", info.read_text())
        if found:
            return found[1]
    return platform.machine()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{_cpu_name()}, {instructions}, {thread_count()} threads"


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("mps"):
        raise no_mac_gpu("the device cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise UserError(f"unknown device {name}; use cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    index = device.index or 0
    if index >= torch.cuda.device_count():
        raise UserError(f"torch sees {torch.cuda.device_count()} GPUs, so there is no {name}; use the device cpu")
    device = torch.device("cuda", index)
    check_torch_has_code_for(device)
    return device


def no_mac_gpu(instead: str) -> UserError:
    return UserError(f"wordlm does not run on a Mac's GPU (mps), but on its CPU; use {instead}")


def check_torch_has_code_for(gpu: torch.device) -> None:
    """Refuses a card that this build of torch was not compiled for. torch would fail at its first operation."""
    major, minor = torch.cuda.get_device_capability(gpu)
    card = 10 * major + minor
    compiled = " ".join(torch.cuda.get_arch_list())
    binaries = [int(number) for number in re.findall(r"sm_(\d+)", compiled)]
    portable = [int(number) for number in re.findall(r"compute_(\d+)", compiled)]  # the driver compiles these
    has_binary = any(10 * major <= number <= card for number in binaries)
    if not binaries or has_binary or any(number <= card for number in portable):
        return
    cure = "install a build of torch for a newer CUDA"
    if card < min(binaries):
        cure = "install a build of torch that still has it, such as one for CUDA 12.6, and use backend=cudnn"
    raise UserError(f"torch {torch.__version__} has no code for this GPU (compute capability {major}.{minor}); {cure}")


def has_bfloat16(device_type: str) -> bool:
    """Returns whether every backend has fast bfloat16 products here."""
    if device_type == "cuda":
        return all(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(torch.cuda.device_count()))
    return matrix_unit_type() == torch.bfloat16 or bool(torch.cpu._is_avx512_bf16_supported())


@functools.cache
def matrix_unit_type() -> torch.dtype | None:
    """Returns the type that this CPU's matrix units multiply, if it has any that PyTorch uses."""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return torch.bfloat16 if torch.cpu._is_amx_tile_supported() else None
    if sys.platform == "darwin":  # through Accelerate
        return torch.float32
    has_instructions = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if has_instructions else None


def set_tf32(enabled: bool) -> None:
    """Turns TF32 on or off for cuDNN and for other matrix products alike.

    By default cuDNN's RNN uses TF32 and other products do not, so backends would differ.
    """
    torch.backends.cuda.matmul.allow_tf32 = enabled
    torch.backends.cudnn.allow_tf32 = enabled
    # Sums of half-precision products stay in float32.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
