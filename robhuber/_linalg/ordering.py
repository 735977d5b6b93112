"""An order of the columns in which the Cholesky factor stays sparse: approximate minimum degree.

This follows Amestoy, Davis and Duff (1996). The next *pivot* is always the column with the fewest
neighbours. Eliminating it links all of those to each other. The new links are not stored one by
one: the pivot lives on as a *clique* with a list of members, and takes over the cliques that it was
in. Columns that come to have the same links are merged into one, which carries their weight.

SciPy's SuperLU has an exact minimum degree, which gives the same fill. But that is one call that
Ctrl-C cannot stop, and it takes minutes where chance links join tens of thousands of columns.
"""

import numpy as np
import scipy.sparse

from robhuber._linalg.dense import REMEDY
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel, inner_kernel
from robhuber._runtime.memory import require

# Minimum degree takes time quadratic in a column's links, and would put a hub last anyway. So a
# column is put there at once if its links are this many times the mean and the root of the size.
_HUB_LINKS = 10
_LAUNCH_VISITS = 20_000_000  # to a list's item, between two chances for Ctrl-C: about 0.1 s
# The lists in use never outgrow the graph. Room for twice that makes packing them rare.
_ROOM = 2

_NODE = np.dtype(
    [
        ("start", np.int64),  # of its list: a column's neighbours and cliques, a clique's members
        ("key", np.int64),  # 63 random bits
        ("signature", np.int64),  # the XOR of the keys in its list; equal only for equal lists
        ("length", np.int32),
        ("weight", np.int32),  # the columns that it stands for; 0 unless it is still a column
        ("members", np.int32),  # their total weight; 0 unless it is still a clique
        ("degree", np.int32),  # a column's neighbours, or a clique's members outside the newest
        ("seen_by", np.int32),  # the last pivot that reached it
        ("next", np.int32),  # in the ring of columns of one degree
        ("previous", np.int32),
        ("turn", np.int32),  # a pivot's number; or -1 less the node with which it leaves
    ]
)


def minimum_degree_order(size: int, rows: Array, cols: Array) -> Array:
    """The columns in the order of their elimination."""
    links = np.bincount(rows, minlength=size) + np.bincount(cols, minlength=size)
    is_hub = links > _HUB_LINKS * max(np.sqrt(size), links.mean())
    kept = (rows != cols) & ~(is_hub[rows] | is_hub[cols])
    at = rows[kept].astype(np.int32), cols[kept].astype(np.int32)
    lower = scipy.sparse.csr_array((np.ones(at[0].size, bool), at), (size, size))
    turns = _eliminate_all(lower + lower.T)
    return np.argsort(np.where(is_hub, size + links, turns), kind="stable")


def _eliminate_all(graph: scipy.sparse.csr_array) -> Array:
    """The number of the pivot with which each column leaves."""
    size = graph.shape[0]
    # After the columns come the heads of the rings, one for each degree.
    nodes = np.zeros(2 * size, _NODE)
    nodes["next"] = nodes["previous"] = np.arange(2 * size)
    columns = nodes[:size]
    columns["start"], columns["weight"], columns["seen_by"] = graph.indptr[:-1], 1, -1
    columns["length"] = columns["degree"] = np.diff(graph.indptr)
    columns["key"] = np.random.default_rng(0).integers(2**63, size=size)
    lists = np.empty(_ROOM * graph.nnz + size, np.int32)
    lists[: graph.nnz] = graph.indices
    progress = np.array([0, size, graph.nnz])  # pivots so far, columns left, and the lists' end
    slots = np.zeros(4 * size + 1, np.int32)  # a hash table of columns, by the sum of their list
    while not _eliminate(nodes, lists, slots, progress, _LAUNCH_VISITS):
        largest = int(columns["members"].max())  # a clique is a dense triangle of the factor
        require(4 * largest**2, f"even a part of the factor of {size} linked columns", REMEDY)
        if progress[2] + size > lists.size:
            progress[2] = _pack(columns, lists)
    turns = columns["turn"].copy()
    while (followers := np.flatnonzero(turns < 0)).size:
        turns[followers] = turns[-1 - turns[followers]]
    return turns


def _pack(nodes: Array, lists: Array) -> int:
    """Move the lists that are still in use to the front, and return their end."""
    lengths = np.where((nodes["weight"] > 0) | (nodes["members"] > 0), nodes["length"], 0)
    starts, end = np.cumsum(lengths) - lengths, int(lengths.sum())
    lists[:end] = lists[np.repeat(nodes["start"] - starts, lengths) + np.arange(end)]
    nodes["start"] = starts
    return end


@bare_kernel
def _eliminate(nodes: Array, lists: Array, slots: Array, progress: Array, visits: int) -> bool:
    """Take pivots until none is left, which returns True, or the visits or the room run out."""
    size = nodes.size // 2
    turn, left, end = progress[0], progress[1], progress[2]
    least = 0
    if turn == 0:
        for column in range(size):
            _enter_ring(nodes, column)
    while left and visits > 0 and end + size <= lists.size:
        while nodes[size + least]["next"] == size + least:
            least += 1
        pivot = np.int64(nodes[size + least]["next"])
        clique = nodes[pivot]
        clique["turn"], left = turn, left - clique["weight"]
        _form_clique(nodes, lists, pivot, end)
        members = lists[end : end + clique["length"]]
        visits -= _measure_cliques(nodes, lists, pivot, members)
        left -= _update_members(nodes, lists, pivot, members, slots)
        for column in members:
            node = nodes[column]
            if node["weight"]:
                node["degree"] = min(node["degree"] + clique["members"], left) - node["weight"]
                least = min(least, node["degree"])
                _enter_ring(nodes, np.int64(column))
        turn, end = turn + 1, end + members.size
    progress[0], progress[1], progress[2] = turn, left, end
    return left == 0


@inner_kernel
def _enter_ring(nodes: Array, column: int) -> None:
    head = nodes.size // 2 + nodes[column]["degree"]
    following = nodes[head]["next"]
    nodes[column]["previous"], nodes[column]["next"] = head, following
    nodes[head]["next"] = nodes[following]["previous"] = column


@inner_kernel
def _form_clique(nodes: Array, lists: Array, pivot: int, start: int) -> None:
    """List the pivot's neighbours from ``start`` on, and take them and it out of their rings."""
    clique, end, weight = nodes[pivot], start, 0
    nodes[clique["previous"]]["next"] = clique["next"]
    nodes[clique["next"]]["previous"] = clique["previous"]
    clique["weight"] = 0
    for place in range(clique["start"], clique["start"] + clique["length"]):
        first, count, linked = place, 1, nodes[lists[place]]
        if linked["members"]:
            first, count, linked["members"] = linked["start"], linked["length"], 0
        for column in lists[first : first + count]:
            node = nodes[column]
            if node["weight"] and node["seen_by"] != pivot:
                node["seen_by"], lists[end] = pivot, column
                end, weight = end + 1, weight + node["weight"]
                nodes[node["previous"]]["next"] = node["next"]
                nodes[node["next"]]["previous"] = node["previous"]
    clique["start"], clique["length"], clique["members"] = start, end - start, weight


@inner_kernel
def _measure_cliques(nodes: Array, lists: Array, pivot: int, members: Array) -> int:
    """Find how much of each clique that overlaps the new one lies outside it. Return the visits."""
    visits = 1
    for column in members:
        node = nodes[column]
        visits += node["length"]
        for link in lists[node["start"] : node["start"] + node["length"]]:
            other = nodes[link]
            if other["members"]:
                if other["seen_by"] != pivot:
                    other["seen_by"], other["degree"] = pivot, other["members"]
                other["degree"] -= node["weight"]
    return visits


@inner_kernel
def _update_members(nodes: Array, lists: Array, pivot: int, members: Array, slots: Array) -> int:
    """Drop the links that the new clique covers, and bound each member's degree outside it.

    A member with no link outside leaves with the pivot. The weight of those is returned.
    """
    clique, gone = nodes[pivot], 0
    for column in members:
        node = nodes[column]
        end, outside, signature, slot = node["start"], 0, clique["key"], pivot
        for link in lists[node["start"] : node["start"] + node["length"]]:
            other = nodes[link]
            if other["members"]:
                extra = other["degree"] if link != pivot else 0
            else:
                extra = other["weight"] if other["seen_by"] != pivot else 0
            if extra:
                lists[end] = link
                end, outside = end + 1, outside + extra
                signature, slot = signature ^ other["key"], slot + link
            elif link != pivot:
                other["members"] = 0  # a clique that lies within the new one is of no more use
        lists[end] = pivot  # at least one link was dropped: the one that led to the pivot
        node["length"], node["signature"] = end + 1 - node["start"], signature
        node["degree"] = min(node["degree"], outside)

        slot %= slots.size
        twin = nodes[slots[slot]]
        if not outside:
            gone += node["weight"]
            node["turn"], node["weight"] = -1 - pivot, 0
        elif twin["weight"] and twin["signature"] == signature and slots[slot] != column:
            twin["weight"] += node["weight"]
            node["turn"], node["weight"] = -1 - slots[slot], 0
        else:
            slots[slot] = column
    clique["members"] -= gone
    return gone
