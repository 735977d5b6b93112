"""What every Cholesky factorisation offers, whether it is dense or sparse."""

from typing import Protocol

import numpy as np

from robhuber._runtime.arrays import Array


class Factor(Protocol):
    """A root R of a positive-definite matrix ``A = R @ R.T``: triangular, up to a reordering.

    Operands have shape (size,) or (size, m). Results are new float64 arrays.
    """

    logdet: float

    def solve(self, b: Array) -> Array:
        """``A^-1 @ b``."""

    def root_times(self, b: Array, transposed: bool = False) -> Array:
        """``R @ b``, or ``R.T @ b``."""

    def root_solve(self, b: Array, transposed: bool = False) -> Array:
        """``R^-1 @ b``, or ``R.T^-1 @ b``."""

    def inverse(self) -> Array:
        """The whole of ``A^-1``, exactly symmetric."""

    def inverse_entries(self, out: Array, unit: Array | None = None, keep: bool = False) -> None:
        """Write ``A^-1[k, l] * unit[k] * unit[l]`` to ``out``, for each entry of the pattern.

        Unless ``keep``, this works in the factor's own memory, and only ``logdet`` outlives it.
        """


class Plan(Protocol):
    """How to factor any matrix of one pattern."""

    size: int
    is_dense: bool
    flops: float  # of one factorisation; the inverse's entries take twice as many
    bytes: int  # of one float64 factor, with its workspace

    def factor(
        self,
        values: Array,
        unit: Array | None = None,
        shift: Array | None = None,
        dtype: type = np.float64,
    ) -> Factor | None:
        """Factor ``values * unit[k] * unit[l] - diag(shift)``, computing in ``dtype``.

        The result is None unless that matrix is finite and positive definite.
        """
