"""Each row's score on each module: a weighted sum of the module's standardised columns."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from robhuber._input.counts import Chunk, Counts
from robhuber._input.table import read_table
from robhuber._runtime.arrays import Array
from robhuber._runtime.progress import silent
from robhuber._sample.sample import standardize_table
from robhuber._sample.winsorizing import winsorized

_TIE_BREAK = 1e-6  # a pair's two eigenvalues are equal in size, and the positive one is meant


def module_loadings(rows: Array, cols: Array, values: Array, modules: Array) -> Any:
    """A sparse (d, modules) array. A module without edges weighs its columns alike."""
    from scipy.sparse.linalg import eigsh  # slow to import

    d, at = modules.size, (modules[rows] == modules[cols]) & ~np.isnan(values)
    upper = scipy.sparse.csr_array((values[at], (rows[at], cols[at])), shape=(d, d))
    network, weights = upper + upper.T + _TIE_BREAK * scipy.sparse.eye_array(d), np.ones(d)
    count = max(modules.max() + 1, 0)
    for module in range(count):
        members = np.flatnonzero(modules == module)
        own = network[members][:, members]
        if own.nnz > members.size:
            start = np.random.default_rng(0).standard_normal(members.size)
            axis = eigsh(own, 1, v0=start)[1][:, 0]
            # Where as many columns go one way as the other, the first decides.
            weights[members] = axis * np.sign(np.sign(axis).sum() + np.sign(axis[0]) / 2 + 0.25)
    members = np.flatnonzero(modules >= 0)
    return scipy.sparse.csr_array((weights[members], (members, modules[members])), (d, count))


def table_scores(X: Any, loadings: Any) -> Array:
    table = read_table(X, None, "pairwise")
    _check_width(len(table.values), loadings)
    sample = standardize_table(table)
    members = sample.live[np.diff(loadings.indptr)[sample.live] > 0]
    cells, spread = winsorized(sample, members)
    return _standard((cells.T / spread) @ loadings[members])


def count_scores(X: Any, depth: Any, loadings: Any) -> Array:
    """The columns are the counts over the depths, with the spread of their Pearson residuals."""
    counts = Counts(X)
    _check_width(counts.shape[1], loadings)
    sizes = counts.read_depth(depth, counts.row_sums(silent))
    moments: Array = counts.fold(_moments, operator.add, (sizes,))
    totals, squares = moments / sizes.size
    spread = np.sqrt(np.maximum(squares - totals**2, 0.0))
    units = np.divide(1.0, spread, np.zeros(spread.size), where=spread > 1e-7 * totals)
    job = _Projection(scipy.sparse.diags_array(units) @ loadings)
    return _standard(counts.fold(job, _stacked) / sizes[:, None])


def _moments(chunks: Iterator[Chunk]) -> Array:
    total: Any = 0.0
    for counts, _, (sizes,) in chunks:
        total += np.array([counts.sum(axis=0), counts.power(2).T @ (1 / sizes)])
    return total


@dataclass
class _Projection:
    loadings: Any

    def __call__(self, chunks: Iterator[Chunk]) -> Array:
        return np.vstack([(chunk.counts @ self.loadings).toarray() for chunk in chunks])


def _stacked(first: Array, second: Array) -> Array:
    return np.vstack([first, second])


def _check_width(d: int, loadings: Any) -> None:
    if d != loadings.shape[0]:
        raise ValueError(f"X needs the network's {loadings.shape[0]} columns, but has {d}")


def _standard(scores: Array) -> Array:
    scores -= scores.mean(axis=0)
    return scores / np.maximum(scores.std(axis=0), 1e-300)
