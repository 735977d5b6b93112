"""Where a sparse factor's numbers lie, and the steps that compute them.

A supernode is cut into *panels* of bounded width. A panel is stored by columns: the square block on
its diagonal, and under it the rows that the factor has there. Each panel has one *step* for itself,
then one for each later panel, the *target*, whose columns are among its rows.
"""

from typing import NamedTuple

import numpy as np

from robhuber._linalg.elimination import PANEL_WIDTH, Supernodes, reordered
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel


class Panels(NamedTuple):
    """One number for each panel."""

    first: Array  # its first column
    width: Array
    height: Array
    offset: Array  # where its numbers start
    row_start: Array  # where the list of its rows starts; the list opens with its own columns

    @property
    def entries(self) -> int:
        return int(self.offset[-1] + self.width[-1] * self.height[-1])


class Steps(NamedTuple):
    """One number for each step."""

    source: Array
    target: Array
    skipped: Array  # how many of the source's rows come before the target's columns
    shared: Array  # how many are the target's columns
    place_start: Array  # where, in ``places``, the source's rows from ``skipped`` on are listed


class Layout(NamedTuple):
    panels: Panels
    steps: Steps
    rows: Array  # the panels' lists of rows
    places: Array  # for each step, the positions that the source's rows have among the target's
    positions: Array  # where each entry of the matrix lies among the factor's numbers


def cut_panels(supernodes: Supernodes) -> Panels:
    """Cut each supernode into panels, which share its list of rows."""
    widths, heights = supernodes.widths, supernodes.widths + supernodes.below
    counts = -(-widths // PANEL_WIDTH)
    owner = np.repeat(np.arange(widths.size), counts)
    number = np.arange(owner.size) - _starts(counts)[owner]
    inset = number * PANEL_WIDTH
    width = np.minimum(widths[owner] - inset, PANEL_WIDTH)
    height = heights[owner] - inset
    return Panels(
        _starts(width), width, height, _starts(width * height), _starts(heights)[owner] + inset
    )


def lay_out(supernodes: Supernodes, panels: Panels, rows: Array, cols: Array) -> Layout:
    later, earlier = reordered(supernodes.order, rows, cols)
    row_lists, depths = _list_rows(supernodes, later, earlier)
    size = supernodes.order.size
    panel_of = np.repeat(np.arange(panels.first.size), panels.width)
    inset = np.arange(size) - panels.first[panel_of]
    column_starts = panels.offset[panel_of] + inset * panels.height[panel_of]
    depths += (column_starts - panels.row_start[panel_of])[earlier]

    steps = _list_steps(panels, panel_of[row_lists])
    places = np.empty(steps.place_start[-1], np.uint32)  # the last step, a panel's own, has none
    by_target = np.argsort(steps.target, kind="stable")
    lists = row_lists, panels.row_start, panels.height
    _find_places(by_target, *steps, *lists, places, np.empty(size, np.uint32))
    return Layout(panels, steps, row_lists, places, depths.view(np.uint64))


def _starts(lengths: Array) -> Array:
    return np.cumsum(lengths) - lengths


def _list_rows(supernodes: Supernodes, rows: Array, cols: Array) -> tuple[Array, Array]:
    """The supernodes' lists of rows, end to end, and where in them each entry's row is."""
    size, heights = supernodes.order.size, supernodes.widths + supernodes.below
    # NumPy sorts 16-bit keys in linear time.
    by_row = np.argsort(rows.astype(np.min_scalar_type(size)), kind="stable")
    owner = np.repeat(np.arange(heights.size), supernodes.widths)
    lists, depths = np.empty(heights.sum(), np.uint32), np.empty(rows.size, np.int64)
    ends, last_row = _starts(heights), np.full(heights.size, -1)
    _climb(by_row, rows, cols, owner, supernodes.parents, lists, ends, last_row, depths)
    return lists, depths


@bare_kernel
def _climb(
    by_row: Array,
    rows: Array,
    cols: Array,
    owner: Array,
    parents: Array,
    lists: Array,
    ends: Array,
    last_row: Array,
    depths: Array,
) -> None:
    """Add each entry's row to the list of every supernode between its column and its diagonal."""
    for step in range(by_row.size):
        e = by_row[step]
        row, node = rows[e], owner[cols[e]]
        while node <= owner[row] and last_row[node] != row:
            lists[ends[node]] = last_row[node] = row
            ends[node] += 1
            node = parents[node]
        depths[e] = ends[owner[cols[e]]] - 1


def _list_steps(panels: Panels, targets: Array) -> Steps:
    """``targets`` holds the panel of each listed row. Each run of one panel in it is a step."""
    begins = np.diff(targets, prepend=-1) != 0
    begins[panels.row_start] = True
    runs = np.append(np.flatnonzero(begins), targets.size)
    first_run = np.searchsorted(runs, panels.row_start)
    counts = np.searchsorted(runs, panels.row_start + panels.height) - first_run
    source = np.repeat(np.arange(counts.size), counts)
    run = np.arange(source.size) + (first_run - _starts(counts))[source]
    skipped = runs[run] - panels.row_start[source]
    listed = np.where(skipped > 0, panels.height[source] - skipped, 0)
    return Steps(source, targets[runs[run]], skipped, np.diff(runs)[run], _starts(listed))


@bare_kernel
def _find_places(
    by_target: Array,
    sources: Array,
    targets: Array,
    skipped: Array,
    shared: Array,
    place_starts: Array,
    rows: Array,
    row_starts: Array,
    heights: Array,
    places: Array,
    place_of: Array,
) -> None:
    # Backwards, a panel's own step comes before the steps that have it as their target.
    for turn in range(by_target.size - 1, -1, -1):
        step = by_target[turn]
        source = sources[step]
        start = row_starts[source] + skipped[step]
        for i in range(heights[source] - skipped[step]):
            if source == targets[step]:
                place_of[rows[start + i]] = i
            else:
                places[place_starts[step] + i] = place_of[rows[start + i]]
