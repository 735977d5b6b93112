"""The main update: every step is checked by a Cholesky factor, which also gives the multiplier.

It needs the inverse only on the list, so a sparse list never costs d^3. Its sweeps grow in number
with the barrier's stiffness, and past a budget it hands over to the spectral update.

From a start far inside the cone, long steps run up against its boundary and then crawl along it.
So such a start is first solved, roughly, for an inflated tau, which is then halved in turn.
"""

import math
from typing import Any

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import kernel
from robhuber._solver.barrier import Point
from robhuber._solver.lbfgs import Lbfgs
from robhuber._solver.outcome import Ending, Goal
from robhuber._solver.sweeper import Sweeper

# The share of the trust that a sweep uses. Lines found wrong at the end cost only a few sweeps.
_CAUTION = 0.5
# A start whose diagonal must be raised by r sqrt(tau) takes up to about this many times r sweeps.
_SWEEPS_PER_RUNG = 10
# Up to this r it needs no inflation; beyond, sqrt(tau) is inflated by r over this.
_EASY_RUNG = 8.0
# An inflated tau is halved once the residual is under this share of the largest multiplier.
_CENTRED = 0.3
# A cold start that is stiffer than this is barely positive definite, and better raised.
_STIFFEST_START = 2.0
# Halvings of a step. Cholesky can fail for a long way, but a direction along which the objective
# has risen a few times is a bad one.
_MOST_HALVINGS, _MOST_RISES = 40, 4
# A step may stiffen a column by this factor, or up to this much. The objective is a sum, and can
# fall while a few columns come so near singular that they hold up all the steps that follow.
_MOST_STIFFENING = 2.0
# The rate of convergence is measured over this many sweeps or more: the residual falls in bursts.
_WINDOW = 8
# Sweeps without a new least residual after which the update gives up, if rounding is why.
_PATIENCE = 100
# Float32 halves a factorisation's time, which shows from this many flops (200 dense columns).
_SINGLE_FLOPS = 3e6
# Eigenvalues settle near sqrt(tau) or above. Below this they would drown in float32's rounding.
_SINGLE_ROOT_TAU = 1e-3
# Float32's error in the multiplier stays under this, times the squared stiffness.
_SINGLE_RESIDUAL = 1e-6
# Rounding in the log-determinant, as a multiple of the machine's epsilon times the condition.
_LOGDET_NOISE = 10.0
_EPSILON: dict[Any, float] = {np.float32: 2.0**-23, np.float64: 2.0**-52}


@kernel
def _linearise(
    values: Array,
    multiplier: Array,
    inflation: float,
    rows: Array,
    cols: Array,
    stiffness: Array,
    pull: Array,
    damping: Array,
) -> None:
    """The barrier along each entry as a parabola, in the sweep's terms."""
    for e in range(values.size):
        damping[e] = inflation * stiffness[rows[e]] * stiffness[cols[e]]
        pull[e] = inflation * multiplier[e] + damping[e] * values[e]


class CholeskyUpdate:
    """``budget`` is the number of its sweeps that would cost as much as a spectral solve."""

    def __init__(self, sweeper: Sweeper, budget: float) -> None:
        self._sweeper, self._barrier, self._budget = sweeper, sweeper.barrier, budget
        self._lbfgs = Lbfgs(sweeper.entries, self._barrier.root_tau, self._barrier.plan.flops)
        self._inflation = 1.0  # the multiple of tau that is being solved for
        self._length = 1.0  # of the last step
        self._fall = np.inf  # of the objective, in the last step
        self._may_be_single = (
            self._barrier.plan.flops > _SINGLE_FLOPS
            and self._barrier.root_tau.min() > _SINGLE_ROOT_TAU
        )

    def cold_start(self, goal: Goal) -> Point | None:
        """The thresholded matrix, repaired. None if that shows the budget to be too small."""
        sweeper, barrier = self._sweeper, self._barrier
        dtype = np.float32 if self._may_be_single else np.float64
        pull = sweeper.first_multiplier()
        values = sweeper.sweep(goal, pull, np.zeros(pull.size), _CAUTION)
        point = barrier.at(values, dtype)
        if point is not None and point.stiffness.max() <= _STIFFEST_START:
            return point
        point, rung = barrier.repair(values, self._budget / _SWEEPS_PER_RUNG, dtype)
        self._inflation = max(rung / _EASY_RUNG, 1.0) ** 2
        return point

    def run(self, goal: Goal, point: Point) -> tuple[Point, float, Ending]:
        """Step from ``point`` until it is certified, or there is a reason to stop."""
        sweeper = self._sweeper
        self._lbfgs.forget()
        least: list[float] = []  # the least residual so far, after each sweep at the true tau
        while True:
            residual = self._deflate(goal, point)
            if self._inflation == 1:
                point, residual = self._certify(goal, point)
                least.append(min([residual, *least[-1:]]))
            sweeper.note(residual)
            if ending := self._reason_to_stop(goal, point, residual, least):
                return point, residual, ending
            moved = self._step(goal, point, self._dtype(goal, point, least))
            if moved is None:
                return point, residual, Ending.STALLED
            point = moved

    def _deflate(self, goal: Goal, point: Point) -> float:
        """Halve an inflated tau for as long as the point is near its optimum. Returns how near."""
        residual = np.inf
        while self._inflation > 1:
            inflated = point._replace(multiplier=self._inflation * point.multiplier)
            residual, _ = self._sweeper.certify(goal, inflated, 0.0)
            if residual > max(_CENTRED * inflated.multiplier.max(), goal.tol):
                break
            self._inflation /= 2  # it is a power of 2, and so reaches 1 exactly
            self._lbfgs.soften(0.5)
        return residual

    def _certify(self, goal: Goal, point: Point) -> tuple[Point, float]:
        residual, _ = self._sweeper.certify(goal, point, goal.tol)
        if residual <= goal.tol and point.dtype is np.float32:
            self._may_be_single = False
            if (exact := self._barrier.at(point.values)) is None:
                return point, np.inf
            return self._certify(goal, exact)
        return point, residual

    def _reason_to_stop(
        self, goal: Goal, point: Point, residual: float, least: list[float]
    ) -> Ending | None:
        if residual <= goal.tol:
            return Ending.CONVERGED
        if self._sweeper.log.is_full:
            return Ending.MAX_ITER
        is_idle = len(least) > _PATIENCE and least[-1] == least[-_PATIENCE]
        if is_idle and self._fall <= self._noise(point, np.float64):
            return Ending.ROUNDING
        return Ending.STIFF if self._budget < np.inf and self._is_too_slow(goal, least) else None

    def _is_too_slow(self, goal: Goal, least: list[float]) -> bool:
        """Whether the sweeps still needed, at the recent rate, are more than can be afforded."""
        log = self._sweeper.log
        # Judge only once a quarter of them is spent: the first steps are short.
        if len(least) <= max(_WINDOW, min(self._budget, log.max_iter) / 4):
            return False
        window = max(_WINDOW, len(least) // 2)
        gained = math.log(least[-1 - window] / least[-1])
        affordable = min(self._budget, log.max_iter - len(log.gaps))
        return not window * math.log(least[-1] / goal.tol) <= affordable * gained

    def _dtype(self, goal: Goal, point: Point, least: list[float]) -> type:
        """Float32, unless the next point may be the last, or needs more digits than that has."""
        if self._may_be_single and least:
            curvature = float(point.stiffness.max()) ** 2
            rate = least[-1] / least[-2] if len(least) > 1 else min(curvature, 1.0)
            floor = _SINGLE_RESIDUAL * max(curvature, 1.0)
            is_stuck = len(least) > _PATIENCE // 2 and least[-1] == least[-_PATIENCE // 2]
            is_far = least[-1] * rate > goal.tol and least[-1] > floor
            self._may_be_single = is_far and not is_stuck
        return np.float32 if self._may_be_single else np.float64

    def _noise(self, point: Point, dtype: type) -> float:
        """Rounding in a change of the objective, from this point to one factored in ``dtype``."""
        epsilon = max(_EPSILON[dtype], _EPSILON[point.dtype])
        return _LOGDET_NOISE * epsilon * self._inflation * self._barrier.condition(point)

    def _step(self, goal: Goal, point: Point, dtype: type) -> Point | None:
        """One sweep and the step that it leads to. None if no step lowers the objective."""
        entries, lbfgs = self._sweeper.entries, self._lbfgs
        pull, damping = np.empty(entries.size), np.empty(entries.size)
        barrier = point.values, point.multiplier, self._inflation
        _linearise(*barrier, entries.rows, entries.cols, point.stiffness, pull, damping)
        target = self._sweeper.sweep(goal, pull, damping, _CAUTION)
        stiffest = _MOST_STIFFENING * np.maximum(point.stiffness, self._inflation**-0.5)
        while True:
            lbfgs.aim(goal, point.values, target, damping)
            if moved := self._search(point, stiffest, dtype):
                lbfgs.remember(point, moved, self._inflation)
                return moved
            if lbfgs.has_memory:
                lbfgs.forget()
            elif dtype is np.float32:
                self._may_be_single, dtype = False, np.float64
            else:
                return None

    def _search(self, point: Point, stiffest: Array, dtype: type) -> Point | None:
        """Halve the step until Cholesky passes, the objective falls, and no column is too stiff."""
        length, rises = min(2 * self._length, 1.0), 0
        for _ in range(_MOST_HALVINGS):
            values, change = self._lbfgs.trial(length)
            if (factor := self._barrier.factor(values, dtype)) is not None:
                fall = self._inflation * (factor.logdet - point.logdet) - change
                if fall >= 0 or -fall <= self._noise(point, dtype):
                    moved = self._barrier.point(values, factor, dtype)
                    if not np.count_nonzero(moved.stiffness > stiffest):
                        self._length, self._fall = length, fall
                        return moved
                elif (rises := rises + 1) == _MOST_RISES and self._lbfgs.has_memory:
                    break
            del factor  # or two would be held at once
            length /= 2
        return None
