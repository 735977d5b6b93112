"""Read the arguments that may have one value per entry: levels, masks and covariances."""

from typing import Any

import numpy as np
import scipy.sparse

from robhuber._input.arguments import check_same_order, real_array
from robhuber._input.labels import Labels, name_columns
from robhuber._runtime.arrays import Array


def symmetric_matrix(name: str, value: Any, d: int, labels: Labels) -> Array:
    """A private, exactly symmetric copy of a (d, d) parameter."""
    matrix = real_array(name, value)
    if matrix.shape != (d, d):
        raise ValueError(f"{name} must have shape ({d}, {d}) to match X, got {matrix.shape}")
    check_same_order(name, value, labels, "columns", along=(0, 1))
    rows, cols = np.nonzero(matrix != matrix.T)
    # Allow for rounding, such as np.corrcoef's, also where an entry cancelled to nearly zero.
    spread = np.sqrt(np.abs(np.nan_to_num(matrix.diagonal(), posinf=0.0, neginf=0.0)))
    upper, lower = matrix[rows, cols], matrix[cols, rows]
    size = np.minimum(np.abs(upper), np.abs(lower)) + spread[rows] * spread[cols]
    wrong = np.flatnonzero(np.abs(upper - lower) > 1e-6 * size)
    if wrong.size:
        pair = name_columns([rows[wrong[0]], cols[wrong[0]]], labels)
        raise ValueError(f"{name} must be symmetric, but differs from its transpose at {pair}")
    matrix = matrix.copy()
    matrix[rows, cols] = (upper + lower) / 2
    return matrix


def read_covariance(name: str, value: Any, d: int, labels: Labels) -> Array:
    matrix = symmetric_matrix(name, value, d, labels)
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} must be finite")
    return matrix


def read_level(name: str, value: Any, d: int, labels: Labels) -> float | Array:
    """Check ``lam``, which may be 0, or ``alpha``, which may not."""
    level = real_array(name, value)
    if level.ndim:
        level = symmetric_matrix(name, value, d, labels)
    wrong = level < 0 if name == "lam" else level <= 0
    if wrong.any():
        rule = "must not be negative" if name == "lam" else "must be positive"
        where = f" in {name_columns(np.flatnonzero(wrong.any(0)), labels)}" if level.ndim else ""
        raise ValueError(f"{name} {rule}, got {level.min():g}{where}")
    return level if level.ndim else float(level)


def read_grid(lams: Any) -> Array:
    grid = real_array("lams", lams)
    if grid.ndim != 1 or not grid.size or (grid < 0).any():
        raise ValueError("lams must be a non-empty sequence of numbers, none of them negative")
    return grid.copy()


def read_support(value: Any, d: int, labels: Labels) -> str | Array | scipy.sparse.csr_array:
    """A name, or a private symmetric mask: a pair is allowed if either triangle allows it."""
    if isinstance(value, str):
        if value not in ("all", "neighbours"):
            raise ValueError(f"support must be 'all', 'neighbours' or a mask, got {value!r}")
        return value
    is_sparse = scipy.sparse.issparse(value)
    if is_sparse:
        value = scipy.sparse.csr_array(value)
        real_array("support", value.data)
    else:
        check_same_order("support", value, labels, "columns", along=(0, 1))
    mask = (value if is_sparse else real_array("support", value)) != 0
    if mask.shape != (d, d):
        raise ValueError(f"support must have shape ({d}, {d}) to match X, got {mask.shape}")
    return mask + mask.T
