import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import support

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# One cache for all test processes, so that the kernels are built once.
os.environ.setdefault("WORDLM_CACHE", str(Path(tempfile.gettempdir()) / f"wordlm-tests-{os.getuid()}"))
# The loggers' tests stay on this machine.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Our own products are tested on every CPU. tests/kernels/test_torchs_products.py takes the other route.
os.environ.setdefault("WORDLM_PRODUCTS", "wordlm")
for name in [name for name in os.environ if name.startswith("SLURM_")]:  # or a test could requeue the job that runs it
    del os.environ[name]
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup, runs would ignore the tests' hang-ups too
    signal.signal(signal.SIGHUP, lambda number, frame: None)


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads(monkeypatch):
    """Sets the kernels' thread count, beyond the machine's cores if need be."""
    from lm.kernels import library

    return lambda count: monkeypatch.setattr(library, "thread_count", lambda: count)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A corpus of 24 windows an epoch for a tiny run, with enough validation text for two streams."""
    folder = tmp_path_factory.mktemp("text")
    for seed, (split, count) in enumerate({"train": 80, "valid": 160, "test": 30}.items()):
        support.write_lines(folder / f"{split}.txt", support.sentences(count, seed))
    return folder


@pytest.fixture(scope="session")
def run(text, tmp_path_factory):
    """A finished run that has learnt something. Tests must not change it."""
    overrides = ["model=quick", "model.embedding_size=12", "model.epochs=6", "model.lr=0.03", "model.sampled_words=0"]
    return support.train(tmp_path_factory.mktemp("runs") / "run", text, *overrides, "model.num_layers=2")


@pytest.fixture
def model_copy(run, tmp_path):
    return shutil.copytree(run / "model", tmp_path / "copy, é")
