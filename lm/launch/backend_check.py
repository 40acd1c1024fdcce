"""Makes the backend ready on the run's device, and tells the user what it will not do there."""

import dataclasses

import torch

from lm.kernels import library, products
from lm.launch.gpu_check import Arithmetic, check_backend
from lm.rnn.backends.building import build_kernels
from lm.system import hardware
from lm.system.errors import UserError
from lm.training.config import Config


def ready_backend(config: Config, device: torch.device) -> list[str]:
    """Builds any kernels, and on a GPU tries them. Returns notes for the user."""
    notes: list[str] = []
    bfloat16 = config.trainer.precision_name == "bf16-mixed"
    cell = config.model.resolved_cell
    has_cell = config.model.has_cell
    if config.backend == "fused":
        build_kernels(cell if has_cell else None, config.model.has_zoneout, device)
    if has_cell and config.model.weight_drop and not config.model.has_recurrent_matrix:
        notes.append(f"{config.model.cell} has no recurrent matrix weight_hh, so model.weight_drop drops nothing.")
    if has_cell and config.model.forget_bias and cell.forget_gate is None:
        notes.append(f"{config.model.cell} names no forget gate, so model.forget_bias adds nothing.")
    if device.type == "cuda":
        if bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError("this GPU has no bfloat16; use trainer.precision=16-mixed")
        own_share = dataclasses.replace(config.model, batch_size=config.model.batch_size // config.trainer.world_size)
        arithmetic = Arithmetic(config.trainer.autocast_type, config.tf32)
        check_backend(own_share, config.backend, device, config.cuda_graph, arithmetic)
        return notes
    if has_cell and config.backend == "cudnn":
        notes.append("There is no cuDNN on a CPU: backend=cudnn runs PyTorch's native RNN.")
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    has_own_products = config.backend == "fused" and not products.go_to_torch(dtype)
    if config.backend == "fused" and not has_own_products:
        notes.append("The large products go to PyTorch's library.")
    if bfloat16 and has_own_products and not library.has_fast_bfloat16():
        notes.append(
            "This CPU has no AVX-512 bfloat16 instructions: bf16-mixed will not be faster, and runs in float32."
        )
    elif bfloat16 and not has_own_products and not hardware.has_bfloat16("cpu"):
        notes.append("This CPU has no bfloat16 instructions: bf16-mixed will not be faster.")
    return notes
