"""Finds the C++ compiler and the flags for this machine's CPU."""

import os
import platform
import shlex
import shutil
import subprocess
import sys

from lm.kernels.abi import SOURCES
from lm.kernels.build import BuildPlan
from lm.system.errors import BuildError

FLAGS = ["-std=c++17", "-O3", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", "-pthread"]
CELL_SOURCE = SOURCES / "cpu" / "cell.cpp"


def find_compiler() -> list[str]:
    if sys.platform == "win32":
        raise BuildError("the fused kernels build only on Linux and macOS; run wordlm under WSL")
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={chosen[0]} was not found" if chosen else "none was found"
    raise BuildError(f"the fused kernels need a C++ compiler and {missing}; {_install_hint()}")


def _install_hint() -> str:
    if sys.platform == "darwin":
        return "install one with `xcode-select --install`"
    if shutil.which("dnf"):
        return "install one with `sudo dnf install gcc-c++`"
    return "install one with `sudo apt install g++`"


def _flags_for_this_cpu() -> str:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return "-march=native"
    if sys.platform == "darwin":  # some of its compilers lack `native`, and all assume an M1, which is enough
        return ""
    return "-mcpu=native"


def recipe() -> BuildPlan:
    compiler = find_compiler()
    target = shlex.split(os.environ.get("WORDLM_CPU_FLAGS", _flags_for_this_cpu()))
    # The predefined macros name the compiler's version and every instruction set in use.
    probe = subprocess.run([*compiler, *target, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True, text=True)
    if probe.returncode:
        command = shlex.join([*compiler, *target])
        raise BuildError(f"`{command}` does not work; {_install_hint()}, or set CXX or WORDLM_CPU_FLAGS")
    macros = "\n".join(sorted(probe.stdout.splitlines()))
    # On Linux torch has loaded GNU OpenMP. Compiling against it shares torch's threads; a second
    # runtime, such as Clang's, would fight them for the cores.
    openmp = ["-fopenmp"] if sys.platform == "linux" and "__clang__" not in macros else []
    compile_command = [*compiler, *FLAGS, *openmp, *target]
    return BuildPlan(
        name="CPU",
        sources=sorted(set((SOURCES / "cpu").glob("*.cpp")) - {CELL_SOURCE}),
        compile=compile_command,
        link=[*compile_command, "-shared"],
        libraries=[],
        toolchain=macros,
    )
