"""Choose a block's active list: the entries that are swept, and on which the factor is planned."""

import numpy as np

from robhuber._linalg.neighbours import Graph, count_shared
from robhuber._loss.entries import Entries
from robhuber._loss.screening import NEAR
from robhuber._runtime.arrays import Array

# A pair this close to being an edge starts on the list: even a weak barrier may make it one.
_ALMOST = 0.02


def near_pairs(known: Entries, lam: Array) -> Entries:
    """The entries of the list that may be near, and the diagonal."""
    return known.take((known.largest_gradients() > (1 - NEAR) * lam).nonzero()[0])


def likely_nonzero(near: Entries, lam: Array) -> Array:
    """A mask of the edges, and of the near pairs that have an edge to one same column.

    The barrier pulls hardest on those pairs, and they add little to the factor. A near pair that
    chance has put between distant columns is seldom pulled, and would add much.
    """
    undecided = ((near.slack > _ALMOST * lam) & (lam > 0)).nonzero()[0]
    undecided = undecided[(np.abs(near.gradient) - near.slack < lam)[undecided]]
    near.refresh(undecided, np.zeros(undecided.size))
    sizes = near.largest_gradients()
    is_likely = sizes > (1 - _ALMOST) * lam
    rest = (~is_likely & (sizes > (1 - NEAR) * lam)).nonzero()[0]
    if rest.size:
        rows, cols = near.rows[is_likely], near.cols[is_likely]
        graph = Graph.of(near.columns.size, np.append(rows, cols), np.append(cols, rows))
        is_likely[rest] = count_shared(graph, near.rows[rest], near.cols[rest]) > 0
    return is_likely
