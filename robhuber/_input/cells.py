"""The cells of whatever holds the caller's table: arrays, frames, sparse matrices and so on."""

import sys
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse

from robhuber._input.labels import (
    Labels,
    arrow_columns,
    is_anndata,
    is_arrow_table,
    is_instance,
    name_columns,
)
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import in_slabs
from robhuber._runtime.memory import require

# A 2-D table of real numbers: an array, a masked array, a sparse matrix or an HDF5 dataset.
Cells = Any

# Transposing stays in cache for about this many cells, and is slow for fewer rows than this.
_SLAB_CELLS, _SLAB_ROWS = 2**15, 256


def unwrapped(value: Any) -> Any:
    """What an xarray or a Dask collection holds. NumPy's own conversion would drop a mask."""
    if is_instance(value, "xarray", "DataArray"):
        value = value.data
    if is_instance(value, "dask.array", "Array"):
        size = int(np.nan_to_num(value.nbytes))  # unknown after a filter
        require(size, f"a Dask array of shape {value.shape}", "use fewer rows or columns")
        return value.compute()
    return value.compute() if is_instance(value, "dask.dataframe", "DataFrame") else value


def is_categorical(dtype: Any) -> bool:
    """For a type of pandas or of Arrow, which calls categories a dictionary."""
    return str(dtype).startswith(("category", "dictionary<"))


def numeric_cells(X: Any, labels: Labels) -> Cells:
    """The cells of ``X``, checked to be real numbers, and not copied if that can be avoided."""
    X = unwrapped(_anndata_cells(X) if is_anndata(X) else X)
    if is_arrow_table(X):
        X = _arrow_cells(X, labels)
    elif is_instance(X, "polars", "DataFrame"):
        X = _polars_cells(X)
    elif is_instance(X, "pandas", "DataFrame"):
        X = _pandas_cells(X)

    cells = X
    if not (type(X) is np.ndarray or scipy.sparse.issparse(X) or is_instance(X, "h5py", "Dataset")):
        try:
            cells = np.ma.asarray(X)  # np.ma also keeps the masks of a list of masked rows
        except ValueError as error:
            raise ValueError("X must be 2-D, with rows of equal length") from error
    if cells.ndim != 2:
        raise ValueError(
            f"X must be 2-D, (rows, columns), but has shape {cells.shape}; "
            "for a single column pass X.reshape(-1, 1)"
        )

    kind = cells.dtype.kind
    if kind in "biuf":
        return cells
    if kind in "US":  # NumPy turns a list that mixes numbers and text all to text
        return _object_cells(np.array(X, dtype=object), labels)
    if kind == "O":
        return _object_cells(_unmasked(cells), labels)
    wrong = np.unique(cells.imag.nonzero()[1]) if kind == "c" else range(0)
    raise _not_real(wrong if len(wrong) else range(cells.shape[1]), cells.dtype, labels)


def as_rows(cells: Cells) -> Array:
    """A dense (n, d) float64 array with NaN for gaps, which may share the caller's memory."""
    if scipy.sparse.issparse(cells):
        return as_columns(cells, None).T
    return _unmasked(cells).astype(np.float64, copy=False)


def as_columns(cells: Cells, kept_rows: Array | None) -> Array:
    """A new (d, rows kept) float64 array with NaN for gaps. No other array of its size is made."""
    if scipy.sparse.issparse(cells):
        return _sparse_columns(cells, kept_rows)
    n, d = cells.shape
    values = np.empty((d, n if kept_rows is None else np.count_nonzero(kept_rows)))
    step = max(_SLAB_ROWS, _SLAB_CELLS // d)
    places = np.arange(n + 1) if kept_rows is None else np.append(0, np.cumsum(kept_rows))

    def copy(at: slice) -> None:
        for first in range(at.start * step, min(at.stop * step, n), step):
            slab = _unmasked(cells[first : first + step])
            if kept_rows is not None:
                slab = slab[kept_rows[first : first + step]]
            values[:, places[first] : places[first] + len(slab)] = slab.T

    in_slabs(copy, -(-n // step), step * d)
    return values


def _unmasked(cells: Cells) -> Array:
    mask = np.ma.getmask(cells)
    return np.asarray(cells) if mask is np.ma.nomask else np.where(mask, np.nan, np.asarray(cells))


def _sparse_columns(matrix: Any, kept_rows: Array | None) -> Array:
    # SciPy's astype may sort the caller's matrix in place. Repeated entries add up, and must do
    # so as floats, where small integers cannot overflow.
    entries = matrix.tocoo(copy=False)
    floats = entries.data.astype(np.float64, copy=False)
    columns = scipy.sparse.coo_array((floats, (entries.col, entries.row)), matrix.shape[::-1])
    if kept_rows is not None:
        columns = columns.tocsr()[:, kept_rows]
    values = columns.toarray(order="C")
    if matrix.dtype == bool:  # a repeated True is still True
        np.minimum(values, 1.0, out=values)
    return values


def _anndata_cells(data: Any) -> Cells:
    cells = data.X
    if cells is None:
        raise ValueError("X is an AnnData without .X; set that to the layer that you want to use")
    # A sparse matrix on disk is small beside the dense table that it becomes.
    return cells.to_memory() if hasattr(cells, "to_memory") else cells


def _not_real(columns: Array | Sequence[int], kind: Any, labels: Labels) -> TypeError:
    return TypeError(
        f"X must hold real numbers, not text, dates, categories or complex values, but has "
        f"{kind} in {name_columns(columns, labels)}; convert or drop what is not numeric"
    )


def _polars_cells(frame: Any) -> Array:
    polars = sys.modules["polars"]
    for k, dtype in enumerate(frame.dtypes):
        if not (dtype.is_numeric() or dtype in (polars.Boolean, polars.Null)):
            raise _not_real([k], dtype, frame.columns)
    return frame.cast(polars.Float64).to_numpy()


def _arrow_cells(table: Any, labels: Labels) -> Array:
    types, columns = sys.modules["pyarrow"].types, arrow_columns(table)
    kinds = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null
    cells = np.empty((len(columns), len(table)))
    for k, column in enumerate(columns):
        if not any(is_kind(column.type) for is_kind in kinds):
            raise _not_real([k], column.type, labels)
        cells[k] = column.cast("float64", safe=False)  # a null becomes NaN
    return cells.T


def _pandas_cells(frame: Any) -> Array:
    dtypes = list(frame.dtypes)
    for k, dtype in enumerate(dtypes):
        if dtype.kind not in "biufO" or (dtype.kind == "O" and is_categorical(dtype)):
            raise _not_real([k], dtype, frame.columns)
    if len(set(dtypes)) == 1 and isinstance(dtypes[0], np.dtype):
        return frame.to_numpy()  # a view, in the frame's own type
    has_objects = any(dtype.kind == "O" for dtype in dtypes)
    return frame.to_numpy(object if has_objects else np.float64, na_value=np.nan)


def _object_cells(cells: Array, labels: Labels) -> Array:
    gap_types = (type(None), type(getattr(sys.modules.get("pandas"), "NA", None)))
    numbers = np.empty(cells.shape)
    for k, column in enumerate(cells.T):
        for kind in set(map(type, column)):
            if (
                not issubclass(kind, (Real, Decimal, np.bool_, *gap_types))
                or kind is np.timedelta64
            ):
                raise _not_real([k], kind.__name__, labels)
        numbers[:, k] = [np.nan if isinstance(cell, gap_types) else cell for cell in column]
    return numbers
