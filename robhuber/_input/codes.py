"""Find the numbers that stand for a missing value, such as -999 or 1e6."""

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel

LEAST_CODE = 99.0  # smaller numbers, and 0 above all, are too often real
_LEAST_TYPE_END = 32767.0
_RANGES = 10.0  # a code is this many times the range of the column's other cells away from them
_SPREADS = 8.0  # or, if its digits are all nines, this many of their standard deviations


def find_codes(values: Array) -> Array:
    """The codes in a (d, n) table.

    A code is exactly repeated, and lies at the end of some column, far from its other cells.
    """
    low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    columns = np.flatnonzero((np.maximum(-low, high) >= LEAST_CODE) & (low < high))
    if not columns.size:
        return np.empty(0)
    ends = np.column_stack([low[columns], high[columns]])
    counts, inner = np.zeros(ends.shape), np.empty(ends.shape)
    _inner_ends(values, columns, ends, counts, inner)
    numbers, which = np.unique(ends, return_inverse=True)
    repeats = np.bincount(which.ravel(), counts.ravel())[which].reshape(ends.shape)
    ranges = inner[:, 1:] - inner[:, :1]
    is_suspect = (repeats > 1) & (np.abs(ends) >= LEAST_CODE) & (ranges > 0)
    if not is_suspect.any():
        return np.empty(0)
    with np.errstate(over="ignore"):
        found = set(filter(_is_plain, ends[is_suspect & (np.abs(ends - inner) > _RANGES * ranges)]))
    for number in numbers[np.unique(which.reshape(ends.shape)[is_suspect])]:
        if number not in found and set(_digits(number)) == {"9"}:
            rows = values[columns[(is_suspect & (ends == number)).any(axis=1)]]
            others = np.where(rows == number, np.nan, rows)
            if np.median(abs(number - np.nanmean(others, 1)) / np.nanstd(others, 1)) > _SPREADS:
                found.add(number)
    return np.array(sorted(found))


def _digits(number: float) -> str:
    return f"{abs(number):.5e}"[:7].replace(".", "").rstrip("0")


def _is_plain(number: float) -> bool:
    """Like 1e6, 8888 or -998; or like the end of a type's range. Measurements repeat by chance."""
    return len(set(_digits(number)[:-1])) <= 1 or abs(number) >= _LEAST_TYPE_END


@bare_kernel
def _inner_ends(values: Array, columns: Array, ends: Array, counts: Array, inner: Array) -> None:
    """How often each end occurs, and the ends of the cells that are left without large ends."""
    for at in range(columns.size):
        first, last = ends[at, 0], ends[at, 1]
        first = first if abs(first) >= LEAST_CODE else np.inf
        last = last if abs(last) >= LEAST_CODE else np.inf
        low, high, lows, highs = np.inf, -np.inf, 0, 0
        for x in values[columns[at]]:
            lows += x == first
            highs += x == last
            if x != first and x != last:
                low, high = x if x < low else low, x if x > high else high
        counts[at, 0], counts[at, 1], inner[at, 0], inner[at, 1] = lows, highs, low, high
