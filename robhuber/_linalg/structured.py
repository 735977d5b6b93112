"""A positive-definite matrix held as a sparse part plus a low-rank part."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.sparse

from robhuber._linalg.lowrank import UpdatedFactor
from robhuber._linalg.packed import mirror
from robhuber._linalg.products import product, row_products
from robhuber._linalg.split import SplitFactor, SplitPlan
from robhuber._runtime.arrays import Array
from robhuber._runtime.memory import require

# Woodbury's formula is not used for a column where it would cancel more than four digits.
_LEAST_REMAINDER = 1e-4
_SLAB_NUMBERS = 2**22  # in one operand of a solve: enough for full speed, in 32 MB


def slabs(array: Array, size: int | None = None) -> list[Array]:
    """Views of a few rows at a time, where each row will be one operand of ``size`` numbers."""
    step = max(_SLAB_NUMBERS // (size or array.shape[1]), 1)
    return [array[first : first + step] for first in range(0, len(array), step)]


class Block(NamedTuple):
    """The non-zero entries of one triangle among ``columns``. ``rows`` and ``cols`` index those."""

    columns: Array
    rows: Array
    cols: Array
    values: Array


class SparsePlusLowRank:
    """``sparse + loadings @ loadings.T``, where each column is in one block of the sparse part.

    Operands have shape (size, m). Nothing is factored until it is needed.
    """

    def __init__(self, blocks: list[Block], loadings: Array) -> None:
        self.blocks, self.loadings = blocks, loadings
        self.size, self.rank = loadings.shape

    @classmethod
    def from_entries(cls, rows: Array, cols: Array, values: Array, loadings: Array) -> Self:
        return cls([Block(np.arange(len(loadings)), rows, cols, values)], loadings)

    @cached_property
    def entries(self) -> tuple[Array, Array, Array]:
        """The rows, columns and values of the sparse part's lower triangle."""
        rows = np.concatenate([b.columns.take(b.rows) for b in self.blocks], dtype=np.int32)
        cols = np.concatenate([b.columns.take(b.cols) for b in self.blocks], dtype=np.int32)
        values = np.concatenate([b.values for b in self.blocks])
        return np.maximum(rows, cols), np.minimum(rows, cols), values

    def sparse(self) -> scipy.sparse.csr_array:
        """Both triangles of the sparse part. SciPy keeps the indices at 32 bits while they fit."""
        rows, cols, values = self.entries
        off = rows != cols
        at = np.concatenate([rows, cols[off]]), np.concatenate([cols, rows[off]])
        shape = self.size, self.size
        return scipy.sparse.csr_array((np.concatenate([values, values[off]]), at), shape=shape)

    def dense(self) -> Array:
        self._require_squares(1)
        if self.rank:
            out = row_products(self.loadings, self.loadings)
        else:
            out = np.zeros((self.size, self.size))
        for block in self.blocks:
            rows, cols = block.columns.take(block.rows), block.columns.take(block.cols)
            values = block.values + out[rows, cols] if self.rank else block.values
            out[rows, cols] = out[cols, rows] = values
        return out

    def subset(self, columns: Array) -> Self:
        """The matrix among these distinct columns, in their order."""
        place = np.full(self.size, -1, np.int32)
        place[columns] = np.arange(columns.size)
        rows, cols, values = self.entries
        rows, cols = place[rows], place[cols]
        kept = (rows >= 0) & (cols >= 0)
        return self.from_entries(rows[kept], cols[kept], values[kept], self.loadings[columns])

    @property
    def diagonal(self) -> Array:
        return self._sparse.diagonal() + np.square(self.loadings).sum(axis=1)

    def with_rank(self, rank: int) -> Self:
        """Keep the low-rank part's leading components, and the others' share of the diagonal.

        The components are those of the correlations, so that units have no say.
        """
        if rank >= self.rank:
            return self.from_entries(*self.entries, self.loadings.copy())
        spread = np.sqrt(self.diagonal)
        axes, sizes, _ = scipy.linalg.svd(self.loadings / spread[:, None], full_matrices=False)
        axes *= np.where(axes.sum(axis=0) < 0, -sizes, sizes)
        axes *= (spread * self.loadings.any(axis=1))[:, None]  # rows of zeros stay exact
        kept = self.from_entries(*self.entries, np.ascontiguousarray(axes[:, :rank]))
        return kept.plus_diagonal(np.square(axes[:, rank:]).sum(axis=1))

    def plus_diagonal(self, added: Array) -> Self:
        rows, cols, values = self.entries
        return self.from_entries(rows, cols, values + (rows == cols) * added[rows], self.loadings)

    def times(self, b: Array) -> Array:
        out = self._sparse @ b
        if self.rank and b.size:
            out += product(self.loadings, product(self.loadings.T, b))
        return out

    @cached_property
    def _sparse(self) -> scipy.sparse.csr_array:
        return self.sparse()

    @cached_property
    def plan(self) -> SplitPlan:
        return SplitPlan(self.size, *self.entries[:2])

    @cached_property
    def _sparse_factor(self) -> SplitFactor:
        return self.plan.factor(self.entries[2])

    @cached_property
    def factor(self) -> SplitFactor | UpdatedFactor:
        """A square root of the whole matrix, with its solves and its log-determinant."""
        base = self._sparse_factor
        return UpdatedFactor(base, self.loadings) if self.rank else base

    def without(self, missing: Array) -> Self:
        """The same matrix, but equal to the identity in the rows and columns that the mask marks.

        The pattern stays, and so does its plan.
        """
        rows, cols, values = self.entries
        values = np.where(missing[rows] | missing[cols], rows == cols, values)
        other = self.from_entries(
            rows, cols, values, np.where(missing[:, None], 0.0, self.loadings)
        )
        other.entries, other.plan = (rows, cols, values), self.plan
        return other

    def inverse_columns(self, columns: Array) -> Array:
        """Those columns of the inverse, as the rows of the result."""
        out = np.zeros((columns.size, self.size))
        out[np.arange(columns.size), columns] = 1.0
        for slab in slabs(out):
            slab[:] = self.factor.solve(slab.T).T
        return out

    @cached_property
    def inverse_diagonal(self) -> Array:
        rows, cols, _ = self.entries
        on_diagonal, of_sparse = rows == cols, np.empty(self.size)
        of_sparse[rows[on_diagonal]] = self._sparse_factor.inverse_entries()[on_diagonal]
        if not isinstance(self.factor, UpdatedFactor):
            return of_sparse
        diagonal = of_sparse - np.einsum("ik,ik->i", *self.factor.woodbury())
        cancelled = np.flatnonzero(diagonal < _LEAST_REMAINDER * of_sparse)
        diagonal[cancelled] = self.inverse_columns(cancelled)[np.arange(cancelled.size), cancelled]
        return diagonal

    def inverse(self) -> Array:
        self._require_squares(2 if self.rank else 1)
        out = self._sparse_factor.inverse()
        if isinstance(self.factor, UpdatedFactor):
            least = _LEAST_REMAINDER * out.diagonal()
            out -= row_products(*self.factor.woodbury())
            cancelled = np.flatnonzero(out.diagonal() < least)
            exact = self.inverse_columns(cancelled)
            out[cancelled], out[:, cancelled] = exact, exact.T
            mirror(out)
        return out

    def _require_squares(self, count: int) -> None:
        what = f"a dense {self.size} x {self.size} matrix"
        require(8 * count * self.size**2, what, "use fit.sparse(), fit @ v or fit.solve(b)")
