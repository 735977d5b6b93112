"""Labels: finding them, comparing them, and naming columns in messages."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from robhuber._runtime.arrays import Array

Labels = Sequence[Any] | None


def name_columns(columns: Array | Sequence[int], labels: Labels) -> str:
    """Name the first few columns for a message, by label if there are labels."""
    names = [str(k) if labels is None else repr(_plain(labels[k])) for k in columns[:8]]
    more = f" and {len(columns) - 8} more" if len(columns) > 8 else ""
    return f"column{'s' * (len(columns) > 1)} {', '.join(names)}{more}"


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else label


def is_instance(value: Any, package: str, *class_names: str) -> bool:
    """``isinstance`` against an optional package's classes, without importing the package."""
    module = sys.modules.get(package)
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def is_anndata(X: Any) -> bool:
    return is_instance(X, "anndata", "AnnData", "Raw")


def is_arrow_table(X: Any) -> bool:
    return is_instance(X, "pyarrow", "Table", "RecordBatch")


def axis_labels(value: Any) -> tuple[Labels, ...]:
    """The labels along each axis of a labelled container; empty for anything else.

    Column labels are a pandas Index, but a list for polars and a tuple for Arrow.
    """
    if is_instance(value, "pandas", "DataFrame", "Series"):
        return tuple(value.axes)
    if is_instance(value, "polars", "DataFrame") or is_instance(
        value, "dask.dataframe", "DataFrame"
    ):
        return None, value.columns
    if is_instance(value, "xarray", "DataArray"):
        return tuple(value.indexes.get(name) for name in value.dims)
    if is_instance(value, "robhuber", "Fit"):
        return value.labels, value.labels
    if is_arrow_table(value):
        return _arrow_labels(value)
    return (value.obs_names, value.var_names) if is_anndata(value) else ()


def _arrow_labels(table: Any) -> tuple[Labels, Labels]:
    """A table that was written from pandas holds its index among its columns."""
    listed = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in table.column_names if name in listed]
    rows = table[index[0]].to_pylist() if len(index) == 1 else None
    return rows, tuple(name for name in table.column_names if name not in index)


def arrow_columns(table: Any) -> list[Any]:
    """Those that hold data. Their names may repeat."""
    names = set(column_labels(table) or ())
    return [table[k] for k, name in enumerate(table.column_names) if name in names]


def column_labels(X: Any) -> Labels:
    return (*axis_labels(X), None, None)[1]


def row_labels(X: Any) -> Labels:
    return (*axis_labels(X), None)[0]


def differing(first: Any, second: Any) -> list[int]:
    """The positions at which two equally long sets of labels differ."""
    if all(is_instance(own, "pandas", "Index") for own in (first, second)) and first.equals(second):
        return []
    return [k for k, pair in enumerate(zip(first, second, strict=True)) if not _is_same(*pair)]


def _is_same(new: Any, old: Any) -> bool:
    is_equal = new == old  # NaN is not equal to itself, and pandas' NA gives no bool at all
    return is_equal is True or is_equal is np.True_ or str(new) == str(old)


def only_counts(index: Any, other: Any) -> bool:
    """Whether ``index`` is pandas' default 0, 1, 2..., and cannot be meant to match ``other``."""
    is_default = is_instance(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)
    return is_default and not any(isinstance(label, Integral | float) for label in other)


def check_same_columns(X: Any, fitted: Labels) -> None:
    """Refuse new rows whose labels are not those of the fit, since columns match by position."""
    labels = column_labels(X)
    if labels is None or fitted is None or len(labels) != len(fitted):
        return
    if moved := differing(labels, fitted):
        raise ValueError(
            f"X must have the fit's columns in the same order, but has "
            f"{name_columns(moved, labels)} where the fit has {name_columns(moved, fitted)}"
        )
