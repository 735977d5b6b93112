"""Match the caller's columns to a fit's, and put labels back on what the fit computes."""

import sys
from collections import defaultdict
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np

from robhuber._input.arguments import check_same_order
from robhuber._input.labels import (
    Labels,
    check_same_columns,
    column_labels,
    is_arrow_table,
    is_instance,
    name_columns,
    row_labels,
)
from robhuber._input.table import read_rows
from robhuber._runtime.arrays import Array


def read_new_rows(X: Any, labels: Labels, d: int, nan_policy: str) -> Array:
    """Rows with a fit's d columns, as an array that may share the caller's memory."""
    if getattr(X, "ndim", 2) == 1:
        raise ValueError("X must be 2-D, (rows, columns); for one row pass X.reshape(1, -1)")
    rows = read_rows(X, nan_policy)
    if rows.shape[1] != d:
        raise ValueError(f"X must have the fit's {d} columns, but has shape {rows.shape}")
    check_same_columns(X, labels)
    return rows


def like_table(values: Array, X: Any, name: str | None = None) -> Any:
    """One value for each of X's rows, or each of its cells, labelled as X is."""
    if is_instance(X, "xarray", "DataArray"):
        if values.ndim == X.ndim:
            return X.copy(deep=False, data=values)
        return X[:, 0].drop_vars(_along_columns(X)).copy(data=values).rename(name)
    columns = column_labels(X)
    if columns is None:
        return values
    if is_arrow_table(X):
        pyarrow = sys.modules["pyarrow"]
        if values.ndim == 1:
            return pyarrow.array(values)
        return pyarrow.table(list(values.T), list(columns))
    if is_instance(X, "polars", "DataFrame"):
        polars = sys.modules["polars"]
        if values.ndim == 1:
            return polars.Series(name, values)
        return polars.DataFrame(values, columns, orient="row")
    pandas = sys.modules["pandas"]
    if values.ndim == 1:
        return pandas.Series(values, row_labels(X), name=name)
    return pandas.DataFrame(values, row_labels(X), columns, copy=False)


def _along_columns(X: Any) -> list[Any]:
    return [name for name, coordinate in X.coords.items() if X.dims[1] in coordinate.dims]


def like_operand(values: Array, v: Any) -> Any:
    """The product with ``v``, labelled as ``v`` is if it labels the fit's columns."""
    if is_instance(v, "pandas", "Series"):
        return sys.modules["pandas"].Series(values, v.index, name=v.name)
    is_labelled = is_instance(v, "pandas", "DataFrame") or is_instance(v, "xarray", "DataArray")
    return like_table(values, v) if is_labelled else values


def with_columns(rows: Array, labels: Labels) -> Any:
    """New rows, in a frame of the kind that the labels came from. Those of polars are a list."""
    if is_instance(labels, "pandas", "Index"):
        return sys.modules["pandas"].DataFrame(rows, columns=labels, copy=False)
    if isinstance(labels, list) and find_spec("polars"):
        import polars

        return polars.DataFrame(rows, labels, orient="row")
    return rows


def take_labels(labels: Labels, positions: Array) -> Labels:
    if isinstance(labels, list | tuple):
        return type(labels)(labels[k] for k in positions)
    return None if labels is None else labels[positions]  # type: ignore[call-overload]


def find_columns(columns: Any, labels: Labels, d: int) -> Array:
    """The positions of distinct columns, given by label, position, mask or slice."""
    if isinstance(columns, slice):
        positions = np.arange(d)[columns]
    elif isinstance(columns, str | bytes | set | frozenset) or not np.iterable(columns):
        raise TypeError(
            f"columns must be a list of labels or positions, a mask or a slice, got {columns!r}"
        )
    else:
        positions = _positions(columns, labels, d)
    if not positions.size:
        raise ValueError("columns must pick at least one column")
    repeated = np.flatnonzero(np.bincount(positions) > 1)
    if repeated.size:
        raise ValueError(f"columns lists {name_columns(repeated, labels)} more than once")
    return positions


def _positions(columns: Any, labels: Labels, d: int) -> Array:
    keys = list(columns)
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != d:
            raise ValueError(f"a mask needs one value for each of {d} columns, got {len(keys)}")
        check_same_order("columns", columns, labels, "columns")
        return np.flatnonzero(keys)
    # As with pandas's loc, whole numbers are labels if the labels are whole numbers.
    names = [] if labels is None else list(labels)
    if _are_whole(keys) and not (names and _are_whole(names)):
        outside = [int(key) for key in keys if not -d <= key < d]
        if outside:
            raise ValueError(f"the fit has {d} columns, so none is at position {outside[0]}")
        return np.array(keys, np.intp) % d
    if labels is None:
        raise ValueError("the fit has no labels, so columns must be positions, a mask or a slice")
    return _positions_of_labels(keys, labels)


def _are_whole(keys: list[Any]) -> bool:
    return all(isinstance(key, Integral) for key in keys)


def _positions_of_labels(keys: list[Any], labels: Any) -> Array:
    if is_instance(labels, "pandas", "Index") and labels.is_unique:
        found = [[k] if k >= 0 else [] for k in labels.get_indexer(keys)]  # knows dates as text
    else:
        places = defaultdict(list)
        for k, label in enumerate(labels):
            places[label].append(k)
        found = [places[key] for key in keys]
    unknown = [k for k, at in enumerate(found) if not at]
    if unknown:
        raise ValueError(f"the fit has no {name_columns(unknown, keys)}")
    shared = [k for k, at in enumerate(found) if len(at) > 1]
    if shared:
        raise ValueError(
            f"the fit has more than one {name_columns(shared, keys)}; pass a mask or positions"
        )
    return np.array(found, np.intp).ravel()
