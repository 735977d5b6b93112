"""Sparse plus low rank, and rows with gaps, against NumPy on the dense matrix."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from robhuber._linalg import conditioning, factorisation, structured
from robhuber._linalg.structured import SparsePlusLowRank
from tests.helpers import with_gaps
from tests.test_factorisation import random_matrix


def held(sparse, loadings):
    """The matrix under test, and its dense twin."""
    rows, cols = np.nonzero(np.tril(sparse))
    matrix = SparsePlusLowRank.from_entries(rows, cols, sparse[rows, cols], loadings)
    return matrix, sparse + np.einsum("ik,jk->ij", loadings, loadings)


def example(size, rank, seed=0):
    """One large component and many small ones, shuffled, with some loadings of 0."""
    rng = np.random.default_rng(seed)
    half, order = size // 2, rng.permutation(size)
    sparse = scipy.linalg.block_diag(
        random_matrix(size - half, 5, seed), random_matrix(half, 0.5, seed) if half else np.eye(0)
    )
    loadings = rng.normal(size=(size, rank)) * (rng.random((size, 1)) < 0.9)
    return held(sparse[np.ix_(order, order)], loadings)


def check_operations(matrix, dense, tol):
    size, inverse = len(dense), np.linalg.inv(dense)
    b, factor = np.random.default_rng(0).normal(size=(size, 3)), matrix.factor
    assert_allclose(matrix.dense(), dense, atol=tol)
    assert_allclose(matrix.times(b), dense @ b, atol=10 * tol)
    assert_allclose(factor.solve(b), inverse @ b, atol=tol)
    assert_allclose(factor.logdet, np.linalg.slogdet(dense)[1], atol=size * tol)
    assert_allclose(matrix.inverse(), inverse, atol=tol)
    assert_allclose(matrix.inverse_diagonal, inverse.diagonal(), atol=tol)
    root = factor.root_times(np.eye(size))
    assert_allclose(root @ root.T, dense, atol=10 * tol)
    assert_allclose(factor.root_times(b, transposed=True), root.T @ b, atol=tol)
    for square in (matrix.dense(), matrix.inverse()):
        assert np.array_equal(square, square.T)


@pytest.mark.parametrize("rank", [0, 1, 40, 500])
@pytest.mark.parametrize("size", [1, 2, 30, 420])
def test_every_operation_agrees_with_numpy(size, rank, monkeypatch):
    monkeypatch.setattr(factorisation, "_PLANNING_COST", 0)
    monkeypatch.setattr(factorisation, "_PLANNING_COST_PER_ENTRY", 0)
    monkeypatch.setattr(structured, "_SLAB_NUMBERS", 1000)
    matrix, dense = example(size, rank)
    check_operations(matrix, dense, 1e-11)
    assert {part.plan.is_dense for part in matrix.plan.parts} == {True, size < 420}


@pytest.mark.parametrize("smallness", [1e-6, 1e-12, 1e-18])
@pytest.mark.parametrize("rank", [40, 10])
def test_a_tiny_sparse_part_costs_little_accuracy(rank, smallness):
    """The loadings cover ``rank`` columns, so the sum is well conditioned all the same.

    Woodbury's formula errs by rounding over ``smallness``. We lose at most the root of that.
    """
    rng = np.random.default_rng(0)
    covered = rng.permutation(40)[:rank]
    unit = np.ones(40)
    unit[covered] = np.sqrt(smallness)
    loadings = rng.normal(size=(40, rank)) / 10
    loadings[covered] = np.linalg.qr(rng.normal(size=(rank, rank)))[0]
    tol = 1e-12 if rank == 40 else 1e-14 / np.sqrt(smallness)
    check_operations(*held(random_matrix(40, 3, 0) * np.outer(unit, unit), loadings), tol)


def by_definition(dense, rows):
    """Filled rows, squared distances, log-determinants and cell scores, a row at a time."""
    filled, scores = rows.copy(), np.full(rows.shape, np.nan)
    distances, logdets = np.empty((2, len(rows)))
    for i, row in enumerate(rows):
        seen = ~np.isnan(row)
        inverse = np.linalg.inv(dense[np.ix_(seen, seen)])
        filled[i, ~seen] = dense[np.ix_(~seen, seen)] @ inverse @ row[seen]
        distances[i], logdets[i] = row[seen] @ inverse @ row[seen], -np.linalg.slogdet(inverse)[1]
        scores[i, seen] = inverse @ row[seen] / np.sqrt(inverse.diagonal())
    return filled, distances, logdets, scores


def force(way, monkeypatch):
    class Costs:
        def __init__(self, matrix, gaps, patterns, precisions):
            self.solve, self.total = 1.0, 1e9 if "gradients" in way else 0.0
            self.shares_columns = way == "shared"
            self.uses_schur = [way != "new factor"] * len(patterns)

    if way != "chosen":
        monkeypatch.setattr(conditioning, "_Costs", Costs)
    if way == "gradients cut short":
        monkeypatch.setattr(conditioning, "_MOST_ITERATIONS", 3)
        monkeypatch.setattr(conditioning, "_USUAL_ITERATIONS", 3)


def check_conditioning(matrix, dense, rows, tol, score_tol):
    filled, distances, logdets, scores = by_definition(dense, rows)
    found = conditioning.fill_gaps(matrix, rows)
    assert_allclose(found, filled, atol=tol)
    assert_allclose(conditioning.squared_distances(matrix, found), distances, rtol=tol, atol=tol)
    assert_allclose(conditioning.condition(matrix, rows).logdets, logdets, atol=tol)
    assert_allclose(conditioning.cell_scores(matrix, rows), scores, atol=score_tol)


WAYS = ["chosen", "shared", "alone", "new factor", "gradients", "gradients cut short"]


@pytest.mark.parametrize(("size", "rank"), [(1, 0), (12, 0), (12, 12), (150, 4)])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_conditioning_agrees_with_the_definition(way, size, rank, monkeypatch):
    force(way, monkeypatch)
    monkeypatch.setattr(structured, "_SLAB_NUMBERS", 500)
    matrix, dense = example(size, rank)
    rows = with_gaps(np.random.default_rng(1).normal(size=(9, size)), 0.3)
    rows[0], rows[1], rows[2], rows[3] = np.nan, 1.0, 2 * rows[5], 0 * rows[6]
    check_conditioning(matrix, dense, rows, 1e-8, 1e-8)


@pytest.mark.parametrize("way", WAYS)
def test_near_duplicates_may_go_missing(way, monkeypatch):
    """Without one of the two, what is left is well conditioned, and so must the answer be."""
    force(way, monkeypatch)
    rng = np.random.default_rng(0)
    sparse = random_matrix(20, 4, 0)
    sparse[1], sparse[:, 1] = sparse[0], sparse[:, 0]
    sparse[1, 1] = sparse[0, 0] * (1 + 1e-11)
    sparse[0, 1] = sparse[1, 0] = sparse[0, 0]
    rows = rng.normal(size=(3, 20))
    rows[0, 0] = rows[1, :2] = rows[2, 1:5] = np.nan
    # A score takes one solve with the whole matrix, whose condition number is 1e11.
    check_conditioning(*held(sparse, np.empty((20, 0))), rows, 1e-7, 1e-4)


def test_a_cell_score_is_the_error_of_imputing_that_cell():
    matrix, dense = example(12, 2)
    row = np.random.default_rng(0).normal(size=12)
    weights = np.linalg.solve(dense[1:, 1:], dense[1:, 0])
    expected = (row[0] - weights @ row[1:]) / np.sqrt(dense[0, 0] - weights @ dense[1:, 0])
    assert_allclose(conditioning.cell_scores(matrix, row[None])[0, 0], expected)


def test_conjugate_gradients_converge_by_themselves():
    matrix, _ = example(700, 0)
    rows = with_gaps(np.random.default_rng(0).normal(size=(4, 700)), 0.5)
    exact = conditioning.condition(matrix, rows).filled
    iterated = conditioning._by_conjugate_gradients(matrix, rows.T.copy(), 60)
    assert_allclose(iterated.T, exact, atol=1e-8)  # NaN here would mean that it gave up
