"""Read the caller's table into one private float64 buffer, or say what is wrong with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robhuber._input.arguments import check_same_order, real_array, whole_number
from robhuber._input.cells import Cells, as_columns, as_rows, numeric_cells
from robhuber._input.labels import Labels, column_labels, name_columns, row_labels
from robhuber._input.set_aside import SetAside, flatten_columns
from robhuber._input.trends import warn_of_trends
from robhuber._runtime.arrays import Array
from robhuber._runtime.memory import require

_LEAST_WEIGHT = 1e-120  # beside the heaviest row; a lighter one would underflow in pair weights
_COPIES = 2  # every call holds the dense table, and at least one more array of its size


@dataclass
class Table:
    values: Array  # (d, n), so each column is contiguous; NaN marks a gap
    weights: Array  # (n,), positive, at most 1
    kept_rows: Array | None = None  # mask of the caller's rows, if weights of 0 dropped some
    labels: Labels = None
    has_gaps: bool = False
    set_aside: SetAside = field(default_factory=SetAside)  # each now holds one value, and no gap
    largest: float = np.inf  # no cell is larger in size


def read_table(X: Any, sample_weight: Any, nan_policy: str, min_rows: int = 2) -> Table:
    _check_policy(nan_policy)
    labels = column_labels(X)
    cells = numeric_cells(X, labels)
    if cells.shape[0] < 2 or cells.shape[1] < 1:
        raise ValueError(f"X needs at least 2 rows and 1 column, but has shape {cells.shape}")
    _require_room(cells)
    weights, kept_rows = _kept_weights(sample_weight, X, cells.shape[0])
    n = weights.size
    if n < whole_number("min_rows", min_rows, 2):
        raise ValueError(f"min_rows is {min_rows}, but X has only {n} rows to use")

    values = as_columns(cells, kept_rows)
    low, high, seen = values.min(axis=1), values.max(axis=1), None
    if not -np.inf < low.min() <= high.max() < np.inf:  # NaN fails this too
        seen = n - _count_gaps(values, labels, nan_policy)
        low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    set_aside = flatten_columns(values, low, high, seen, min_rows, labels)

    flat = set_aside.columns
    has_gaps = seen is not None and bool((np.delete(seen, flat) < n).any())
    positive = low > 0
    positive[flat] = False
    warn_of_trends(values, positive.nonzero()[0], has_gaps, labels)
    largest = float(np.fmax.reduce(np.fmax(-low, high)))
    return Table(values, weights, kept_rows, labels, has_gaps, set_aside, largest)


def count_rows(X: Any) -> int:
    shape: Any = getattr(X, "shape", ())
    is_known = len(shape) == 2 and isinstance(shape[0], int)  # Dask may not know it yet
    return shape[0] if is_known else numeric_cells(X, column_labels(X)).shape[0]


def read_rows(X: Any, nan_policy: str) -> Array:
    """Any number of rows to score, as an (n, d) array that may share the caller's memory."""
    _check_policy(nan_policy)
    labels = column_labels(X)
    cells = numeric_cells(X, labels)
    _require_room(cells)
    rows = as_rows(cells)
    _count_gaps(rows.T, labels, nan_policy)
    return rows


def _check_policy(nan_policy: str) -> None:
    if nan_policy not in ("raise", "pairwise"):
        raise ValueError(f"nan_policy must be 'raise' or 'pairwise', got {nan_policy!r}")


def _require_room(cells: Cells) -> None:
    n, d = map(int, cells.shape)
    require(
        _COPIES * 8 * n * d,
        f"working on X as a dense {n} x {d} table",
        "use fewer rows or columns, such as the most variable ones",
    )


def _count_gaps(values: Array, labels: Labels, nan_policy: str) -> Array:
    """Each column's gaps, if the policy allows any."""
    infinite = np.flatnonzero(np.isinf(values).any(axis=1))
    if infinite.size:
        raise ValueError(f"X must be finite, but has inf in {name_columns(infinite, labels)}")
    gaps = np.isnan(values).sum(axis=1)
    if nan_policy == "raise" and gaps.any():
        raise ValueError(
            f"X has NaN, missing or masked cells in {name_columns(np.flatnonzero(gaps), labels)}; "
            'pass nan_policy="pairwise" to use the rows that each pair of columns shares'
        )
    return gaps


def read_weights(sample_weight: Any, X: Any, n: int) -> Array:
    """One checked weight for each of X's n rows."""
    weights = real_array("sample_weight", sample_weight)
    if weights.shape != (n,):
        raise ValueError(f"sample_weight needs one value per row, ({n},), got {weights.shape}")
    check_same_order("sample_weight", sample_weight, row_labels(X), "rows")
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("sample_weight must be finite and not negative")
    return weights


def _kept_weights(sample_weight: Any, X: Any, n: int) -> tuple[Array, Array | None]:
    if sample_weight is None:
        return np.ones(n), None
    weights = read_weights(sample_weight, X, n)
    kept = weights > _LEAST_WEIGHT * weights.max()
    if kept.sum() < 2:
        raise ValueError("sample_weight must be above zero for at least 2 rows")
    return weights[kept] / weights.max(), None if kept.all() else kept
