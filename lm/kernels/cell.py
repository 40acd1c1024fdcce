"""A cell as the kernels know it."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class CellKernel:
    source: str  # the struct `Cell`, which `csrc/step.h` takes
    gates: int
    states: int
    vectors: int
    saved: int  # values that each unit saves at each step for the backward pass
    recurrent: bool
    reads_h: bool  # other than through the recurrent matrix
    terms_share_gradient: bool  # a gate's two terms are only ever summed, so one array holds the gradients of both

    @property
    def slots(self) -> int:
        """A unit's saved values take the place of its gates' input terms."""
        return max(self.gates, self.saved)
