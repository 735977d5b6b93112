"""Read the caller's groups of columns, such as sectors or gene modules."""

from numbers import Real
from typing import Any

import numpy as np

from robhuber._input.arguments import check_same_order
from robhuber._input.labels import Labels, is_instance, name_columns
from robhuber._runtime.arrays import Array

NO_GROUP = -1


def read_groups(groups: Any, d: int, labels: Labels) -> tuple[Array, list[Any]]:
    """Each column's group number, and the groups' names in order. -1, None and NaN are no group."""
    if is_instance(groups, "pandas", "Series"):
        groups = _matched(groups, labels).astype(object)
        groups = groups.where(groups.notna(), None)
    check_same_order("groups", groups, labels, "columns")
    cells = np.asarray(groups, dtype=object)
    if cells.shape != (d,):
        raise ValueError(f"groups needs one label per column, ({d},), got {cells.shape}")
    named = {cell for cell in cells if cell is not None and cell == cell and cell != NO_GROUP}
    names = sorted(named, key=None if all(isinstance(name, Real) for name in named) else str)
    number = {name: k for k, name in enumerate(names)}
    return np.array([number.get(cell, NO_GROUP) for cell in cells]), names


def _matched(series: Any, labels: Labels) -> Any:
    """The series in the order of the fit's labels, if it has any."""
    if labels is None or list(series.index) == list(labels):
        return series
    if not series.index.is_unique:
        raise ValueError("groups repeats labels, so it must list the fit's columns in their order")
    places = series.index.get_indexer(list(labels))
    if (places < 0).any():
        raise ValueError(
            f"groups has no entry for {name_columns(np.flatnonzero(places < 0), labels)}; "
            "index it by the fit's labels, or pass an array to match by position"
        )
    return series.iloc[places]
