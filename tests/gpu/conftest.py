import os

import pytest

from lm.kernels import library
from lm.system import hardware


@pytest.fixture
def shim(monkeypatch):
    """The CUDA kernels built for the host, if WORDLM_TEST_SHIM names them. They then serve CPU tensors."""
    if "WORDLM_TEST_SHIM" not in os.environ:
        return None
    kernels = library.Library(os.environ["WORDLM_TEST_SHIM"], cuda=True)
    monkeypatch.setattr(library, "library_for", lambda device: kernels)
    return kernels


@pytest.fixture
def device(shim):
    hardware.set_tf32(False)
    return hardware.find_device(os.environ.get("WORDLM_TEST_DEVICE", "auto"))


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device
