"""Sparse matrices and AnnData give the dense array's answer, and no table is copied needlessly."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from robhuber import datasets, estimate
from robhuber._input.table import read_rows, read_table
from tests.helpers import data_file, with_gaps

COUNTS = np.random.default_rng(0).poisson(np.exp(datasets.block_sample(60, 12, 4) / 2))
GENES = [f"gene {k}" for k in range(12)]
WEIGHTS = np.arange(60) % 3


def matrix_of(table, **options):
    return estimate(table, 0.2, standardize=True, **options).covariance


def assert_read_as(table, dense):
    assert np.array_equal(matrix_of(table), matrix_of(dense))
    assert np.array_equal(read_rows(table, "raise"), dense)
    weights = WEIGHTS[: len(dense)]
    assert np.array_equal(*(matrix_of(X, sample_weight=weights) for X in (table, dense)))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("kind, dtype", [("array", np.uint16), ("matrix", np.float32)])
def test_every_sparse_format(layout, kind, dtype):
    assert_read_as(getattr(scipy.sparse, f"{layout}_{kind}")(COUNTS.astype(dtype)), COUNTS)


@pytest.mark.parametrize("dtype", [np.uint8, bool, float])
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_repeated_entries_add_up_and_the_matrix_is_left_alone(layout, dtype):
    half = (200 * (COUNTS > 0)).astype(dtype)
    cells, columns = np.tile(half, 2).ravel(), np.tile(np.arange(12), 120)
    matrix = scipy.sparse.csr_array((cells, columns, 24 * np.arange(61))).asformat(layout)
    assert matrix.nnz == 2 * half.size
    before = matrix.data.copy()
    assert_read_as(matrix, half if dtype is bool else 2.0 * half)
    assert np.array_equal(matrix.data, before)


def test_a_stored_nan_is_a_gap_and_an_absent_cell_is_zero():
    gappy = with_gaps(COUNTS, 0.1)
    tables = gappy, scipy.sparse.csr_array(gappy)
    assert np.array_equal(*(matrix_of(table, nan_policy="pairwise") for table in tables))


@pytest.fixture(params=[np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def cells(request):
    data = pytest.importorskip("anndata").AnnData(request.param(COUNTS.astype(np.float32)))
    data.var_names = GENES
    return data


@pytest.mark.parametrize("backed", [False, True])
def test_anndata_and_its_views(cells, backed, tmp_path):
    if backed:
        cells.write_h5ad(tmp_path / "cells.h5ad")
        cells = pytest.importorskip("anndata").read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert_read_as(cells, COUNTS)
    assert_read_as(cells[WEIGHTS > 0], COUNTS[WEIGHTS > 0])
    assert_read_as(cells[:, GENES[3:9]], COUNTS[:, 3:9])
    assert list(estimate(cells[:, 3:9], 0.2).to_frame().columns) == GENES[3:9]


def test_anndatas_raw_counts_and_its_faults(cells):
    cells.raw = cells
    assert_read_as(cells.raw, COUNTS)
    weights = cells.obs.assign(weight=1.0)["weight"]
    with pytest.raises(ValueError, match="rows in another order"):
        estimate(cells, sample_weight=weights[::-1])
    with pytest.warns(UserWarning, match="constant in column 'gene 0'"):
        estimate(cells[COUNTS[:, 0] == 0], 0.2)
    cells.X = None
    with pytest.raises(ValueError, match=r"without \.X"):
        estimate(cells)


def copies_made(table, weights=None):
    """The peak memory of reading, in units of the buffer that is read into."""
    tracemalloc.start()
    try:
        size = read_table(table, weights, "pairwise").values.nbytes
        return tracemalloc.get_traced_memory()[1] / size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "hold",
    [
        np.asarray,
        np.ma.masked_invalid,
        lambda X: pytest.importorskip("pandas").DataFrame(X),
        lambda X: pytest.importorskip("pandas").DataFrame(X.astype(np.float32)),
        lambda X: scipy.sparse.csr_array(np.where(X > 2, X, 0)),
    ],
)
@pytest.mark.parametrize("weights", [None, np.arange(5000) % 50])
def test_reading_makes_one_copy(hold, weights):
    table = with_gaps(np.random.default_rng(0).normal(size=(5000, 100)), 0.1)
    assert copies_made(hold(table), weights) < 1.3


def test_real_counts_are_read_whole():
    assert copies_made(scipy.sparse.load_npz(data_file("pbmc_counts.npz"))) < 1.2
