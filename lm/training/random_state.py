"""The state of torch's random generators, which a resumed run needs to draw the same masks."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass
class RandomState:
    cpu: Tensor
    cuda: Tensor | None = None

    @classmethod
    def of(cls, device: torch.device) -> Self:
        cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return cls(torch.get_rng_state(), cuda)

    def restore(self, device: torch.device, seed: int) -> None:
        """Puts the generators in this state. A GPU that has no state here starts from the seed."""
        torch.set_rng_state(self.cpu.cpu())
        if device.type != "cuda":
            return
        if self.cuda is None:
            torch.cuda.manual_seed(seed)
        else:
            torch.cuda.set_rng_state(self.cuda.cpu(), device)
