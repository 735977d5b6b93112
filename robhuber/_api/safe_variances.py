"""Variances that do no harm to a host which inverts the matrix.

A column that never varied in the fitted rows may well vary in the next ones. With a tiny variance
it would then decide every distance. The same holds, a little less, if it varied in a few rows.
"""

import numpy as np

from robhuber._input.labels import name_columns
from robhuber._input.set_aside import SetAsideWarning
from robhuber._input.table import Table
from robhuber._result.fit import Fit
from robhuber._runtime.alerts import warn
from robhuber._runtime.arrays import Array

# A column is nearly constant if at most so many rows, and such a share, depart from one value.
# A count of 8 is known only to within a factor of 2.
_FEW_ROWS, _FEW_SHARE = 8, 0.1


def with_safe_variances(fit: Fit, table: Table, lifts_nearly_constant: bool) -> Fit:
    """Add the other columns' median variance, over 1 + m, to a column with m rows that depart.

    A column whose departures are small, as in other units, gets at most their mean square.
    """
    counts, sizes = np.full(len(table.values), np.inf), np.full(len(table.values), np.inf)
    if lifts_nearly_constant:
        counts, sizes = _few_departures(table.values)
    counts[table.set_aside.columns], sizes[table.set_aside.columns] = 0, np.inf
    is_lifted = np.isfinite(counts)
    if not is_lifted.any():
        return fit
    variances = fit._matrix.diagonal
    others = variances[~is_lifted] if not is_lifted.all() else variances[counts > 0]
    added = np.minimum((np.median(others) if others.size else 1.0) / (1 + counts), sizes)
    warn(
        f"X has too few rows that vary, or is constant in "
        f"{name_columns(np.flatnonzero(is_lifted), fit.labels)}: the variance there is raised "
        "towards the other columns' median, so that it does not rule the inverse",
        SetAsideWarning,
    )
    return fit._holding(fit._matrix.plus_diagonal(added), np.arange(added.size), fit._options)


def _few_departures(values: Array) -> tuple[Array, Array]:
    """Each column's number of departures, or inf if that is not few; and their mean square."""
    counts, sizes = np.full(len(values), np.inf), np.full(len(values), np.inf)
    # Each departure makes at most two steps from row to row. A step to or from a gap is NaN.
    steps = np.count_nonzero(np.abs(np.diff(values)) > 0, axis=1)
    for k in np.flatnonzero(steps <= 2 * _FEW_ROWS):
        cells = values[k, ~np.isnan(values[k])]
        departures = cells - np.median(cells)
        departures = departures[departures != 0]
        if 0 < departures.size <= min(_FEW_ROWS, _FEW_SHARE * cells.size):
            counts[k], sizes[k] = departures.size, np.square(departures).mean()
    return counts, sizes
