"""The pairs of columns whose correlation differs between two groups."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from robhuber._edges.differences import DifferenceTests, matching_order
from robhuber._edges.discovery import discover
from robhuber._edges.network import Differences
from robhuber._edges.pair_tests import PairTests
from robhuber._edges.reading import Group, read_levels, warn_of_dependence
from robhuber._edges.scores import LARGEST_COMPARED_SCORE
from robhuber._input.design import is_table
from robhuber._input.labels import column_labels
from robhuber._runtime.arrays import Array
from robhuber._runtime.progress import ProgressOption, Reporter, reporting


def differences(
    X: Any,
    Y: Any,
    fdr: float = 0.05,
    *,
    min_correlation: float = 0.0,
    depth: Any = None,
    covariates: Any = None,
    factors: Any = 0,
    independent_rows: bool | None = None,
    outliers: str | None = None,
    sample_weight: Any = None,
    nan_policy: str = "raise",
    min_rows: int = 2,
    progress: ProgressOption = None,
) -> Differences:
    """Find the pairs whose correlation differs between two tables, at a false discovery rate.

    The test is Fisher's z on the scores that `edges` tests, with each pair's own variance.

    Parameters
    ----------
    X, Y : tables of shapes (n, d) and (m, d)
        Two independent groups of rows. Their columns match by label if both have labels, and
        otherwise by position.
    min_correlation : float
        Leave out the pairs whose correlation changes by less than this.
    depth, covariates, factors, sample_weight
        As in `edges`. Whatever has a value for each row comes as a pair: (for X, for Y).

    The other parameters are those of `edges`. A column that is constant in either table is in no
    pair, and nor is one whose counts vary no more than Poisson noise does.

    Returns
    -------
    Differences

    Raises
    ------
    ValueError, TypeError, MemoryError
        As `edges` does; also if the columns do not match.

    Examples
    --------
    >>> import robhuber
    >>> X = robhuber.datasets.block_sample(n=300, d=6, size=3)
    >>> Y = robhuber.datasets.block_sample(n=200, d=6, size=3, seed=1)
    >>> Y[:, 0] *= -1
    >>> found = robhuber.differences(X, Y, fdr=0.001)
    >>> found.rows.tolist(), found.cols.tolist(), found.correlation_y.round().tolist()
    ([0, 0], [1, 2], [-1.0, -1.0])
    """
    fdr, min_correlation = read_levels(fdr, min_correlation, largest=2.0)
    groups = [
        Group(
            table,
            "XY"[side],
            _own_part("depth", depth, side),
            _own_part("covariates", covariates, side),
            _own_part("factors", factors, side),
            _own_part("sample_weight", sample_weight, side),
            nan_policy,
            min_rows,
            outliers,
        )
        for side, table in enumerate((X, Y))
    ]
    if groups[0].has_counts != groups[1].has_counts:
        raise ValueError("depth must be given for both X and Y, or for neither")
    labels = column_labels(X), column_labels(Y)
    with reporting(progress) as report:
        first, second, order = _tests(groups, labels, bool(independent_rows), report)
        for name, side in zip("XY", (first, second), strict=True):
            warn_of_dependence(name, side.dependence, independent_rows)
        tests = DifferenceTests(first, second, order)
        found = discover(tests, fdr, min_correlation, report)
    in_x, in_y = tests.both(found.cols, found.rows)
    return Differences(
        **found._asdict(),
        correlation_x=in_x,
        correlation_y=in_y,
        fdr=fdr,
        effective_rows=first.typical_rows + second.typical_rows,
        dependence=max(first.dependence, second.dependence),
        n_columns=order.size,
        labels=labels[1] if labels[0] is None else labels[0],
    )


def _own_part(name: str, value: Any, side: int) -> Any:
    if not is_table(value):
        return value
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, (for X, for Y)")
    return value[side]


def _tests(
    groups: list[Group], labels: tuple[Any, Any], independent_rows: bool, report: Reporter
) -> tuple[Any, Any, Array]:
    """Each table's tests, and where each of X's columns is in Y."""
    if labels[0] is not None and labels[1] is not None:  # refuse before the work
        matching_order(*labels, (len(labels[0]), len(labels[1])))
    parts: list[Any] = []
    for group in groups:
        with _naming(group.name):
            if group.has_counts:
                parts.append(group.count_tests(report))
            else:
                parts.append(group.residuals(LARGEST_COMPARED_SCORE, report))
    (first, _, d_first), (second, _, d_second) = parts
    order = matching_order(*labels, (d_first, d_second))
    if groups[0].has_counts:
        return first, second, order
    # A column must be scored alike in both tables, or the scores would differ of themselves.
    shares = np.minimum(first.rank_shares(), second.rank_shares()[order])
    first = PairTests(first, shares, independent_rows)
    return first, PairTests(second, shares[np.argsort(order)], independent_rows), order


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """The readers call any table X."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if name == "X":
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(re.sub(r"\bX\b", name, str(error))) from error
