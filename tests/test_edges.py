"""`edges`, against a brute-force twin and against the truth."""

import re
import tracemalloc

import numpy as np
import pytest
import scipy.signal
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import robhuber
from bench import edges as study
from robhuber import datasets, edges
from robhuber._edges import discovery, reading
from robhuber._noise import tails, tiles
from tests.helpers import real_data, with_gaps

pd = pytest.importorskip("pandas")

X = datasets.block_sample(60, 90, 10, 0.5, df=np.inf)
FIELDS = ("rows", "cols", "correlation", "p_value", "q_value")


def as_matrix(found, name):
    out = np.full((found.n_columns,) * 2, np.nan)
    out[found.rows, found.cols] = out[found.cols, found.rows] = getattr(found, name)
    return out


def naive_p_values(table, design):
    """Student's test on clipped normal scores, pair by pair."""
    n, d = table.shape

    def rest(x):
        return x - design @ np.linalg.lstsq(design, x)[0]

    ranks = scipy.stats.rankdata(rest(table), axis=0)
    scores = rest(np.clip(scipy.stats.norm.ppf((ranks - 0.5) / n), -2, 2))
    out, freedom = np.full((d, d), np.nan), n - design.shape[1] - 1
    for k, l in zip(*np.triu_indices(d, 1), strict=True):
        r = np.corrcoef(scores[:, k], scores[:, l])[0, 1]
        t = abs(r) * np.sqrt(freedom / (1 - r * r))
        out[k, l] = out[l, k] = 2 * scipy.stats.t.sf(t, freedom)
    return out


@pytest.mark.parametrize("covariates", [0, 6])
def test_light_tails_get_students_test(covariates):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(60), rng.standard_normal((60, covariates))])
    table = rng.uniform(size=(60, 40)) + 0.7 * np.repeat(rng.uniform(size=(60, 10)), 4, axis=1)
    found = edges(table, 1.0, covariates=design, independent_rows=True)
    assert len(found) == 40 * 39 // 2
    expected = naive_p_values(table, design)
    ratios = np.log(found.p_value) / np.log(expected[found.rows, found.cols] * 1.001)
    # By chance a few pairs are crowded enough to be believed, which only ever costs power.
    assert np.mean(np.abs(ratios - 1) < 0.03) > 0.96
    assert (found.p_value > 0.98 * expected[found.rows, found.cols]).all()


@pytest.mark.parametrize(("freedom", "error"), [(1, 0.25), (3, 0.02), (10, 1e-3), (1e5, 1e-8)])
def test_the_closed_form_of_students_tail(freedom, error):
    sizes = np.linspace(0, min(0.9999, 30 / freedom**0.5), 200)
    expected = 2 * scipy.stats.t.sf(sizes * np.sqrt(freedom / (1 - sizes**2)), freedom)
    assert_allclose([tails._student(r, float(freedom)) for r in sizes], expected, rtol=error)


@pytest.mark.parametrize("kind", ["plain", "gaps", "weights", "autocorrelated", "counts"])
@pytest.mark.parametrize("fdr", [0.01, 0.2])
def test_the_edges_are_benjamini_and_hochbergs_among_all_pairs(kind, fdr, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 32)
    table = {
        "gaps": with_gaps(X, 0.3),
        "autocorrelated": scipy.signal.lfilter([1], [1, -0.4], X, axis=0),
        "counts": np.floor(np.exp(X - 0.5)),
    }.get(kind, X)
    weights = np.linspace(0.2, 1, 60) if kind == "weights" else None
    options = {"nan_policy": "pairwise", "sample_weight": weights}
    every, found = edges(table, 1.0, **options), edges(table, fdr, **options)
    assert len(set(zip(every.rows, every.cols, strict=True))) == len(every) == 90 * 89 // 2
    q_values = scipy.stats.false_discovery_control(every.p_value)
    assert_allclose(every.q_value, q_values, rtol=1e-12)
    assert 0 < len(found) < 1000
    for name in FIELDS:
        assert_array_equal(getattr(found, name), getattr(every, name)[q_values <= fdr])
    monkeypatch.setattr(discovery, "_MOST_HELD", 10)  # which takes a second pass
    strong = edges(table, fdr, min_correlation=0.55, **options)
    for name in FIELDS:
        assert_array_equal(
            getattr(strong, name), getattr(found, name)[abs(found.correlation) >= 0.55]
        )


@pytest.mark.parametrize("name", study.CASES)
def test_the_false_share_is_as_stated(name):
    false, power, their_false, their_power = study.measure(name, range(100, 103))
    assert false < 0.07
    # A test that is wrong a quarter of the time can have any power.
    assert power > (0.95 * their_power if their_false < 0.25 else 0.45)


@pytest.mark.parametrize("law", datasets.LAWS)
def test_few_columns_of_noise_seldom_have_an_edge(law):
    tables = (datasets.sample(np.eye(4), 40, law, 3, seed) for seed in range(200))
    assert np.mean([len(edges(table)) > 0 for table in tables]) < 0.09


def test_evening_out_the_rows_spares_strong_factors():
    """Two blocks of 100: were each row divided by its plain size, the links would shrink."""
    truth, powers = datasets.blocks(200, 100, 0.35), {}
    for law in ("gaussian", "t"):
        powers[law] = sum(len(edges(datasets.sample(truth, 60, law, 3, s))) for s in range(10))
    assert powers["t"] > 0.8 * powers["gaussian"]


def test_a_long_skewed_table_of_few_columns_has_no_false_edge():
    table = datasets.sample(datasets.blocks(20, 5), 50_000, "lognormal")
    assert len(edges(table, 0.001)) == 4 * 10


def test_noise_less_its_batch_means_has_no_edge():
    rng, batch = np.random.default_rng(0), np.arange(96) % 12
    table = rng.standard_normal((96, 1000)) + rng.normal(0, 100, (12, 1000))[batch]
    found = edges(table, covariates=batch.astype(str))
    assert len(found) == 0
    assert abs(found.effective_rows - 84) < 1
    assert found.to_frame().shape == (0, 5)
    assert found.adjacency().nnz == 0
    assert (found.modules() == -1).all()


def test_two_rare_counts_that_meet_once_are_no_edge():
    table = np.random.default_rng(0).poisson(0.002, (1000, 400))
    table[5, :2] = 1
    assert len(edges(table)) == 0


@pytest.mark.parametrize("law", ["gaussian", "t", "contaminated"])
@pytest.mark.parametrize("correlation", [0.5, 0.95])
def test_the_correlations_are_not_shrunk(law, correlation):
    signs = np.resize([1, -1], 200)
    found = edges(datasets.sample(datasets.blocks(200, 10, correlation), 300, law, 3) * signs)
    sizes = found.correlation * signs[found.rows] * signs[found.cols]
    assert abs(sizes[found.rows // 10 == found.cols // 10].mean() - correlation) < 0.015


def test_units_and_the_order_of_columns_change_nothing():
    table, order = datasets.block_sample(60, 90, df=3), np.random.default_rng(0).permutation(90)
    found, moved = edges(table), edges(((table + 50) * np.geomspace(1e-9, 1e9, 90))[:, order])
    for name in FIELDS[2:]:
        assert_allclose(as_matrix(moved, name), as_matrix(found, name)[order][:, order], rtol=2e-3)
    assert_array_equal(moved.modules(), found.modules()[order])


def test_independent_rows_may_come_in_any_order():
    rng = np.random.default_rng(0)
    table = X + np.repeat(rng.standard_normal((6, 90)), 10, axis=0)
    with pytest.warns(UserWarning, match="independent_rows=True"):
        assert "independent_rows=True" in repr(edges(table))
    assert edges(table, independent_rows=False).dependence > 2
    first, second = (edges(t, independent_rows=True) for t in (table, rng.permutation(table)))
    assert_allclose(first.p_value, second.p_value, rtol=2e-3)
    assert first.dependence == 1


def test_rows_of_weight_zero_and_constant_columns_take_no_part():
    table = np.vstack([np.column_stack([X, np.ones(60)]), np.full((3, 91), np.nan)])
    found, expected = edges(table, sample_weight=np.arange(63) < 60), edges(X)
    for name in FIELDS:
        assert_allclose(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("shape", [(2, 1), (50, 1), (2, 5), (3, 2), (4, 300)])
def test_tables_too_small_to_show_anything(shape):
    assert len(edges(np.random.default_rng(0).standard_normal(shape), 1e-9)) == 0


def test_copies_are_found():
    found = edges(np.column_stack([X[:, ::10], -2 * X[:, 0]]), 0.001)
    assert (found.rows.tolist(), found.cols.tolist()) == ([0], [9])
    assert_allclose(found.correlation, -1)
    assert 0 < found.p_value[0] < 1e-100


def test_the_factors_can_be_counted():
    table, _ = study.with_factors(0, False)
    assert len(edges(table, factors="auto")) == len(edges(table, factors=3)) < len(edges(table)) / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fdr": 0}, "fdr must be"),
        ({"fdr": 5}, "fdr must be at most 1"),
        ({"min_correlation": -0.5}, "min_correlation must be"),
        ({"factors": 58}, "factors must be at most 57"),
        ({"factors": "all"}, "factors"),
        ({"covariates": np.ones(59)}, "one row for each"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        edges(X, **options)


@pytest.mark.parametrize("given", [0.0, 0.3])
def test_too_many_edges_are_refused_with_the_remedy(given, monkeypatch):
    monkeypatch.setattr(discovery, "MOST_EDGES", 100)
    with pytest.raises(MemoryError, match="no more than 100 can be held") as refusal:
        edges(X, min_correlation=given)
    least, count = re.search(
        r"min_correlation=([\d.]+), which leaves (\d+)", str(refusal.value)
    ).groups()
    assert len(edges(X, min_correlation=float(least))) == int(count) <= 100
    with pytest.raises(MemoryError):
        edges(X, min_correlation=float(least) - 0.001)


def test_memory_does_not_grow_with_the_pairs():
    table = datasets.block_sample(30, 8000, correlation=0.9)
    edges(X).modules()
    tracemalloc.start()
    edges(table).modules()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 8000**2


def test_the_table_the_matrix_and_the_labels():
    frame = pd.DataFrame(X).add_prefix("gene ")
    found = edges(frame)
    table, matrix = found.to_frame(), found.adjacency()
    assert list(table) == ["source", "target", *FIELDS[2:]]
    assert list(table.source) == [f"gene {k}" for k in found.rows]
    assert_array_equal(table.q_value, found.q_value)
    assert (found.rows < found.cols).all()
    assert_array_equal(matrix.toarray(), np.nan_to_num(as_matrix(found, "correlation")))
    assert matrix.indices.dtype == matrix.indptr.dtype == np.int32
    assert found.modules().index.equals(frame.columns)
    assert_array_equal(edges(X).to_frame().target, found.cols)
    polars = pytest.importorskip("polars")
    assert edges(polars.DataFrame(X, list(frame))).to_frame().equals(table)


def test_modules_can_mark_a_heat_map():
    pytest.importorskip("matplotlib").use("Agg")
    frame = pd.DataFrame(X).add_prefix("gene ")
    assert robhuber.plot.matrix(robhuber.estimate(frame, 0.3), groups=edges(frame).modules())


@pytest.mark.parametrize(("size", "count"), [(10, 300), (150, 6), (40, 1)])
def test_modules_are_the_blocks(size, count):
    rng, d = np.random.default_rng(0), size * count
    table = datasets.block_sample(120, d, size, 0.5) * rng.choice([-1, 1], d)
    found = edges(np.column_stack([table, rng.standard_normal((120, 200))])).modules()
    blocks = found[:d].reshape(count, size)
    assert (blocks == blocks[:, :1]).all()
    assert sorted(blocks[:, 0]) == list(range(count))
    assert np.mean(found[d:] == -1) > 0.9
    assert (np.diff(np.bincount(found[found >= 0])) <= 0).all()


def test_small_modules_on_request():
    found = edges(datasets.block_sample(200, 20, 2), 0.001)
    assert (found.modules() == -1).all()
    assert np.bincount(found.modules(min_size=2)).tolist() == [2] * 10


def test_a_real_network_is_not_one_blob():
    found = edges(real_data("srbct")["X"], independent_rows=True)
    modules = found.modules()
    sizes = np.bincount(modules[modules >= 0])
    assert sizes.size >= 8
    assert sizes.max() < 2308 / 4 < sizes.sum() / 3
    assert found.modules(resolution=4).max() > modules.max()


def test_progress_is_reported():
    seen = []
    edges(X, progress=seen.append)
    assert seen


def test_signed_modules_part_opposed_columns():
    signs = np.resize([1, -1], 60)
    found = edges(datasets.block_sample(300, 60, 20) * signs)
    assert found.modules().max() == 2
    modules = found.modules(signed=True).reshape(3, 10, 2)
    assert (modules == modules[:, :1]).all()
    assert sorted(modules[:, 0].ravel()) == list(range(6))


def test_module_scores_are_the_first_principal_components():
    signs = np.resize([1, 1, -1], 60)
    table = datasets.block_sample(300, 60, 20, df=np.inf) * signs * np.geomspace(1e-3, 1e3, 60)
    found = edges(table)
    modules, scores = found.modules(), found.module_scores(table)
    assert_allclose([scores.mean(axis=0), scores.std(axis=0)], [[0] * 3, [1] * 3], atol=1e-12)
    for module, score in enumerate(scores.T):
        members = scipy.stats.zscore(table[:, modules == module])
        first = np.linalg.svd(members, full_matrices=False)[0][:, 0]
        assert abs(np.corrcoef(score, first)[0, 1]) > 0.9999
        assert np.median(score @ members) > 0
    table[5, 0], table[6, 1] = 1e9, np.nan
    assert np.abs(found.module_scores(table) - scores).max() < 0.6
    assert found.module_scores(table, found.modules(signed=True)).shape == (300, 6)
    assert found.module_scores(table, np.full(60, -1)).shape == (300, 0)


def test_module_scores_keep_labels_and_refuse_other_columns():
    frame = pd.DataFrame(X, index=np.arange(60) * 3).add_prefix("gene ")
    found = edges(frame)
    assert found.module_scores(frame).index.equals(frame.index)
    for table, message in ((frame.iloc[:, ::-1], "same order"), (X[:, 1:], "90 columns")):
        with pytest.raises(ValueError, match=message):
            found.module_scores(table)
    with pytest.raises(ValueError, match="another order"):
        found.module_scores(frame, found.modules()[::-1])


def test_the_refusal_of_a_sparse_table_states_the_peak_and_names_depth(monkeypatch):
    table = scipy.sparse.csr_array(
        np.random.default_rng(0).negative_binomial(0.1, 0.2, (6000, 1500))
    )
    edges(table[:200, :50])
    tracemalloc.start()
    edges(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    asked = []
    monkeypatch.setattr(reading, "require", lambda size, *_: asked.append(size))
    edges(table[:, :3])
    assert 0.8 * peak < asked[0] * 500 < 1.6 * peak
    monkeypatch.undo()
    with pytest.raises(MemoryError, match=r"needs about \d+\.\d GB.*depth="):
        edges(scipy.sparse.csr_array((10**6, 10**5)))


def test_spikes_that_are_dropped_link_no_columns():
    X = datasets.block_sample(300, 60, df=np.inf)
    X[::10] += 6 * np.resize([1, -1], (30, 1))
    kept, dropped = (edges(X, outliers=choice) for choice in ("keep", "drop"))
    assert np.mean(kept.rows // 10 != kept.cols // 10) > 0.3
    assert np.mean(dropped.rows // 10 != dropped.cols // 10) < 0.1
    assert len(dropped) >= 270
    assert len(robhuber.differences(X, X[1::2], outliers="drop")) == 0


def test_a_code_for_a_gap_makes_no_edge():
    X = np.random.default_rng(0).standard_normal((500, 10))
    X[::8, :2] = -999
    with pytest.warns(UserWarning, match="code for a gap"):
        assert len(edges(X, fdr=0.01)) == 0
    assert len(edges(X, fdr=0.01, outliers="keep")) == 1
    with pytest.raises(ValueError, match="outliers must be"):
        edges(X, outliers="remove")
