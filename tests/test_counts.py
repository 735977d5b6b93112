"""`edges` on counts, against a dense twin, against the truth, and from every kind of storage."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from bench import counts as study
from bench import nulls
from robhuber import differences, edges
from robhuber._edges import count_sums, strata
from robhuber._input import counts as reader
from robhuber._noise import tiles
from tests.helpers import data_file, real_data

new = np.random.default_rng
RATES = study.log_normal(nulls.blocks(new(0), 600, 40, 0.6))
X, DEPTH = study.poisson_counts(RATES, new(1), 0.3, 10)
KIND = np.resize(list("aab"), 600)
FIELDS = ("rows", "cols", "correlation", "p_value", "q_value")


def assert_same(found, expected):
    assert len(expected) > 100
    for name in FIELDS:
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=2e-3, atol=1e-300)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(reader, "_CHUNK_ROWS", 170)


def naive_rates(table, depth, amount):
    """In one stratum: least squares of count / sqrt(depth), less the Poisson variance."""
    root = np.sqrt(depth)[:, None]
    design = root * np.vander(amount, 5)
    hat = design @ np.linalg.pinv(design)
    rest = table / root - hat @ (table / root)
    cov = rest.T @ rest - np.diag((1 - hat.diagonal()) @ (table / root**2))
    return cov / np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))


def test_the_correlations_are_the_dense_moments(monkeypatch):
    monkeypatch.setattr(strata, "_MOST_RANGES", 1)
    amount = new(2).standard_normal(600)
    found = edges(scipy.sparse.csr_array(X), 1.0, depth=DEPTH, covariates=amount)
    assert len(found) == 40 * 39 // 2
    expected = np.clip(naive_rates(X, DEPTH, amount), -1, 1)[found.rows, found.cols]
    assert_allclose(found.correlation, expected, atol=1e-9)


def test_the_sums_over_strata_are_the_dense_ones():
    layers = strata.Strata.of(DEPTH, (KIND == "a")[None] * 1.0)
    count, counts = layers.group.size, reader.Counts(X)
    assert count == 12
    columns = counts.fold(count_sums.ColumnJob((count, 1, 40)), None, layers.per_row)
    weights = new(2).uniform(1, 2, (count, 40))
    at_zero = new(3).random((count, 40))
    job = count_sums.PairJob(np.arange(40), columns.coefficients, weights, at_zero)
    sums, g = counts.fold(job, None, layers.per_row), layers.of_row
    rates = np.array([X[g == each].sum(axis=0) / DEPTH[g == each].sum() for each in range(count)])
    rest = (X - DEPTH[:, None] * rates[g]) / np.sqrt(DEPTH)[:, None]
    cells = X / np.sqrt(DEPTH)[:, None] * weights[g]
    excesses = (rest**2 - at_zero[g]) * weights[g] ** 2 * (X > 0)
    for found, table in zip(sums.products.T, (cells, excesses), strict=True):
        assert_allclose(found, np.tril(table.T @ table, -1)[np.tril_indices(40)], atol=1e-6)
    for found, table in zip(sums[1:], (excesses, rest**3, rest**4), strict=True):
        assert_allclose(found, [table[g == each].sum(axis=0) for each in range(count)], atol=1e-6)


@pytest.mark.parametrize("depth", [DEPTH, True])
def test_the_edges_are_benjamini_and_hochbergs_among_all_pairs(depth, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 16)
    every, found = (edges(X, fdr, depth=depth, covariates=KIND) for fdr in (1.0, 0.05))
    is_edge = scipy.stats.false_discovery_control(every.p_value) <= 0.05
    assert 100 < len(found) < 250
    for name in FIELDS:
        assert_array_equal(getattr(found, name), getattr(every, name)[is_edge])


@pytest.mark.parametrize("name", study.CASES)
def test_the_error_rate_holds_and_the_rates_correlation_is_found(name):
    any_edge, false, power, error = study.measure(name, draws=2)[:4]
    assert any_edge < 1
    assert false < 0.07
    assert power > 0.2 if "0.005" in name else power > 0.8 and abs(error) < 0.05


def test_cells_that_are_noisier_in_every_gene_link_none():
    spread = np.where(new(0).random((3000, 1)) < 0.1, 1.0, 0.1)
    rates = study.log_normal(new(1).standard_normal((3000, 100)), spread)
    table, depth = study.poisson_counts(rates, new(2), 5, 20)
    assert len(edges(table, depth=depth)) <= 1


def test_markers_of_a_small_cell_type_are_not_linked():
    kind = np.arange(3000) < 100
    table = new(0).poisson(np.where(kind[:, None], 3.0, 0.01) * new(1).gamma(2, size=(3000, 100)))
    assert len(edges(table, depth=np.ones(3000), covariates=kind)) <= 2
    assert len(edges(table, depth=np.ones(3000))) > 4000


def test_real_depths_and_cell_types_link_nothing():
    real, kind = scipy.sparse.load_npz(data_file("pbmc_counts.npz")), real_data("pbmc_counts_meta")
    totals, kind = np.ravel(real.sum(axis=1)) * 1.0, kind["labels"]
    table = real.tocsr()[:, np.argsort(-np.ravel(real.sum(axis=0)))[:500]].toarray()
    for rows in (kind == name for name in np.unique(kind)):
        means = np.outer(totals[rows], table[rows].sum(axis=0) / totals[rows].sum())
        table[rows] = new(rows.sum()).poisson(means)
    assert len(edges(table, depth=totals, covariates=kind)) <= 2


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_any_sparse_matrix_gives_the_same_and_is_left_alone(layout, dtype):
    table = np.minimum(X, 255)
    given = scipy.sparse.csr_matrix(table.astype(dtype)).asformat(layout)
    assert_same(edges(given, depth=DEPTH), edges(table, depth=DEPTH))
    assert_array_equal(given.toarray(), table)


def test_repeated_and_unsorted_entries_add_up():
    n, d = X.shape
    halves = np.hstack([X // 2, X - X // 2])[:, ::-1].ravel()
    columns = np.tile(np.arange(d)[::-1], 2 * n)
    given = scipy.sparse.csr_array((halves, columns.copy(), np.arange(n + 1) * 2 * d), (n, d))
    assert_same(edges(given, depth=DEPTH), edges(X, depth=DEPTH))
    assert_array_equal(given.indices, columns)


def test_the_units_of_depth_and_empty_columns_change_nothing():
    expected = edges(X, depth=True)
    assert_same(edges(X, depth=X.sum(axis=1, keepdims=True) * 1e-9), expected)
    found = edges(np.hstack([np.zeros((600, 2)), X]), depth=True)
    found.rows, found.cols = found.rows - 2, found.cols - 2
    assert_same(found, expected)


@pytest.mark.parametrize("storage", ["memory", "backed", "lazy"])
@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, np.asarray])
def test_anndata(storage, form, tmp_path):
    anndata = pytest.importorskip("anndata")
    data = anndata.AnnData(form(X.astype(np.float32)), obs={"kind": KIND, "depth": DEPTH})
    data.var_names = [f"gene {k}" for k in range(40)]
    data.write(tmp_path / "cells.h5ad")
    if storage == "backed":
        data = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    elif storage == "lazy":
        pytest.importorskip("xarray")
        data = anndata.experimental.read_lazy(tmp_path / "cells.h5ad")
    found = edges(data, depth=data.obs["depth"], covariates=data.obs["kind"])
    expected = edges(X, depth=DEPTH, covariates=KIND)
    assert_same(found, expected)
    assert_same(edges(data, depth=DEPTH, covariates=data.obs[["kind"]]), expected)
    assert found.to_frame().source[0].startswith("gene")
    scores = found.module_scores(data, depth=data.obs["depth"])
    assert_allclose(scores, expected.module_scores(X, depth=DEPTH), atol=1e-6)


def test_a_dask_cluster_sums_the_chunks():
    array, distributed = pytest.importorskip("dask.array"), pytest.importorskip("distributed")
    dense, expected = array.from_array(X, chunks=(130, 25)), edges(X, depth=True, covariates=KIND)
    local = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        with distributed.get_task_stream(client) as stream:
            for table in (dense, dense.map_blocks(scipy.sparse.csr_matrix)):
                assert_same(edges(table, depth=True, covariates=KIND), expected)
        assert sum("added" in str(task["key"]) for task in stream.data) >= 8
        with pytest.raises(ValueError, match="has -1 in row 431, column 0"):
            edges(array.where(np.arange(600)[:, None] == 431, -1, dense), depth=DEPTH)


def test_the_table_is_never_held_dense():
    table = scipy.sparse.random_array((40_000, 500), density=0.01, format="csr", rng=0).ceil()
    edges(X, depth=DEPTH)
    tracemalloc.start()
    edges(table, depth=np.ones(40_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 40_000 * 500


def test_a_column_without_variance_in_its_rate_has_edges_but_no_correlation():
    table = np.column_stack([X, X[:, 6] > np.median(X[:, 6])])
    found = edges(table, depth=np.ones(600))
    assert_array_equal(np.isnan(found.correlation), found.cols == 40)
    assert (found.cols == 40).any()
    assert found.modules()[40] == -1
    assert not np.isnan(edges(table, depth=np.ones(600), min_correlation=0.1).correlation).any()


def test_module_scores_follow_the_rates():
    found = edges(X, depth=DEPTH)
    scores, modules = found.module_scores(X, depth=DEPTH), found.modules()
    assert scores.shape == (600, 4)
    for module, score in enumerate(scores.T):
        assert np.corrcoef(score, RATES[:, modules == module].sum(axis=1))[0, 1] > 0.85


@pytest.mark.parametrize("table", [np.zeros((5, 3)), np.ones((5, 3)), np.eye(2), X[:, :1], X[:3]])
def test_tables_too_small_to_show_anything(table):
    assert len(edges(table, 1e-9, depth=np.ones(len(table)))) == 0


@pytest.mark.parametrize("cell", [-1, 0.5, np.nan, np.inf])
def test_a_cell_that_is_no_count_is_named(cell):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X * 1.0).add_prefix("gene ").rename(index="cell {}".format)
    frame.iloc[431, 7] = cell
    with pytest.raises(ValueError, match=rf"has {cell} in row 431 \('cell 431'\), column 'gene 7'"):
        edges(frame, depth=DEPTH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": DEPTH * (np.arange(600) != 9)}, "is 0 in row 9 of X"),
        ({"depth": np.where(np.arange(600) > 597, np.nan, 1)}, "nan in row 598 of X and in 1 more"),
        ({"depth": DEPTH[1:]}, "each of X's 600 rows"),
        ({"depth": "total"}, "True or a number"),
        ({"depth": True, "factors": 2}, "does not go with depth"),
        ({"depth": True, "sample_weight": DEPTH}, "does not go with depth"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        edges(X, **options)


def test_the_number_of_lanes_changes_nothing(monkeypatch):
    def results():
        halves = {"depth": (DEPTH[:300], DEPTH[300:])}
        found = edges(X, 1.0, depth=DEPTH), edges(X, 1.0), differences(X[:300], X[300:], 1.0)
        return [each.p_value for each in (*found, differences(X[:300], X[300:], 1.0, **halves))]

    expected = results()
    for module in ("_edges.count_sums", "_edges.differences", "_noise.crowding", "_noise.tails"):
        monkeypatch.setattr(f"robhuber.{module}.lane_count", lambda seconds: 3)
    assert_array_equal(results(), expected)
