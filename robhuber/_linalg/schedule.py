"""Sort the sparse factorisation's work into launches, whose jobs can run at the same time.

A panel's *level* is one more than the highest among the panels that update it. So the panels of
one level do not depend on each other. Each number has one writer, which adds up its terms in one
order, however many lanes there are.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from robhuber._linalg.layout import Panels, Steps
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel

# Ctrl-C is heard between launches. This many flops take a few tenths of a second.
LAUNCH_FLOPS = 5e9
SHARED_FLOPS = 1e7  # a level with fewer is over before other lanes could join in
_MOVE_FLOPS = 60.0  # carrying one number to or from another panel takes as long as these
_NARROWEST = 16  # columns in a strip: one vector of float32


class Launch(NamedTuple):
    lanes: int
    jobs: Array  # in the order in which lanes take them


def runs_of(flops: Array) -> list[slice]:
    """Cut a sequence of jobs into runs that are each worth one launch."""
    return _cut(np.diff(np.cumsum(flops) // LAUNCH_FLOPS) > 0)


def _cut(is_cut: Array) -> list[slice]:
    cuts = np.flatnonzero(is_cut) + 1
    return [slice(*ends) for ends in pairwise([0, *cuts.tolist(), is_cut.size + 1])]


@bare_kernel
def _raise_levels(sources: Array, targets: Array, levels: Array) -> None:
    for step in range(sources.size):
        if targets[step] != sources[step] and levels[targets[step]] <= levels[sources[step]]:
            levels[targets[step]] = levels[sources[step]] + 1


def _launches(rounds: Array, flops: Array, lanes: int) -> list[tuple[int, slice]]:
    """The lanes and the jobs of each launch. Short rounds follow each other on one lane."""
    is_shared = (np.bincount(rounds, flops) > SHARED_FLOPS) & (np.bincount(rounds) > 1)
    label = np.where(is_shared[rounds] & (lanes > 1), rounds, -1)
    spent = np.cumsum(flops) // (LAUNCH_FLOPS * lanes)
    runs = _cut((np.diff(label) != 0) | (np.diff(spent) > 0))
    return [(lanes if label[run.start] >= 0 else 1, run) for run in runs]


class Schedule:
    """The launches of `supernodal`'s three passes, for this many lanes."""

    def __init__(self, panels: Panels, steps: Steps, lanes: int) -> None:
        self._panels, self._steps, self._lanes = panels, steps, lanes
        self._levels = np.zeros(panels.width.size, np.int64)
        _raise_levels(steps.source, steps.target, self._levels)
        cells = (panels.height[steps.source] - steps.skipped) * steps.shared
        self._flops = cells * (2.0 * panels.width[steps.source] + _MOVE_FLOPS)
        self.steps = np.column_stack(steps)
        self.factor_steps, self.factoring = self._by_target()
        self.preparing, self.inverting = self._by_panel(), self._by_strip()

    def _by_target(self) -> tuple[Array, list[Launch]]:
        """A job applies a level's updates to one panel, and factors it if they were its last."""
        steps, is_own = self._steps, self._steps.source == self._steps.target
        rounds = self._levels[steps.source] + ~is_own
        keys, job = np.unique(rounds * self._levels.size + steps.target, return_inverse=True)
        flops, rounds = np.bincount(job, self._flops), keys // self._levels.size
        order = np.lexsort((-flops, rounds))
        starts = np.append(0, np.cumsum(np.bincount(job)[order]))
        launches = [
            Launch(lanes, starts[run.start : run.stop + 1])
            for lanes, run in _launches(rounds[order], flops[order], self._lanes)
        ]
        return self.steps[np.argsort(np.argsort(order)[job], kind="stable")], launches

    def _by_panel(self) -> list[Launch]:
        flops = self._flops[self._steps.source == self._steps.target]
        return self._in_order(np.column_stack(self._panels), np.zeros(flops.size, np.int64), flops)

    def _by_strip(self) -> list[Launch]:
        """From the last level down. A panel with over a lane's share of its level is cut up."""
        levels, widths, sources = self._levels, self._panels.width, self._steps.source
        flops, vectors = 2 * np.bincount(sources, self._flops), -(-widths // _NARROWEST)
        share = np.maximum(np.bincount(levels, flops) / self._lanes, SHARED_FLOPS / 2)[levels]
        counts = np.clip(np.ceil(flops / share - 0.2).astype(np.int64), 1, vectors)
        panel = np.repeat(np.arange(widths.size), counts)
        number = np.arange(panel.size) - (np.cumsum(counts) - counts)[panel]
        first, end = (
            vectors[panel] * k // counts[panel] * _NARROWEST for k in (number, number + 1)
        )
        own_step, end_step = np.searchsorted(sources, [panel, panel + 1])
        size = np.minimum(end, widths[panel]) - first
        jobs = np.column_stack([panel, own_step + 1, end_step, first, size])
        return self._in_order(jobs, levels.max() - levels[panel], (flops / counts)[panel])

    def _in_order(self, jobs: Array, rounds: Array, flops: Array) -> list[Launch]:
        """In each round the longest jobs go first, so that the lanes end together."""
        order = np.lexsort((-flops, rounds))
        launches = _launches(rounds[order], flops[order], self._lanes)
        return [Launch(lanes, jobs[order[run]]) for lanes, run in launches]
