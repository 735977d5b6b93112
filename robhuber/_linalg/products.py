"""Matrix products and dense roots, of any size."""

import numpy as np
from scipy.linalg import blas, lapack

from robhuber._linalg.packed import mirror
from robhuber._runtime.arrays import Array

# With several threads, OpenBLAS's symmetric routines (syrk, and so potrf and potri) crash from
# about 16,000 columns. They are never given more than this many.
LARGEST_SYMMETRIC = 8192


def row_products(left: Array, right: Array) -> Array:
    """``left @ right.T``, on SciPy's BLAS: NumPy's has its own threads, and the two would fight."""
    if left is not right:
        return product(left, right.T)
    if len(left) > LARGEST_SYMMETRIC:
        return _products_in_panels(left)
    syrk = blas.ssyrk if left.dtype == np.float32 else blas.dsyrk
    products = (syrk(1.0, left) if left.flags.f_contiguous else syrk(1.0, left.T, trans=1)).T
    mirror(products)
    return products


def product(left: Array, right: Array) -> Array:
    """``left @ right``, on SciPy's BLAS, with no copy of an operand in either layout."""
    if not (left.size and right.size):
        return np.zeros((len(left), right.shape[1]))
    turn_left, turn_right = left.flags.f_contiguous, right.flags.f_contiguous
    left, right = left if turn_left else left.T, right if turn_right else right.T
    gemm = blas.sgemm if left.dtype == right.dtype == np.float32 else blas.dgemm
    return gemm(1.0, right, left, trans_a=turn_right, trans_b=turn_left).T


def upper_root(matrix: Array) -> Array:
    """The upper triangle R with ``R.T @ R`` a positive-definite matrix. Spends the matrix."""
    if len(matrix) <= LARGEST_SYMMETRIC:
        return lapack.dpotrf(matrix.T, overwrite_a=True)[0]
    root, first, second = matrix.T, slice(len(matrix) // 2), slice(len(matrix) // 2, None)
    root[first, first] = top = upper_root(matrix[first, first].copy())
    root[first, second] = side = blas.dtrsm(1.0, top, root[first, second], trans_a=1)
    explained, root[second, first] = side.T, 0.0
    root[second, second] = upper_root(matrix[second, second] - row_products(explained, explained))
    return root


def inverse_root(matrix: Array) -> Array:
    """An upper triangle R with ``R @ R.T`` the inverse of a positive-definite matrix. Spends it."""
    return lapack.dtrtri(upper_root(matrix), overwrite_c=True)[0]


def inverse_of(root: Array) -> Array:
    """Of the matrix with this `upper_root`."""
    if len(root) > LARGEST_SYMMETRIC:
        inverted = lapack.dtrtri(root)[0]
        return row_products(inverted, inverted)
    inverse = lapack.dpotri(root)[0].T
    mirror(inverse)
    return inverse


def _products_in_panels(tall: Array) -> Array:
    size = len(tall)
    products = np.empty((size, size), np.float32 if tall.dtype == np.float32 else np.float64)
    height = LARGEST_SYMMETRIC // 8  # which keeps each panel's own result small
    for first in range(0, size, height):
        at = slice(first, first + height)
        panel = tall[at]
        products[at, at] = row_products(panel, panel)
        if first:
            products[at, :first] = row_products(panel, tall[:first])
    mirror(products)
    return products
