import os

import pytest

from lm.kernels import library, nvcc
from lm.system import hardware
from tests import support
from tests.cuda import host


@pytest.fixture
def shim(monkeypatch):
    """The CUDA kernels built for the host, if WORDLM_TEST_SHIM is set. They then serve CPU tensors."""
    if "WORDLM_TEST_SHIM" not in os.environ:
        return None
    kernels = library.open_library(host.plan(), cuda=True)
    monkeypatch.setattr(library, "library_for", lambda device: kernels)
    support.use_cell_builds(monkeypatch, host.plan(), nvcc.CELL_SOURCE, cuda=True)
    return host.runtime()


@pytest.fixture
def device(shim):
    hardware.set_tf32(False)
    yield hardware.find_device(os.environ.get("WORDLM_TEST_DEVICE", "auto"))
    hardware.set_tf32(False)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def cuda_kernels(device):
    if not library.library_for(device).cuda:
        pytest.skip("needs a GPU or the shim")
