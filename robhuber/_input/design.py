"""Read a table that goes with X's rows, covariates or known factors, as columns of numbers."""

import copy
import sys
from collections.abc import Iterator
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from robhuber._input.arguments import check_same_order
from robhuber._input.cells import is_categorical, unwrapped
from robhuber._input.labels import (
    arrow_columns,
    column_labels,
    is_arrow_table,
    is_instance,
    name_columns,
    row_labels,
)
from robhuber._runtime.alerts import warn
from robhuber._runtime.arrays import Array
from robhuber._runtime.memory import require

_COPIES = 5  # of the indicators, while they are made orthogonal
_USUAL_PACKAGES = ("numpy", "scipy", "pandas", "polars", "pyarrow")


def is_table(value: Any) -> bool:
    """Whether ``factors`` holds their values, and not a count or a word."""
    is_sequence = isinstance(value, list | tuple) or _is_arrow_column(value)
    return (
        is_sequence or bool(getattr(value, "shape", ())) or is_instance(value, "xarray", "Dataset")
    )


def _is_arrow_column(value: Any) -> bool:
    return is_instance(value, "pyarrow", "Array", "ChunkedArray")


def private_table(name: str, value: Any) -> Any:
    """A copy that the caller cannot change, of a type that `Fit.save` can store."""
    if not is_table(value):
        raise TypeError(f"{name} must be an array, a series or a data frame, got {value!r:.80}")
    return copy.deepcopy(_in_a_usual_type(name, value))


def _in_a_usual_type(name: str, value: Any) -> Any:
    """As a list, an array, or a type of pandas, polars or Arrow, with its labels and categories."""
    if is_instance(value, "polars", "Series"):
        return value.to_frame()
    if _is_arrow_column(value):
        return sys.modules["pyarrow"].table({name: value})
    if is_instance(value, "pandas.api.extensions", "ExtensionArray"):
        return sys.modules["pandas"].Index(value)
    if is_instance(value, "xarray", "Dataset"):
        return value.reset_coords(drop=True).to_dataframe()
    if is_instance(value, "xarray", "DataArray"):
        is_indexed = value.ndim <= 2 and row_labels(value) is not None
        return value.compute().to_pandas() if is_indexed else _in_a_usual_type(name, value.data)
    value = unwrapped(value)
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    is_usual = isinstance(value, list | tuple) or not packages.isdisjoint(_USUAL_PACKAGES)
    return value if is_usual else np.asarray(value)


def read_design(name: str, value: Any, X: Any, n: int, kept_rows: Array | None) -> Array:
    """Of shape (columns, n rows kept). A column of categories gives an indicator for each."""
    given = n if kept_rows is None else kept_rows.size
    if hasattr(value, "toarray"):
        value = value.toarray()
    if len(value) != given:
        raise ValueError(f"{name} needs one row for each of X's {given}, but has {len(value)}")
    check_same_order(name, value, row_labels(X), "rows")
    parts, labels = [np.empty((0, n))], column_labels(value)
    for k, (cells, is_category) in enumerate(_columns(name, value)):
        cells = cells if kept_rows is None else cells[kept_rows]
        parts.append(_as_numbers(cells, is_category, name, name_columns([k], labels)))
    return np.vstack(parts)


def _columns(name: str, value: Any) -> Iterator[tuple[Array, bool]]:
    """Each column's cells, with None or NaN for a gap, and whether its type says categories."""
    if is_instance(value, "polars", "DataFrame"):
        yield from ((column.to_numpy(), False) for column in value)
    elif is_arrow_table(value):
        for column in arrow_columns(value):
            yield np.fromiter(column.to_pylist(), object), is_categorical(column.type)
    elif is_instance(value, "pandas", "DataFrame", "Series", "Index"):
        for _, column in (value.to_frame() if value.ndim == 1 else value).items():
            is_plain = isinstance(column.dtype, np.dtype) and not column.dtype.hasobject
            cells = column if is_plain else column.astype(object).where(column.notna(), None)
            yield cells.to_numpy(), is_categorical(column.dtype)
    else:
        # As objects, or a list that mixes numbers and text would become all text.
        cells = np.array(value, object) if isinstance(value, list | tuple) else np.asarray(value)
        if np.ma.is_masked(value):
            cells = np.where(value.mask, np.array(None), cells)
        if cells.ndim > 2:
            raise ValueError(f"{name} must have shape (n,) or (n, k), got {cells.shape}")
        yield from ((column, False) for column in (cells[None] if cells.ndim == 1 else cells.T))


def _as_numbers(cells: Array, is_category: bool, name: str, where: str) -> Array:
    gap = ValueError(
        f"{name} has NaN, missing or infinite cells in {where}; fill them, or give those rows a "
        "sample_weight of 0"
    )
    if cells.dtype.hasobject:
        if any(cell is None or (isinstance(cell, float) and cell != cell) for cell in cells):
            raise gap
        kinds = set(map(type, cells))
        if is_category or all(issubclass(kind, str | bytes) for kind in kinds):
            return _indicators(cells, name, where)
        if all(issubclass(kind, Real | Decimal | np.bool_) for kind in kinds):
            cells = np.array([float(cell) if type(cell) is Decimal else cell for cell in cells])
    if cells.dtype.kind in "UST":
        return _indicators(cells, name, where)
    if cells.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold numbers, text, booleans or categories, and one kind a column, but "
            f"has {' and '.join(sorted({type(cell).__name__ for cell in cells}))} in {where}"
        )
    if not np.isfinite(cells).all():
        raise gap
    if cells.dtype.kind in "iu" and _looks_like_codes(cells):
        warn(
            f"{name} has whole numbers that look like the codes of groups in {where}, and reads "
            "them as one linear trend; pass groups as text or categories, and amounts as floats"
        )
    return cells[None].astype(np.float64)


def _looks_like_codes(cells: Array) -> bool:
    values = np.unique(cells)
    is_a_count = values[0] in (0, 1) and values[-1] - values[0] == values.size - 1
    return bool(is_a_count and 2 < values.size <= cells.size / 2)


def _indicators(cells: Array, name: str, where: str) -> Array:
    numbers: dict[Any, int] = {}
    codes = np.array([numbers.setdefault(cell, len(numbers)) for cell in cells.tolist()])
    if len(numbers) == cells.size:
        raise ValueError(f"{name} has a category for every row in {where}, so nothing would remain")
    require(
        _COPIES * 8 * len(numbers) * cells.size,
        f"{name} with {len(numbers)} categories in {where}",
        "merge some of them",
    )
    return (np.arange(len(numbers))[:, None] == codes) * 1.0
