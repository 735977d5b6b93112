import numpy as np
import pytest

from robhuber._runtime.counters import counting
from robhuber._solver.lift import Lift
from tests import naive

SIZE = 60
LOWER = np.tril_indices(SIZE)
SHIFT = np.linspace(0, 1, SIZE)


def symmetric(seed):
    matrix = np.random.default_rng(seed).normal(size=(SIZE, SIZE))
    return (matrix + matrix.T) / 4


def error(lift, matrix, demand):
    packed = matrix[LOWER]
    assert lift.overwrite(packed, demand)
    return np.abs(packed - naive.barrier_lift(matrix - np.diag(SHIFT))[LOWER]).max()


@pytest.mark.parametrize("unit", [np.ones(SIZE), np.geomspace(100, 1, SIZE)])
def test_each_way_to_the_lift_meets_the_accuracy_in_demand(unit):
    lift, matrix, move = Lift(SHIFT, unit), symmetric(0), symmetric(1)
    with counting() as counts:
        assert error(lift, matrix, 1.0) < 1e-5
        assert error(lift, matrix + 1e-2 * move, 1e-3) < 1e-4
        assert counts == {"eigh": 1, "linearised": 1}

        exact = naive.barrier_lift(matrix - np.diag(SHIFT))
        lift.offer((matrix + exact)[LOWER], exact[LOWER])
        assert error(lift, matrix + 1e-6 * move, 1e-10) < 1e-11
        assert counts == {"eigh": 1, "linearised": 2}

        assert error(lift, matrix + move, 1e-12) < 1e-13  # too far and too fine: float64
        assert counts == {"eigh": 2, "linearised": 2}
