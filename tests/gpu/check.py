"""make gpu-check: tests, sanitizer, benchmarks and a short training on one device, in one report.

It needs no network. Each part has its own time limit, and a failure does not stop the others.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from lm.system import atomic, hardware
from lm.system.cache import cache_folder
from lm.system.errors import one_line_errors

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 580


class Part(NamedTuple):
    name: str
    seconds: int
    command: str
    persistent: bool = False
    needs_gpu: bool = False


def parts(device: str, scratch: str) -> list[Part]:
    python, gpu = shlex.quote(sys.executable), device == "cuda"
    pytest, bench = f"{python} -m pytest -q -m gpu", f"{python} -m lm bench"
    layers = f"{bench} layers --device {device} --seconds 0.3 --max-hidden {4096 if gpu else 500}"
    train = f"{bench} train --device {device} --seconds 2 {'' if gpu else '--models small'}"
    sanitized = f"--error-exitcode 1 {pytest} tests/gpu/test_kernels.py -k 'float64 or head or update'"
    zoneout = "--models small --contenders fused unrolled --set model.zoneout_h=0.05 model.zoneout_c=0.5"
    run = f"model=small trainer.accelerator={device} trainer.max_steps=300 hydra.run.dir={shlex.quote(scratch)}/run"
    return [
        Part("selfcheck", 120, f"{python} -m lm selfcheck --device {device}"),
        Part("tests", 150, f"{pytest} tests/gpu"),
        Part("training on Penn Treebank", 90, f"{python} train.py {run} trainer.enable_progress_bar=false"),
        Part("bench train", 180, f"{train} --contenders plain {'plain-captured' * gpu} cudnn fused"),
        Part("bench train, persistent", 60, f"{train} --models small medium --contenders fused", True, True),
        Part("bench train, zoneout", 60, f"{train} {zoneout} cuda_graph=false"),
        Part("bench layers", 60, layers),
        Part("bench layers, persistent", 60, layers, True, True),
        Part("memcheck", 90, f"compute-sanitizer --tool memcheck {sanitized}", needs_gpu=True),
        Part("racecheck", 90, f"compute-sanitizer --tool racecheck {sanitized}", needs_gpu=True),
    ]


def run_part(part: Part, device: str, seconds: float) -> tuple[str, str]:
    """Its status and output."""
    command = shlex.split(part.command)
    if part.needs_gpu and device != "cuda":
        return "skipped", "It needs a GPU."
    if not shutil.which(command[0]):
        return "skipped", f"{command[0]} is not on the PATH; it comes with the CUDA toolkit."
    environment = os.environ | {"WORDLM_TEST_DEVICE": device, "WORDLM_PERSISTENT": str(int(part.persistent))}
    environment |= {"TQDM_DISABLE": "1", "PYTHONUNBUFFERED": "1", "WORDLM_CACHE": str(cache_folder())}
    if command[0] == "compute-sanitizer":  # torch's allocator would hide overruns within its blocks
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=max(1.0, min(part.seconds, seconds)))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "out of time", process.communicate()[0]
    return "failed" if process.returncode else "passed", output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "outputs" / "gpu-check.md")
    parser.add_argument("--only", nargs="+", default=[""], help="parts whose names contain one of these")
    args = parser.parse_args()
    deadline, summary, details = time.monotonic() + TOTAL_SECONDS, [], []
    heading = f"# gpu-check on {hardware.describe(hardware.find_device(args.device))}\n"
    with tempfile.TemporaryDirectory() as scratch:
        for part in [p for p in parts(args.device, scratch) if any(word in p.name for word in args.only)]:
            start = time.monotonic()
            status, output = run_part(part, args.device, deadline - start)
            summary.append(f"- {part.name}: {status} ({time.monotonic() - start:.0f} s)")
            details.append(f"\n## {part.name}\n\n```\n$ {part.command}\n{output[-20000:].strip()}\n```")
            print(summary[-1], flush=True)
            atomic.write_text(args.report, "\n".join([heading, *summary, *details, ""]))
    print(f"The report is {args.report}")
    sys.exit(not summary or any(": failed" in line or ": out of time" in line for line in summary))


if __name__ == "__main__":
    with one_line_errors():
        main()
