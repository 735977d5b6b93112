"""The pairs of columns that are really correlated."""

from typing import Any

from robhuber._edges.discovery import discover
from robhuber._edges.network import Edges
from robhuber._edges.pair_tests import PairTests
from robhuber._edges.reading import Group, read_levels, warn_of_dependence
from robhuber._edges.scores import LARGEST_SCORE
from robhuber._runtime.progress import ProgressOption, reporting


def edges(
    X: Any,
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
) -> Edges:
    """Find the correlated pairs of columns, of which a share ``fdr`` is expected to be false.

    Every pair is tested against its own law of chance, which allows for heavy tails, shared
    volatility, autocorrelated rows and sparse columns. Benjamini and Hochberg's procedure picks
    the edges.

    Parameters
    ----------
    X : array-like or data frame of shape (n, d)
        Rows are observations; those of a time series must be in their order.
    fdr : float
        The false discovery rate, above 0 and at most 1.
    min_correlation : float
        Leave out the edges whose correlation is smaller than this in size. The others' p-values
        and q-values do not change.
    depth : True or array of shape (n,), optional
        X holds raw counts, and this is each row's size factor; True takes the row sums. The edges
        are then those of the rates behind the counts. X is read a chunk of rows at a time, and may
        be a SciPy sparse matrix, an AnnData (in memory, backed or lazy) or a Dask array. Its rows
        count as independent, and take no weights, gaps or number of factors.
    covariates : array, series or data frame of shape (n,) or (n, k), optional
        Batches or confounds to regress out. Text and categories become indicators.
    factors : int, "auto" or table of shape (n, k)
        Also regress out this many leading principal components, or these known factors.
    independent_rows : bool, optional
        True makes no allowance for autocorrelation, so that the order of the rows has no say.
        False makes it. None makes it too, and warns if it costs most of the rows.
    outliers : {"keep", "drop"}, optional
        "drop" leaves out the far rows and cells first, as `estimate` does. Otherwise ranks bound
        them. A code for a gap, such as -999, is read as one unless this is "keep".

    The other parameters are those of `estimate`. A constant column has no edges.

    Returns
    -------
    Edges

    Raises
    ------
    ValueError, TypeError
        For bad input; the message names the argument and the column.
    MemoryError
        For over 100 million edges, or more than memory holds. The message gives the
        ``min_correlation`` that would fit.

    Warns
    -----
    UserWarning
        If the order of the rows costs most of them, as in a table that is sorted by class.

    Examples
    --------
    >>> import robhuber
    >>> X = robhuber.datasets.block_sample(n=200, d=12, size=6)
    >>> found = robhuber.edges(X, fdr=0.001)
    >>> len(found), len(set(found.modules()))
    (30, 2)
    """
    fdr, min_correlation = read_levels(fdr, min_correlation)
    group = Group(X, "X", depth, covariates, factors, sample_weight, nan_policy, min_rows, outliers)
    tests: Any
    with reporting(progress) as report:
        if group.has_counts:
            tests, labels, d = group.count_tests(report)
        else:
            rest, labels, d = group.residuals(LARGEST_SCORE, report)
            tests = PairTests(rest, rest.rank_shares(), bool(independent_rows))
            del rest
        warn_of_dependence("X", tests.dependence, independent_rows)
        found = discover(tests, fdr, min_correlation, report)
    return Edges(
        **found._asdict(),
        fdr=fdr,
        effective_rows=tests.typical_rows,
        dependence=tests.dependence,
        n_columns=d,
        labels=labels,
    )
