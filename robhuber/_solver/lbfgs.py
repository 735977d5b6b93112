"""Orthant-wise L-BFGS: bend a sweep's step by what recent steps showed of the barrier's curvature.

Only the *moving* entries take part, those that have been non-zero, so the work follows the
non-zeros. Products are weighted by ``1 / sqrt(tau_k tau_l)``, twice off the diagonal: in that
metric the certificate's residuals are the gradient of one objective.
"""

import numpy as np

from robhuber._loss.entries import Entries
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import inner_kernel, kernel
from robhuber._solver.barrier import Point
from robhuber._solver.outcome import Goal

# Steps remembered. On stiff gene tables the most save up to a third of the sweeps.
_LEAST_MEMORY, _MOST_MEMORY = 8, 64
# Between the two, a step is kept for each so many of a factorisation's flops per entry. The
# products with all steps then take about a tenth of a sweep.
_FLOPS_PER_STEP = 200
# Beyond the least, they hold no more than this many entries in all, which is 256 MB.
_MOST_CELLS = 2**25
# A concave penalty is not allowed to take away more than all but this share of the curvature.
_LEAST_KEPT = 0.1


@kernel
def _enlist(
    values: Array,
    target: Array,
    rows: Array,
    cols: Array,
    root_tau: Array,
    is_moving: Array,
    moving: Array,
    metric: Array,
    count: int,
) -> int:
    """Append the entries that start to move. Returns how many there are now."""
    for e in range(values.size):
        if ((values[e] != 0) | (target[e] != 0)) & (not is_moving[e]):
            is_moving[e], moving[count] = True, e
            copies = 1.0 if rows[e] == cols[e] else 2.0
            metric[count] = copies / (root_tau[rows[e]] * root_tau[cols[e]])
            count += 1
    return count


@kernel
def _two_loops(
    direction: Array, weight: Array, scaling: Array, steps: Array, changes: Array, slots: Array
) -> None:
    """Multiply ``direction`` by the inverse Hessian's estimate, among the entries of any weight.

    ``slots`` lists the remembered steps from the newest. ``scaling`` is the estimate without them.
    """
    size, gain = direction.size, 0.0
    shares, curvatures = np.empty(slots.size), np.empty(slots.size)
    for age in range(slots.size):
        step, change = steps[slots[age]], changes[slots[age]]
        along = curvature = spread = 0.0
        for i in range(size):
            along += weight[i] * step[i] * direction[i]
            curvature += weight[i] * step[i] * change[i]
            spread += weight[i] * change[i] * change[i] * scaling[i]
        curvatures[age] = curvature
        if curvature > 0:
            shares[age] = share = along / curvature
            gain = gain if gain > 0 else curvature / spread
            for i in range(size):
                direction[i] -= share * change[i]
    gain = gain if gain > 0 else 1.0
    for i in range(size):
        direction[i] *= gain * scaling[i]
    for age in range(slots.size - 1, -1, -1):
        if curvatures[age] > 0:
            step, change = steps[slots[age]], changes[slots[age]]
            along = 0.0
            for i in range(size):
                along += weight[i] * change[i] * direction[i]
            share = shares[age] - along / curvatures[age]
            for i in range(size):
                direction[i] += share * step[i]


@kernel
def _describe(
    moving: Array,
    metric: Array,
    values: Array,
    target: Array,
    curvature: Array,
    damping: Array,
    lam: Array,
    start: float,
    end: float,
    own_curvature: Array,
    scaling: Array,
    weight: Array,
    descent: Array,
) -> None:
    """Read the objective's slope and curvature off a sweep. A target of zero has no weight."""
    for i in range(moving.size):
        e = moving[i]
        on_ramp = (start * lam[e] < abs(target[e])) & (abs(target[e]) < end * lam[e])
        own = curvature[e] - (1 / (end - start) if on_ramp else 0.0)
        own_curvature[i] = own = max(own, _LEAST_KEPT * curvature[e])
        scaling[i] = 1 / (own + damping[e])
        weight[i] = metric[i] if target[e] != 0 else 0.0
        descent[i] = (target[e] - values[e]) * (own + damping[e])


@inner_kernel
def _penalty_change(old: float, new: float, lam: float, start: float, end: float) -> float:
    """The penalty at size ``new`` less that at ``old``, with no digits lost to cancellation."""
    knee, top = start * lam, end * lam
    low_old, low_new = old if old < knee else knee, new if new < knee else knee
    first, last = old if old > knee else knee, new if new > knee else knee
    first, last = first if first < top else top, last if last < top else top
    on_ramp = (last - first) * (top - (first + last) / 2) / (end - start)
    change = lam * (low_new - low_old) + (on_ramp if knee < top else 0.0)
    return change if (lam > 0) & (lam < np.inf) else 0.0


@kernel
def _advance(
    moving: Array,
    metric: Array,
    direction: Array,
    length: float,
    target: Array,
    point: Array,
    gradient: Array,
    curvature: Array,
    lam: Array,
    start: float,
    end: float,
    values: Array,
) -> float:
    """Move ``values`` in place. Returns the change of loss and penalty, by the lines."""
    total = 0.0
    for i in range(moving.size):
        e = moving[i]
        old = values[e]
        new = old + length * (direction[i] if target[e] != 0 else -old)
        # Only the sweep may take an entry across the penalty's kink.
        values[e] = new = 0.0 if (lam[e] > 0) & (new * target[e] < 0) & (new * old <= 0) else new
        loss = (new - old) * (gradient[e] + curvature[e] * ((old + new) / 2 - point[e]))
        total += metric[i] * (loss + _penalty_change(abs(old), abs(new), lam[e], start, end))
    return total


@kernel
def _remember(
    moving: Array,
    own_curvature: Array,
    old_values: Array,
    old_multiplier: Array,
    values: Array,
    multiplier: Array,
    inflation: float,
    step: Array,
    change: Array,
) -> None:
    """Record a step and the gradient's change. Lines that moved meanwhile do not disturb it."""
    for i in range(moving.size):
        e = moving[i]
        step[i] = move = values[e] - old_values[e]
        change[i] = own_curvature[i] * move - inflation * (multiplier[e] - old_multiplier[e])


class Lbfgs:
    """For each sweep: `aim`, then `trial` until one is accepted, then `remember`."""

    def __init__(self, entries: Entries, root_tau: Array, flops: float) -> None:
        self._entries, self._root_tau = entries, root_tau
        size = entries.size
        affordable = int(min(flops / _FLOPS_PER_STEP, _MOST_CELLS) / size)
        memory = min(max(affordable, _LEAST_MEMORY), _MOST_MEMORY)
        # Only the pages of the moving entries are ever touched.
        self._is_moving, self._moving = np.zeros(size, np.bool_), np.empty(size, np.uint64)
        self._metric, self._count = np.empty(size), 0
        self._steps, self._changes = np.empty((2, memory, size), np.float32)
        self._slots: list[int] = []

    @property
    def has_memory(self) -> bool:
        return bool(self._slots)

    def forget(self) -> None:
        self._slots = []

    def soften(self, share: float) -> None:
        """The barrier's weight has been multiplied by ``share``, and so has its curvature."""
        if self.has_memory:
            used = slice(len(self._slots)), slice(self._count)
            steps, changes = self._steps[used], self._changes[used]
            changes *= share
            changes += ((1 - share) * self._own_curvature).astype(np.float32) * steps

    def aim(self, goal: Goal, values: Array, target: Array, damping: Array) -> None:
        """Find the direction from ``values``, whose damped sweep led to ``target``."""
        entries = self._entries
        lists = self._is_moving, self._moving, self._metric
        count = _enlist(
            values, target, entries.rows, entries.cols, self._root_tau, *lists, self._count
        )
        joined, self._count = (slice(len(self._slots)), slice(self._count, count)), count
        self._steps[joined] = self._changes[joined] = 0.0
        self._goal, self._values, self._target = goal, values, target
        self._movers = self._moving[:count], self._metric[:count]
        outputs = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
        self._own_curvature, scaling, weight, self._direction = outputs
        penalty = goal.lam, *goal.ramp
        _describe(*self._movers, values, target, entries.curvature, damping, *penalty, *outputs)
        slots = np.array(self._slots, np.int64)
        _two_loops(self._direction, weight, scaling, self._steps, self._changes, slots)

    def trial(self, length: float) -> tuple[Array, float]:
        """The values after a step of this length, and the change of loss and penalty."""
        entries, goal, values = self._entries, self._goal, self._values.copy()
        step = self._direction, length, self._target
        lines = entries.point, entries.gradient, entries.curvature
        return values, _advance(*self._movers, *step, *lines, goal.lam, *goal.ramp, values)

    def remember(self, old: Point, new: Point, inflation: float) -> None:
        slot = self._slots.pop() if len(self._slots) == len(self._steps) else len(self._slots)
        self._slots.insert(0, slot)
        ends = old.values, old.multiplier, new.values, new.multiplier
        record = self._steps[slot], self._changes[slot]
        _remember(self._movers[0], self._own_curvature, *ends, inflation, *record)
