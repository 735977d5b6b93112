"""A square root of ``S + B B'``, from a factor of S and a tall B.

With ``S = R R'``, the matrix is ``R (I + C C') R'`` for ``C = R^-1 B``. A QR factorisation gives
``C = Q [T; 0]`` with Q square, and a second one gives ``G' G = I + T T'``. So the root is

    F = R Q diag(G', I).

Woodbury's formula subtracts two matrices of the size of ``S^-1``, and loses every digit when S is
tiny beside ``B B'``. Applying F, or its inverse, one factor at a time has no such subtraction.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, lapack

from robhuber._linalg.split import SplitFactor
from robhuber._runtime.arrays import Array

_REFLECTORS = 32  # applied at a time: LAPACK's usual block


class UpdatedFactor:
    """Its methods are those of `Factor`, for operands of shape (d, m)."""

    def __init__(self, base: SplitFactor, loadings: Array) -> None:
        self._base, self._rank = base, min(loadings.shape)
        whitened = base.root_solve(loadings)
        # With the largest rows first, rounding in them spares the small rows, and rows of zeros.
        self._order = np.argsort(-np.einsum("ik,ik->i", whitened, whitened), kind="stable")
        block = min(_REFLECTORS, self._rank)
        packed, self._blocks, _ = lapack.dgeqrt(block, whitened[self._order], overwrite_a=True)
        self._reflectors = packed[:, : self._rank]
        triangle = np.triu(packed[: self._rank])
        self._core = lapack.dtpqrt(0, block, np.eye(self._rank), triangle.T)[0]
        self.logdet = base.logdet + 2 * float(np.log(np.abs(self._core.diagonal())).sum())

    def solve(self, b: Array) -> Array:
        return self.root_solve(self.root_solve(b), transposed=True)

    def root_times(self, b: Array, transposed: bool = False) -> Array:
        if transposed:
            return self._apply_core(blas.dtrmm, self._rotate(self._base.root_times(b, True)), False)
        return self._base.root_times(self._rotate_back(self._apply_core(blas.dtrmm, b, True)))

    def root_solve(self, b: Array, transposed: bool = False) -> Array:
        if transposed:
            scaled = self._apply_core(blas.dtrsm, b, False)
            return self._base.root_solve(self._rotate_back(scaled), True)
        return self._apply_core(blas.dtrsm, self._rotate(self._base.root_solve(b)), True)

    def woodbury(self) -> tuple[Array, Array]:
        """U and V with ``inverse = S^-1 - U V'``. That is accurate where it cancels little."""
        axes = self._rotate_back(np.eye(self._order.size, self._rank))
        axes = self._base.root_solve(axes, True)
        kept = lapack.dpotrs(self._core, axes.T)[0].T
        return axes - kept, axes

    # LAPACK reads our row-major operands as their transposes, so it multiplies from the right.

    def _rotate(self, b: Array) -> Array:
        """``Q' @ b``."""
        return self._reflect(b[self._order], "N")

    def _rotate_back(self, b: Array) -> Array:
        """``Q @ b``. Overwrites ``b``."""
        out = np.empty(b.shape)
        out[self._order] = self._reflect(b, "T")
        return out

    def _reflect(self, b: Array, option: str) -> Array:
        if not b.size:
            return b
        return lapack.dgemqrt(self._reflectors, self._blocks, b.T, "R", option, overwrite_c=True)[
            0
        ].T

    def _apply_core(self, routine: Callable[..., Array], b: Array, transposed: bool) -> Array:
        """A copy of ``b``, whose first rows are multiplied or divided by G, or by G'."""
        out = np.array(b, np.float64, order="C")
        if out.size:
            top = out[: self._rank].T
            routine(1.0, self._core, top, side=1, trans_a=not transposed, overwrite_b=True)
        return out
