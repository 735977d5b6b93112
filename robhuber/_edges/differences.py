"""Test whether each pair's correlation is the same in two independent tables."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from robhuber._input.labels import Labels, name_columns
from robhuber._noise.tails import least_deviate, tail
from robhuber._noise.tiles import lower_tiles
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import ParallelKernel, inner_kernel, lane_count
from robhuber._runtime.progress import Reporter

_FREEDOM_A_ROW = 3.0  # Fisher's z on n rows has the kurtosis of Student's t on 3 n
_FEWEST_ROWS = 2.0  # effective, in either table
_ROUNDING = 1e-12
_SECONDS_A_CELL = 5e-10


class Doubts(NamedTuple):
    """Of the listed pairs' sizes in one table."""

    variance: Array
    rows: Array  # the effective ones
    peak: Array  # as in `tail`, per unit of the size


class Side(Protocol):
    """One table's tests."""

    live: Array

    def sizes(self, rows: Array, cols: Array) -> tuple[Array, Array | float]:
        """A tile of a measure of correlation, and one over the least variance of each."""

    def doubts(self, rows: Array, cols: Array, own: Array, other: Array, shared: Array) -> Doubts:
        """For listed pairs, given their sizes in both tables, and what came with their own."""

    def measure(self, rows: Array, cols: Array) -> Array: ...


class DifferenceTests:
    """The first table's column k is the second's ``order[k]``."""

    def __init__(self, first: Side, second: Side, order: Array) -> None:
        self._first, self._second, self._order = first, second, order
        self.live = first.live[np.isin(order[first.live], second.live)]

    def candidates(
        self, cutoff: Callable[[], float], report: Reporter, task: str
    ) -> Iterator[tuple[Array, Array, Array]]:
        for down, across in lower_tiles(self.live.size, report, task):
            rows, cols = self.live[down], self.live[across]
            x, shared_x = self._first.sizes(rows, cols)
            y, shared_y = self._second.sizes(self._order[rows], self._order[cols])
            precision = shared_x * shared_y / np.maximum(shared_x + shared_y, 1e-30)
            is_over = np.square(x - y) * precision >= least_deviate(cutoff()) ** 2
            at = np.nonzero(is_over & (rows[:, None] > cols))
            x, y, shared_x, shared_y = (
                np.broadcast_to(each, x.shape)[at].astype(np.float64)
                for each in (x, y, shared_x, shared_y)
            )
            rows, cols = rows[at[0]], cols[at[1]]
            first = self._first.doubts(rows, cols, x, y, shared_x)
            second = self._second.doubts(self._order[rows], self._order[cols], y, x, shared_y)
            yield rows, cols, _p_values(np.abs(x - y), first, second)

    def both(self, rows: Array, cols: Array) -> tuple[Array, Array]:
        if not rows.size:
            return np.empty(0), np.empty(0)
        theirs = self._order[rows], self._order[cols]
        return self._first.measure(rows, cols), self._second.measure(*theirs)

    def measure(self, rows: Array, cols: Array) -> Array:
        return np.subtract(*self.both(rows, cols))


def _p_values(change: Array, first: Doubts, second: Doubts) -> Array:
    """Student's test with Welch's degrees of freedom, as the correlation that has the same tail."""
    out, variance = np.ones(change.size), first.variance + second.variance
    at = (np.minimum(first.rows, second.rows) >= _FEWEST_ROWS) & (variance < np.inf)
    change, variance = change[at], variance[at]
    variances, rows, peaks = (np.array(both)[:, at] for both in zip(first, second, strict=True))
    shares = variances / variance
    freedom = _FREEDOM_A_ROW / (shares**2 / rows).sum(axis=0)
    jump = np.sqrt(freedom * variance * (shares**3 * peaks**2).sum(axis=0))
    r = change / np.sqrt(change**2 + freedom * variance)
    out[at] = tail(r, freedom + 1, jump, jump, np.zeros(r.size))
    return out


def matching_order(first: Labels, second: Labels, widths: tuple[int, int]) -> Array:
    """Where each of X's columns is in Y: by label if both have labels, and else by position."""
    if first is None or second is None or list(first) == list(second):
        if widths[0] != widths[1]:
            raise ValueError(
                f"X has {widths[0]} columns and Y {widths[1]}; they need the same ones"
            )
        return np.arange(widths[0])
    for name, own, other in (("X", first, set(second)), ("Y", second, set(first))):
        counts: Counter[Any] = Counter(own)
        if alone := [k for k, label in enumerate(own) if label not in other]:
            raise ValueError(
                f"only {name} has {name_columns(alone, own)}; give X and Y the same columns"
            )
        if repeated := [k for k, label in enumerate(own) if counts[label] > 1]:
            raise ValueError(
                f"{name} repeats labels in {name_columns(repeated, own)}, so they cannot be "
                "matched; make them unique, or put X's and Y's columns in the same order"
            )
    place = {label: k for k, label in enumerate(second)}
    return np.array([place[label] for label in first])


def sandwich_variances(cells: Array, weights: Array, rows: Array, cols: Array) -> Array:
    """Of Fisher's z, for any law: ``sum((u^2 - v^2)^2) / 4``.

    Here u is a pair's sum and v its difference, each at unit length on the rows that it shares.
    """
    out, lanes = np.empty(rows.size), lane_count(_SECONDS_A_CELL * rows.size * cells.shape[1])
    _sandwiches(lanes, cells, weights, rows, cols, out)
    return out


@inner_kernel
def _sandwich(a: Array, b: Array, weight_a: Array, weight_b: Array) -> float:
    uu = uv = vv = length_u = length_v = 0.0
    for i in range(a.size):
        is_shared = 1.0 if weight_a[i] * weight_b[i] > 0 else 0.0
        u, v = (a[i] + b[i]) ** 2 * is_shared, (a[i] - b[i]) ** 2 * is_shared
        uu, uv, vv = uu + u * u, uv + u * v, vv + v * v
        length_u, length_v = length_u + u, length_v + v
    x, y = 1 / max(length_u, _ROUNDING), 1 / max(length_v, _ROUNDING)
    return (uu * x * x - 2 * uv * x * y + vv * y * y) / 4


@ParallelKernel
def _sandwiches(
    lane: int, lanes: int, cells: Array, weights: Array, rows: Array, cols: Array, out: Array
) -> None:
    last = len(weights) - 1
    for e in range(rows.size * lane // lanes, rows.size * (lane + 1) // lanes):
        k, l = rows[e], cols[e]
        out[e] = _sandwich(cells[k], cells[l], weights[min(k, last)], weights[min(l, last)])
