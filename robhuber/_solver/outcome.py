"""What a solve is asked, and why it ended."""

from enum import Enum
from typing import NamedTuple

from robhuber._runtime.arrays import Array
from robhuber._solver.penalties import Ramp


class Goal(NamedTuple):
    """One stage's problem: each entry's weight starts at ``lam``, and falls along the ramp."""

    lam: Array
    ramp: Ramp
    tol: float


class Ending(Enum):
    """Why a solve ended. The value is what a warning tells the caller."""

    CONVERGED = "it converged"
    MAX_ITER = "it ran out of sweeps: raise max_iter, tau or alpha"
    ROUNDING = "rounding error stopped it: raise tol or tau, or leave tau and alpha out"
    STALLED = (
        "it stopped making progress, as it can where most pairs clip: raise alpha, or leave it out"
    )
    SINGULAR = "the optimum is too near singular for float64: raise tau or min_eig"
    BREAKDOWN = "an eigendecomposition failed: leave tau and alpha out, or pass standardize=True"
    # These two never reach the caller. The block is solved again, on a longer list of entries.
    STIFF = "the barrier binds too hard for the Cholesky update"
    INCOMPLETE = "entries that are not on the list should be non-zero"

    @property
    def needs_longer_list(self) -> bool:
        return self is Ending.STIFF or self is Ending.INCOMPLETE


class Outcome(NamedTuple):
    values: Array
    residual: float  # the certificate of the values
    ending: Ending
