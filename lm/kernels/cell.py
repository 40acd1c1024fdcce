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
    reads_h: bool  # the cell reads h other than through the recurrent matrix
    terms_share_gradient: bool  # a gate's two terms are only ever summed, so one array holds the gradients of both

    @property
    def slots(self) -> int:
        """The number of values stored for each unit at each step.

        A unit's saved values overwrite its gates' input terms, so there must be room for whichever are more.
        """
        return max(self.gates, self.saved)
