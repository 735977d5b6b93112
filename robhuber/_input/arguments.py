"""Check the arguments other than the table, or say what is wrong with them."""

from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse

from robhuber._input.cells import unwrapped
from robhuber._input.labels import Labels, axis_labels, differing, name_columns, only_counts
from robhuber._runtime.arrays import Array


def real_array(name: str, value: Any) -> Array:
    """A parameter as a float64 array without NaN. It may share the caller's memory."""
    value = unwrapped(value)
    if scipy.sparse.issparse(value):
        value = value.toarray()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold real numbers, got {array.dtype} ({type(value).__name__})"
        )
    if np.isnan(array).any() or np.ma.is_masked(value):
        raise ValueError(f"{name} must not hold NaN or masked values")
    return array.astype(np.float64, copy=False)


def check_same_order(
    name: str, value: Any, labels: Labels, axis: str, along: tuple[int, ...] = (0,)
) -> None:
    """Refuse a labelled argument unless its axes ``along`` have X's labels: we match by position.

    ``axis`` says whether those are X's "rows" or "columns". A wrong length is left to the caller.
    """
    for k, own in enumerate(axis_labels(value)):
        if k not in along or own is None or labels is None or len(own) != len(labels):
            continue
        moved = differing(own, labels)
        if not moved or (axis == "rows" and (only_counts(own, labels) or only_counts(labels, own))):
            continue
        if set(own) == set(labels):
            raise ValueError(f"{name} lists X's {axis} in another order; reindex it to match X")
        raise ValueError(
            f"{name} has other {axis[:-1]} labels than X: {own[moved[0]]} where X has "
            f"{labels[moved[0]]}; reindex it to X's, in the same order, or pass an array to match "
            "by position"
        )


def read_tau(value: Any, d: int, labels: Labels) -> float | Array:
    tau = real_array("tau", value)
    if not tau.ndim:
        return read_number("tau", value)
    if tau.shape != (d,):
        raise ValueError(
            f"tau must be a float or have one value per column, ({d},), got {tau.shape}"
        )
    check_same_order("tau", value, labels, "columns")
    wrong = np.flatnonzero((tau <= 0) | (tau == np.inf))
    if wrong.size:
        raise ValueError(
            f"tau must be positive and finite, but is not for {name_columns(wrong, labels)}"
        )
    return tau.copy()


def read_number(name: str, value: Any, may_be_zero: bool = False) -> float:
    number = value if type(value) is float else real_array(name, value)
    if np.ndim(number) or not (0 < number < np.inf or (may_be_zero and number == 0)):
        sign = "not negative" if may_be_zero else "positive"
        raise ValueError(f"{name} must be one number, finite and {sign}, got {value!r}")
    return float(number)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, got {value!r}")
    return int(value)
