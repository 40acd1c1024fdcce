"""make gpu-check: checks, benchmarks and real trainings on one device, in one report.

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

from lm.system import hardware
from lm.system.cache import cache_folder
from lm.system.errors import one_line_errors
from lm.system.outputs import MARKUP, Kind, Output

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 580
_MANY_BUILDS = "every_cell or random_cell or activations"


class Part(NamedTuple):
    name: str
    seconds: int  # and whatever the parts before have left over
    command: str
    needs_gpu: bool = False


def first_parts(device: str, scratch: str) -> list[Part]:
    """The most telling come first."""
    python = shlex.quote(sys.executable)
    gpu = device == "cuda"
    train = f"{python} train.py trainer.accelerator={device} trainer.enable_progress_bar=false"
    if not gpu:
        train += " trainer.max_steps=10 trainer.limit_val_batches=1 trainer.limit_test_batches=1"
    folder = shlex.quote(scratch)
    return [
        Part("selfcheck", 90, f"{python} -m lm selfcheck --device {device}"),
        Part("bench train", 150, _bench_train(device, "32-true")),
        Part("quick", 60, f"{train} model=quick hydra.run.dir={folder}/quick"),
        Part("medium", 160, f"{train} backend=fused model=medium trainer.max_time=120 hydra.run.dir={folder}/medium"),
        Part("tests", 110, f"{python} -m pytest -q -m gpu tests/gpu -k 'not ({_MANY_BUILDS})'"),
    ]


def more_parts(device: str) -> list[Part]:
    python = shlex.quote(sys.executable)
    pytest = f"{python} -m pytest -q -m gpu tests/gpu/test_kernels.py"
    sanitized = f"--error-exitcode 1 {pytest} -k 'rounding or float64 or head or update'"
    widest = 4096 if device == "cuda" else 500
    return [
        Part("bench train in bfloat16", 150, _bench_train(device, "bf16-mixed")),
        Part("tests of every cell", 180, f"{pytest} -k '{_MANY_BUILDS}'"),
        Part("bench layers", 70, f"{python} -m lm bench layers --device {device} --seconds 0.3 --max-hidden {widest}"),
        Part("memcheck", 85, f"compute-sanitizer --tool memcheck {sanitized}", needs_gpu=True),
        Part("racecheck", 85, f"compute-sanitizer --tool racecheck {sanitized}", needs_gpu=True),
    ]


def _bench_train(device: str, precision: str) -> str:
    command = f"{shlex.quote(sys.executable)} -m lm bench train --device {device} --precision {precision} --seconds 2"
    if device == "cuda":
        return f"{command} --models medium small large --contenders plain plain-captured fused"
    return f"{command} --models small --contenders plain fused"


def run_part(part: Part, device: str, seconds: float) -> tuple[str, str]:
    """Its status and output."""
    command = shlex.split(part.command)
    if part.needs_gpu and device != "cuda":
        return "skipped", "It needs a GPU."
    if not shutil.which(command[0]):
        return "skipped", f"{command[0]} is not on the PATH; it comes with the CUDA toolkit."
    environment = os.environ | {"WORDLM_TEST_DEVICE": device}
    environment |= {"TQDM_DISABLE": "1", "PYTHONUNBUFFERED": "1", "WORDLM_CACHE": str(cache_folder())}
    if command[0] == "compute-sanitizer":  # torch's allocator would hide overruns within its blocks
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=max(1.0, seconds))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "out of time", process.communicate()[0]
    return "failed" if process.returncode else "passed", output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "outputs" / "gpu-check.md")
    parser.add_argument("--only", nargs="+", default=[""], help="parts whose names contain one of these")
    parser.add_argument("--more", action="store_true", help="the second ten minutes' parts")
    parser.add_argument("--force", action="store_true", help="replace a file that is not an earlier report")
    args = parser.parse_args()
    report = Output(args.report, Kind("a report of gpu-check", MARKUP), args.force)
    deadline = time.monotonic() + TOTAL_SECONDS
    summary = []
    details = []
    heading = f"# gpu-check on {hardware.describe(hardware.find_device(args.device))}\n"
    with tempfile.TemporaryDirectory() as scratch:
        offered = more_parts(args.device) if args.more else first_parts(args.device, scratch)
        parts = [part for part in offered if any(word in part.name for word in args.only)]
        for number, part in enumerate(parts):
            start = time.monotonic()
            kept_for_later = sum(later.seconds for later in parts[number + 1 :])
            status, output = run_part(part, args.device, deadline - start - kept_for_later)
            summary.append(f"- {part.name}: {status} ({time.monotonic() - start:.0f} s)")
            details.append(f"\n## {part.name}\n\n```\n$ {part.command}\n{output[-20000:].strip()}\n```")
            print(summary[-1], flush=True)
            report.write("\n".join([heading, *summary, *details, ""]).encode())
    print(f"The report is {args.report}")
    sys.exit(not summary or any(": failed" in line or ": out of time" in line for line in summary))


if __name__ == "__main__":
    with one_line_errors():
        main()
