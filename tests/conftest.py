"""The fixtures of all tests. Each imports what it needs, since the process that only hands tests out needs none."""

import copy
import dataclasses
import gc
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# With torch and Lightning loaded, a full collection takes a third of a second.
gc.set_threshold(20_000, 20, 100)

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


def pytest_sessionstart(session):
    """Corpora are keyed by their text and options, so those of an earlier session would hide a change of the code."""
    if not hasattr(session.config, "workerinput"):
        shutil.rmtree(Path(os.environ["WORDLM_CACHE"], "corpora"), ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish():
    gc.freeze()  # Otherwise pytest and Python would each collect several times on the way out.


@pytest.fixture(autouse=True, scope="session")
def quick_process():
    import torch

    from tests import caches

    torch.set_num_threads(1)
    caches.install()
    os.fsync = lambda descriptor: None  # No test cuts the power.


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def logged(monkeypatch):
    """Gives the test's tiny runs TensorBoard's logger, so that their curves can be read."""
    monkeypatch.setattr("tests.support.WITHOUT_LOGGER", [])


@pytest.fixture
def one_trace(monkeypatch):
    """Has the test's exports to ONNX trace each set of weights once, since that takes a second."""
    from lm.export import onnx_tracing

    trace, traced = onnx_tracing.trace_step, {}

    def trace_once(network, names):
        weights = b"".join(weight.numpy().tobytes() for weight in network.state_dict().values())
        if weights not in traced:
            traced[weights] = trace(network, names)
        return copy.deepcopy(traced[weights])

    monkeypatch.setattr(onnx_tracing, "trace_step", trace_once)


@pytest.fixture
def threads(monkeypatch):
    """Sets the kernels' thread count, beyond the machine's cores if need be."""
    from lm.kernels import library

    return lambda count: monkeypatch.setattr(library, "thread_count", lambda: count)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A corpus of 24 windows an epoch for a tiny run, with enough validation text for two streams."""
    from tests import support

    folder = tmp_path_factory.mktemp("text")
    for seed, (split, count) in enumerate({"train": 80, "valid": 160, "test": 30}.items()):
        support.write_lines(folder / f"{split}.txt", support.sentences(count, seed))
    return folder


@pytest.fixture(scope="session")
def run(text, tmp_path_factory):
    """A finished run that has learnt something. Tests must not change it."""
    from tests import support

    overrides = ["model=quick", "model.embedding_size=12", "model.epochs=6", "model.lr=0.03", "model.sampled_words=0"]
    return support.train(
        tmp_path_factory.mktemp("runs") / "run", text, *overrides, "model.num_layers=2", "trainer.logger=true"
    )


@pytest.fixture
def model_copy(run, tmp_path):
    return shutil.copytree(run / "model", tmp_path / "copy, é")


@pytest.fixture
def large_text(monkeypatch):
    """Makes the recipe be chosen as if the training split had 17 million tokens."""
    import numpy as np

    from lm.training.first_text import training_corpus

    def lengthened(config):
        corpus = training_corpus(config)
        return dataclasses.replace(corpus, ids=corpus.ids | {"train": np.broadcast_to(np.int32(2), 17_000_000)})

    monkeypatch.setattr("lm.launch.settling.training_corpus", lengthened)
