"""Every factorisation against NumPy's dense routines."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from robhuber._linalg import factorisation, layout, ordering, products, schedule, sparse
from robhuber._linalg.dense import DensePlan
from robhuber._linalg.elimination import find_supernodes, inverse_order
from robhuber._linalg.factorisation import plan_factorisation, plan_packed
from robhuber._linalg.ordering import minimum_degree_order
from robhuber._linalg.sparse import SparsePlan
from tests.helpers import run_python


def random_matrix(size, links, seed):
    """A positive-definite matrix with about ``links`` entries in a column."""
    rng = np.random.default_rng(seed)
    lower = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < links / size), -1)
    matrix = lower + lower.T
    return matrix + np.eye(size) * (0.5 - np.linalg.eigvalsh(matrix)[0])


def planned(kind, matrix):
    """A plan of that kind, and the pattern's entries in the order that it expects."""
    size = len(matrix)
    if kind == "packed":
        return plan_packed(size), np.tril_indices(size)
    rows, cols = np.nonzero(np.tril(matrix != 0))
    order = np.random.default_rng(0).permutation(rows.size)
    rows, cols = rows[order], cols[order]
    if kind == "dense":
        return DensePlan(size, rows, cols), (rows, cols)
    supernodes = find_supernodes(minimum_degree_order(size, rows, cols), rows, cols)
    return SparsePlan(supernodes, rows, cols), (rows, cols)


KINDS = ["packed", "dense", "sparse"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("size", "links"), [(1, 0), (7, 0), (20, 20), (90, 2), (300, 6)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_factor_agrees_with_numpy(kind, size, links, dtype):
    matrix = random_matrix(size, links, seed=size)
    check_against_numpy(matrix, *planned(kind, matrix), dtype)


def check_against_numpy(given, plan, at, dtype=np.float64):
    size = len(given)
    rng = np.random.default_rng(size)
    unit, shift, other_unit = rng.uniform([[1], [0], [1]], [[3], [0.2], [3]], (3, size))
    matrix = given * np.outer(unit, unit) - np.diag(shift)
    inverse, tol = np.linalg.inv(matrix), 1e3 * np.finfo(dtype).eps
    factor = plan.factor(given[at], unit, shift, dtype)

    assert_allclose(factor.logdet, np.linalg.slogdet(matrix)[1], atol=size * tol)
    root = factor.root_times(np.eye(size))
    assert_allclose(root @ root.T, matrix, atol=10 * tol)
    out = np.empty(at[0].size)
    factor.inverse_entries(out, keep=True)
    assert_allclose(out, inverse[at], atol=tol)
    for b in (rng.normal(size=size), rng.normal(size=(3, size)).T, np.empty((size, 0))):
        assert_allclose(factor.solve(b), inverse @ b, atol=10 * tol)
        assert_allclose(factor.root_times(b, transposed=True), root.T @ b, atol=10 * tol)
        assert_allclose(root @ factor.root_solve(b), b, atol=10 * tol)
        assert_allclose(root.T @ factor.root_solve(b, transposed=True), b, atol=10 * tol)
    factor.inverse_entries(out, other_unit)
    assert_allclose(out, (inverse * np.outer(other_unit, other_unit))[at], atol=10 * tol)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, -1e3])
@pytest.mark.parametrize("kind", KINDS)
def test_one_bad_entry_anywhere_is_refused(kind, bad, dtype):
    matrix = random_matrix(12, 3, seed=0)
    plan, at = planned(kind, matrix)
    assert plan.factor(matrix[at], dtype=dtype) is not None
    for entry in range(at[0].size):
        values = matrix[at]
        values[entry] = bad
        assert plan.factor(values, dtype=dtype) is None


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_is_sharp_whatever_the_units(kind):
    matrix = random_matrix(250, 8, seed=1)  # its least eigenvalue is 0.5
    plan, at = planned(kind, matrix)
    unit = 10 ** np.random.default_rng(0).uniform(-100, 100, 250)
    assert plan.factor(matrix[at], unit, 0.5 * (1 + 1e-10) * unit**2) is None
    assert plan.factor(matrix[at], unit, 0.5 * (1 - 1e-10) * unit**2) is not None
    out = np.empty(at[0].size)
    plan.factor(matrix[at], unit).inverse_entries(out, unit)
    assert_allclose(out, np.linalg.inv(matrix)[at], atol=1e-13)


@pytest.mark.parametrize("seed", range(40))
def test_any_pattern_in_any_panels_and_launches(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(layout, "PANEL_WIDTH", rng.choice([1, 3, 8, 50]))
    monkeypatch.setattr(schedule, "LAUNCH_FLOPS", rng.choice([1, 1e4, 1e9]))
    monkeypatch.setattr(schedule, "SHARED_FLOPS", rng.choice([1, 1e4]))
    monkeypatch.setattr(sparse, "lane_count", lambda seconds: 1 + seed % 4)
    size = int(rng.integers(2, 160))
    matrix = random_matrix(size, rng.choice([0.3, 1, 3, 10]), seed)
    if seed % 3 == 0:  # a hub
        matrix[0, 1:] = matrix[1:, 0] = 0.05 / size
    check_against_numpy(matrix, *planned("sparse", matrix))


@pytest.mark.parametrize("seed", range(10))
def test_supernodes_hold_exactly_the_fill_of_elimination(seed):
    rng = np.random.default_rng(seed)
    linked = random_matrix(200, rng.choice([1, 2, 5]), seed) != 0
    found = find_supernodes(rng.permutation(200), *np.nonzero(np.tril(linked)))
    linked = linked[np.ix_(found.order, found.order)]
    for k in range(200):
        linked[k + 1 :, k + 1 :] |= np.outer(linked[k + 1 :, k], linked[k + 1 :, k])
    ends = np.cumsum(found.widths)
    for end, width, below in zip(ends, found.widths, found.below, strict=True):
        assert linked[end:, end - width : end].any(axis=1).sum() == below


def shuffled_band(size, width):
    band = scipy.sparse.diags_array(
        [1.0] * (width + 1), offsets=range(-width, 1), shape=(size, size)
    )
    rows, cols = inverse_order(np.random.default_rng(0).permutation(size))[np.array(band.nonzero())]
    return np.maximum(rows, cols), np.minimum(rows, cols)


def test_the_plan_follows_the_fill():
    plan = plan_factorisation(20_000, *shuffled_band(20_000, 5))
    assert not plan.is_dense
    assert plan.flops < 20_000 * 30**2
    assert plan.bytes < 20_000 * 8 * 100
    assert plan_factorisation(100, *shuffled_band(100, 5)).is_dense
    assert plan_factorisation(300, *shuffled_band(300, 5), uses=1).is_dense
    assert plan_factorisation(400, *np.nonzero(np.tril(random_matrix(400, 100, 0)))).is_dense


def fill(linked, order=None):
    """The factor's entries, in this order or in that of exact minimum degree."""
    linked, left, total = linked.copy(), np.ones(len(linked), bool), 0
    for turn in range(len(linked)):
        degrees = np.where(left, linked[:, left].sum(axis=1), np.inf)
        pivot = degrees.argmin() if order is None else order[turn]
        left[pivot] = False
        neighbours = linked[pivot] & left
        linked |= np.outer(neighbours, neighbours)
        total += 1 + neighbours.sum()
    return total


@pytest.mark.parametrize("seed", range(20))
def test_the_order_is_as_good_as_exact_minimum_degree(seed, monkeypatch):
    linked = random_matrix(200, [1, 2, 4, 8][seed % 4], seed) != 0
    if seed % 3 == 0:  # neighbours of neighbours: many cliques, and columns with the same links
        linked = linked @ linked
    order = minimum_degree_order(200, *np.nonzero(np.tril(linked)))
    assert sorted(order) == list(range(200))
    assert fill(linked, order) < 1.05 * fill(linked)
    monkeypatch.setattr(ordering, "_LAUNCH_VISITS", 1)
    monkeypatch.setattr(ordering, "_ROOM", 1)
    assert np.array_equal(minimum_degree_order(200, *np.nonzero(np.tril(linked))), order)


def test_the_ordering_stops_once_a_part_of_the_factor_cannot_fit(monkeypatch):
    def require_under_a_megabyte(size, what, remedy):
        if size > 1e6:
            raise MemoryError(what)

    monkeypatch.setattr(ordering, "require", require_under_a_megabyte)
    monkeypatch.setattr(ordering, "_LAUNCH_VISITS", 10_000)
    links = scipy.sparse.random_array((3000, 3000), density=0.005, random_state=0)
    with pytest.raises(MemoryError, match="even a part of the factor of 3000 linked columns"):
        plan_factorisation(3000, *scipy.sparse.tril(links + scipy.sparse.eye_array(3000)).nonzero())
    assert not plan_factorisation(3000, *shuffled_band(3000, 5)).is_dense


def test_a_hub_goes_last():
    rows, cols = np.r_[0:50_000, 1:50_000], np.r_[0:50_000, np.zeros(49_999, int)]
    assert minimum_degree_order(50_000, rows, cols)[-1] == 0


def test_a_factor_that_cannot_fit_is_refused_before_it_is_laid_out():
    size = 2_000_000  # a hub that is eliminated first fills the whole triangle
    rows, cols = np.r_[0:size, 1:size], np.r_[0:size, np.zeros(size - 1, int)]
    with pytest.raises(MemoryError, match=r"2000000 linked columns needs about 320\d\d\.\d GB"):
        SparsePlan(find_supernodes(np.arange(size), rows, cols), rows, cols)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_decaying_entries_never_become_denormal(dtype):
    size = 3000
    # Around a ring, the fill that joins the two ends falls by a constant ratio at each column.
    rows, cols = np.r_[0:size, 1:size, size - 1], np.r_[0:size, 0 : size - 1, 0]
    plan = SparsePlan(find_supernodes(np.arange(size), rows, cols), rows, cols)
    factor = plan.factor(np.where(rows == cols, 1.0, 0.3), dtype=dtype)
    numbers, least = factor._numbers, np.finfo(dtype).tiny ** 0.5
    assert np.abs(numbers[numbers != 0]).min() > least
    factor.inverse_entries(np.empty(rows.size))
    assert np.abs(numbers[numbers != 0]).min() > least


def test_wide_dense_matrices_are_factored_in_panels(monkeypatch):
    monkeypatch.setattr(factorisation, "LARGEST_SYMMETRIC", 100)
    matrix, at = random_matrix(350, 350, seed=0), np.tril_indices(350)
    for plan in (plan_packed(350), plan_factorisation(350, *at)):
        assert plan.is_dense
        assert len(plan.panels) == 3
        check_against_numpy(matrix, plan, at)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_wide_symmetric_products_are_made_in_panels(dtype, monkeypatch):
    monkeypatch.setattr(products, "LARGEST_SYMMETRIC", 32)
    tall = np.random.default_rng(0).normal(size=(70, 9)).astype(dtype)
    square = products.row_products(tall, tall)
    assert square.dtype == dtype
    assert np.array_equal(square, square.T)
    assert_allclose(square, np.einsum("ik,jk->ij", tall, tall), atol=100 * np.finfo(dtype).eps)


def test_the_sparse_kernels_run_without_numba():
    """There NumPy checks every index, too."""
    code = """
from tests.test_factorisation import *
matrix = random_matrix(150, 8, seed=0)
check_against_numpy(matrix, *planned("sparse", matrix))
print("agrees")
"""
    assert run_python(code, NUMBA_DISABLE_JIT="1").strip() == "agrees"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("lanes", [2, 5])
def test_lanes_share_panels_that_are_wider_than_a_tile(lanes, dtype, monkeypatch):
    monkeypatch.setattr(schedule, "SHARED_FLOPS", 1e5)
    monkeypatch.setattr(sparse, "lane_count", lambda seconds: lanes)
    matrix = random_matrix(700, 14, seed=lanes)
    plan, at = planned("sparse", matrix)
    assert max(launch.lanes for launch in plan.schedule.factoring) == lanes
    assert sum(len(launch.jobs) for launch in plan.schedule.inverting) > len(plan.panels)
    check_against_numpy(matrix, plan, at, dtype)
    matrix[0, 0] = 1e-3
    assert plan.factor(matrix[at], dtype=dtype) is None
