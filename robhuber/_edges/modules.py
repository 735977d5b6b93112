"""Group the columns of a network into modules.

A real network is one connected blob, so components say nothing. Instead each column keeps its
strongest edges, each of those is weighted by the neighbours that its two ends share, and the
Louvain method (Blondel, Guillaume, Lambiotte and Lefebvre, 2008) groups that graph by modularity.
Last, all edges have a say: groups that they cannot tell apart merge, and hangers-on leave.
"""

import numpy as np
import scipy.sparse

from robhuber._input.groups import NO_GROUP
from robhuber._linalg.neighbours import Graph, count_shared
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel

_NEIGHBOURS = 20  # enough to hold a module together, and too few for a hub to join them all
_LEAST_COMMON = 2  # neighbours of both its ends, for an edge to count; a chance edge seldom has any
# In a large network, modularity would join two small modules for one chance edge. So groups join
# only through this share of the smaller one's weight.
_LEAST_TIE = 0.05
# Modularity splits even a uniform group if it is most of the network. Two parts are one module if
# the mean correlation between them falls short of that within them by less than this share.
_LEAST_CONTRAST = 0.15
_LEAST_MEMBERSHIP = 0.2  # a column's correlations with its module, over the average member's
_MOST_SWEEPS = 50


def find_modules(
    rows: Array, cols: Array, correlation: Array, d: int, min_size: int, resolution: float
) -> Array:
    """Each column's module, numbered from the largest; `NO_GROUP` for a column in none."""
    nearest, sizes = np.full((d, _NEIGHBOURS), -1, np.int32), np.zeros((d, _NEIGHBOURS))
    _keep_strongest(rows, cols, correlation, nearest, sizes)
    graph = _shared_neighbours(nearest, sizes, min(_LEAST_COMMON, min_size - 2))
    # The best connected columns move first, so that the columns' order has no say.
    order = np.argsort(-sizes.sum(axis=1), kind="stable")
    group = np.empty(d, np.intp)
    group[order] = _louvain(graph[order][:, order], resolution)

    network = scipy.sparse.coo_array((np.abs(correlation), (rows, cols)), shape=(d, d))
    group = _merge_alike(network, group, 1 - _LEAST_CONTRAST / resolution)
    is_member = _is_member(network, group)

    counts = np.bincount(group, is_member)
    number = np.argsort(np.argsort(-counts, kind="stable"))
    return np.where(is_member & (counts[group] >= min_size), number[group], NO_GROUP)


def _regrouped(network: scipy.sparse.coo_array, group: Array) -> scipy.sparse.coo_array:
    """The sums of the weights between and within the groups, each once."""
    ends, size = (group[network.row], group[network.col]), group.max() + 1
    pairs = np.minimum(*ends), np.maximum(*ends)
    return scipy.sparse.csr_array((network.data, pairs), shape=(size, size)).tocoo()


def _merge_alike(network: scipy.sparse.coo_array, group: Array, least_ratio: float) -> Array:
    """Merge the two groups that are most alike, for as long as any are alike enough."""
    sums = _regrouped(network, group.astype(np.int32))
    while True:
        counts, a, b = np.bincount(group), sums.row, sums.col
        within = sums.diagonal() / np.maximum(counts * (counts - 1) / 2, 1)
        # That is what two parts of one factor's columns have between them.
        expected = counts[a] * counts[b] * np.sqrt(within[a] * within[b])
        is_open = (a != b) & (np.minimum(within[a], within[b]) > 0)
        ratios = np.divide(sums.data, expected, np.zeros(a.size), where=is_open)
        alike = np.flatnonzero(is_open & (ratios >= least_ratio))
        if not alike.size:
            return group
        joined, is_taken = np.arange(counts.size), np.zeros(counts.size, bool)
        for e in alike[np.argsort(-ratios[alike], kind="stable")]:
            if not (is_taken[a[e]] or is_taken[b[e]]):
                joined[b[e]], is_taken[a[e]], is_taken[b[e]] = a[e], True, True
        joined = np.unique(joined, return_inverse=True)[1]
        group, sums = joined[group], _regrouped(sums, joined)


def _is_member(network: scipy.sparse.coo_array, group: Array) -> Array:
    """A column that chance links to one member of a large module is linked to many of them."""
    inside = network.data * (group[network.row] == group[network.col])
    strength = sum(np.bincount(ends, inside, group.size) for ends in (network.row, network.col))
    return (
        strength >= _LEAST_MEMBERSHIP * (np.bincount(group, strength) / np.bincount(group))[group]
    )


@bare_kernel
def _keep_strongest(rows: Array, cols: Array, values: Array, nearest: Array, sizes: Array) -> None:
    """Fill each column's list of neighbours, strongest first."""
    last = nearest.shape[1] - 1
    for e in range(rows.size):
        size = abs(values[e])
        for own, other in ((rows[e], cols[e]), (cols[e], rows[e])):
            if size > sizes[own, last]:
                at = last
                while at and size > sizes[own, at - 1]:
                    sizes[own, at], nearest[own, at] = sizes[own, at - 1], nearest[own, at - 1]
                    at -= 1
                sizes[own, at], nearest[own, at] = size, other


def _shared_neighbours(nearest: Array, sizes: Array, least_common: int) -> scipy.sparse.csr_array:
    """The kept edges, each weighted by its size and by the overlap of its two neighbourhoods."""
    d, is_kept = len(nearest), nearest >= 0
    own, other = np.nonzero(is_kept)[0], nearest[is_kept]
    common = count_shared(Graph.of(d, own, other), own, other)
    counts = is_kept.sum(axis=1)
    overlap = (common + 2) / (counts[own] + counts[other] - common)  # Jaccard's, ends included
    weights = sizes[is_kept] * overlap * (common >= least_common)
    graph = scipy.sparse.csr_array((weights, (own, other)), shape=(d, d))
    return graph.maximum(graph.T)


def _louvain(graph: scipy.sparse.csr_array, resolution: float) -> Array:
    """Move nodes between groups while modularity rises, make the groups the nodes, and repeat."""
    group, least_tie = np.arange(graph.shape[0]), 0.0
    while graph.nnz:
        size, strength = graph.shape[0], graph.sum(axis=1)
        rows, cols = (
            np.repeat(np.arange(size), np.diff(graph.indptr)),
            graph.indices.astype(np.intp),
        )
        is_tie = graph.data >= least_tie * np.minimum(strength[rows], strength[cols])
        ties, joined = graph.data * (is_tie & (rows != cols)), np.arange(size)
        price = resolution / strength.sum()
        starts, work = graph.indptr.astype(np.intp), np.array([strength, np.zeros(size)])
        _move_nodes(starts, cols, ties, strength, price, joined, work)
        names, joined = np.unique(joined, return_inverse=True)
        if names.size == size:
            break
        group, least_tie = joined[group], _LEAST_TIE
        graph = scipy.sparse.csr_array(
            (graph.data, (joined[rows], joined[cols])), (names.size,) * 2
        )
    return group


@bare_kernel
def _move_nodes(
    starts: Array,
    others: Array,
    ties: Array,
    strength: Array,
    price: float,
    group: Array,
    work: Array,
) -> None:
    total, pull = work[0], work[1]  # each group's strength, and its ties to the node in hand
    for _ in range(_MOST_SWEEPS):
        has_moved = False
        for node in range(group.size):
            best = home = group[node]
            total[home] -= strength[node]
            for e in range(starts[node], starts[node + 1]):
                pull[group[others[e]]] += ties[e]
            most = pull[home] - price * strength[node] * total[home]
            for e in range(starts[node], starts[node + 1]):
                there = group[others[e]]
                gain = pull[there] - price * strength[node] * total[there]
                if pull[there] > 0 and gain > most + 1e-12:
                    best, most = there, gain
                pull[there] = 0.0
            group[node] = best
            total[best] += strength[node]
            has_moved |= best != home
        if not has_moved:
            break
