"""The shape of a sparse Cholesky factor, found from the pattern alone in nearly linear time.

In the *elimination tree*, a column's parent is the first row below its diagonal in the factor. Row
i of the factor is then the union of the tree's paths that lead up to i from the entries of row i of
the matrix (Liu, 1990). A *supernode* is a set of columns stored as one dense block, because they
have the same rows below them, or so nearly that storing some zeros is the faster way.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel

# A supernode is computed in panels wide enough for a matrix product to reach its full speed, and
# no wider: a panel's square block is stored and computed whole, though half would do.
PANEL_WIDTH = 128
# What the work besides large matrix products costs, in flops that take the same time. The figures
# are a regression of the time for a factor and its inverse, on patterns of genes, stocks and bands.
_SUPERNODE_COST = 6000.0  # the calls to BLAS
_UPDATE_COST = 20.0  # carrying one entry of an update to its place in another supernode
_ENTRY_COST = 150.0  # clearing, copying and solving for one stored entry


class Supernodes(NamedTuple):
    """Runs of columns in the order of elimination. Each comes before its parent."""

    order: Array  # the matrix's columns, run after run
    widths: Array
    below: Array  # how many rows each has below its own columns
    parents: Array  # the supernode that holds the first of those rows

    @property
    def flops(self) -> float:
        widths, below = self.widths.astype(float), self.below.astype(float)
        return float(np.sum(widths * (below * (below + widths) + widths**2 / 3)))

    @property
    def cost(self) -> float:
        """The time of one factorisation, in flops of a large matrix product."""
        return float(np.sum(_cost(self.widths.astype(float), self.below.astype(float))))


def one_supernode(size: int) -> Supernodes:
    """The shape of a dense factor."""
    return Supernodes(np.arange(size), np.array([size]), np.array([0]), np.array([0]))


def find_supernodes(order: Array, rows: Array, cols: Array) -> Supernodes:
    """Group the columns, keeping the fill that ``order`` gives but for the zeros worth storing."""
    size = order.size
    later, earlier = reordered(order, rows, cols)
    by_row = scipy.sparse.csr_array((np.ones(later.size, bool), (later, earlier)), (size, size))
    parents, walk = np.full(size, size), np.empty(size, np.int64)
    _grow_tree(*_index_arrays(by_row), parents, np.full(size, size))
    _postorder(parents, walk, np.ones(size + 1, np.int64), np.zeros(size + 1, np.int64))
    below = np.zeros(size + 1, np.int64)
    scratch = np.full(size, -1), np.arange(size + 1)
    _count_rows(*_index_arrays(by_row.tocsc()), parents, walk, below, *scratch)

    # From here on, columns are numbered along the walk. A root is made the child of the next
    # column, which adds no rows to anything, and lets small trees share a supernode.
    below, parents = below[walk] - 1, np.append(inverse_order(walk), size)[parents[walk]]
    parents = np.where(parents == size, np.minimum(np.arange(1, size + 1), size - 1), parents)
    top = np.arange(size)
    _merge(parents, below, top, np.ones(size, np.int64))
    tops, supernode, widths = np.unique(top, return_inverse=True, return_counts=True)
    order = order[walk[np.argsort(top, kind="stable")]]
    return Supernodes(order, widths, below[tops], supernode[parents[tops]])


def inverse_order(order: Array) -> Array:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(order.size)
    return ranks


def reordered(order: Array, rows: Array, cols: Array) -> tuple[Array, Array]:
    """The entries' rows and columns in the lower triangle of the reordered matrix."""
    ranks = inverse_order(order).astype(np.int32)
    rows, cols = ranks[rows], ranks[cols]
    return np.maximum(rows, cols), np.minimum(rows, cols)


def _index_arrays(pattern: scipy.sparse.sparray) -> tuple[Array, Array]:
    return pattern.indptr.astype(np.int64), pattern.indices.astype(np.int32, copy=False)


@bare_kernel
def _grow_tree(starts: Array, cols: Array, parents: Array, shortcuts: Array) -> None:
    """Row by row, hang the trees that a row touches under it. A root's parent stays ``size``."""
    size = parents.size
    for row in range(size):
        for e in range(starts[row], starts[row + 1]):
            node = np.int64(cols[e])
            while node < row:
                above = shortcuts[node]
                shortcuts[node] = row
                if above == size:
                    parents[node] = row
                node = above


@bare_kernel
def _postorder(parents: Array, walk: Array, sizes: Array, free: Array) -> None:
    """List the nodes so that each subtree is one run, which ends with its root."""
    for node in range(parents.size):
        sizes[parents[node]] += sizes[node]
    free[parents.size] = parents.size  # each node's children fill its run from the end
    for node in range(parents.size - 1, -1, -1):
        free[node] = free[parents[node]] - 1
        walk[free[node]] = node
        free[parents[node]] -= sizes[node]


@bare_kernel
def _count_rows(
    starts: Array,
    rows: Array,
    parents: Array,
    walk: Array,
    counts: Array,
    last_seen: Array,
    shortcuts: Array,
) -> None:
    """Count the entries in each column of the factor (Gilbert, Ng and Peyton, 1994).

    A row adds 1 where each of its paths starts, and takes 1 off where a path meets the one before,
    and above the row's own node. The sum over a subtree then counts the rows that cross its root.
    """
    for step in range(walk.size):
        node = walk[step]
        for e in range(starts[node], starts[node + 1]):
            counts[node] += 1
            meeting = last_seen[rows[e]]
            last_seen[rows[e]] = node
            if meeting >= 0:
                while shortcuts[meeting] != meeting:  # the first ancestor not yet walked past
                    shortcuts[meeting] = shortcuts[shortcuts[meeting]]
                    meeting = shortcuts[meeting]
                counts[meeting] -= 1
        shortcuts[node] = parents[node]
        counts[parents[node]] += counts[node] - 1


def _cost(width: Array, below: Array) -> Array:
    """The time that one supernode takes. Triangular work within a panel counts about double."""
    flops = width * (below * (below + width) + width * width / 3)
    entries = width * (below + width / 2)
    per_entry = _ENTRY_COST + np.minimum(width, PANEL_WIDTH)
    return _SUPERNODE_COST + flops + per_entry * entries + _UPDATE_COST * below * below / 2


_compiled_cost = bare_kernel(_cost)


@bare_kernel
def _merge(parents: Array, below: Array, top: Array, widths: Array) -> None:
    """Set ``top`` to the last column of each column's supernode."""
    last = parents.size - 1
    # First the merges that store no zeros, so that the others see how wide a parent really is.
    for is_free in (True, False):
        for node in range(last):
            if top[node] != node:
                continue
            parent = parents[node] if is_free else top[parents[node]]
            width, rows = float(widths[node]), float(below[node])
            parent_width, parent_rows = float(widths[parent]), float(below[parent])
            if is_free:
                pays = rows == parent_width + parent_rows
            else:
                apart = _compiled_cost(width, rows) + _compiled_cost(parent_width, parent_rows)
                pays = _compiled_cost(width + parent_width, parent_rows) < apart
            if pays:
                top[node] = parent
                widths[parent] += widths[node]
        for node in range(last, -1, -1):
            top[node] = top[top[node]]
