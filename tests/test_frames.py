import numpy as np
import pytest

from robhuber import datasets, estimate, load
from tests.helpers import assert_valid, data_file, with_gaps

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

NAMES = ["z", "b", "<i>", "$a$", "m"]
X = datasets.banded_t(40, 5)[0]


@pytest.fixture(params=["pandas", "polars"])
def frame(request):
    if request.param == "pandas":
        return lambda values: pd.DataFrame(values, columns=NAMES)
    return lambda values: pl.DataFrame(values, NAMES, orient="row", nan_to_null=True)


def test_labels_and_their_order_are_kept(frame):
    table = estimate(frame(X)).to_frame()
    assert list(table.index) == list(table.columns) == NAMES
    assert np.array_equal(table.to_numpy(), estimate(X).covariance)


def test_errors_and_warnings_use_the_labels(frame):
    with pytest.raises(ValueError, match="column 'b'"):
        estimate(frame(np.where(np.arange(5) == 1, np.nan, X)))
    with pytest.warns(UserWarning, match="constant in column 'm'"):
        estimate(frame(np.where(np.arange(5) == 4, 0.0, X)))


def test_every_kind_of_gap_is_the_same(frame):
    gappy = with_gaps(X, 0.1)
    expected = estimate(gappy, nan_policy="pairwise").covariance
    nullable = pd.DataFrame(gappy).astype("Float64")
    masked = np.ma.masked_array(np.nan_to_num(gappy, nan=np.inf), np.isnan(gappy))
    for table in (frame(gappy), nullable, nullable.astype(object), masked):
        assert np.array_equal(estimate(table, nan_policy="pairwise").covariance, expected)


@pytest.mark.parametrize(
    "column",
    [
        ["1.5"] * 40,
        pd.date_range("2020", periods=40),
        pd.date_range("2020", periods=40, tz="UTC"),
        pd.period_range("2020", periods=40, freq="M"),
        pd.to_timedelta(range(40)),
        pd.Categorical(range(40)),
        np.ones(40, complex),
    ],
)
def test_pandas_columns_that_are_not_numbers_are_named(column):
    with pytest.raises(TypeError, match="column 'odd'"):
        estimate(pd.DataFrame(X).assign(odd=column))


@pytest.mark.parametrize("dtype", [pl.String, pl.Date])
def test_polars_columns_that_are_not_numbers_are_named(dtype):
    with pytest.raises(TypeError, match="column 'odd'"):
        estimate(pl.DataFrame(X).with_columns(odd=pl.Series(range(40)).cast(dtype)))


def test_mixed_dtypes_and_repeated_or_nested_labels():
    values = np.column_stack([X[:, 0], (9 * X[:, 1]).round(), X[:, 2] > 0])
    table = pd.DataFrame(values).astype({1: "Int16", 2: bool})
    table.columns = pd.MultiIndex.from_tuples([("a", 1), ("a", 1), ("b", 2)], names=["x", "y"])
    result = estimate(table).to_frame()
    pd.testing.assert_index_equal(result.columns, table.columns)
    assert np.array_equal(result, estimate(values).covariance)


def test_a_labelled_parameter_in_another_order_is_refused():
    table = pd.DataFrame(X, columns=NAMES)
    fit = estimate(table)
    for name, value in [
        ("lam", fit.to_frame().abs().iloc[::-1, ::-1]),
        ("tau", pd.Series(0.01, NAMES[::-1])),
        ("sample_weight", pd.Series(1.0, table.index[::-1])),
    ]:
        with pytest.raises(ValueError, match=f"{name} lists .* another order"):
            estimate(table, **{name: value})
    with pytest.raises(ValueError, match="another order"):
        fit.solve(pd.Series(1.0, NAMES[::-1]))


def late_starters():
    prices = pd.read_csv(data_file("stock_prices.csv"), index_col="date")
    return prices.pct_change(fill_method=None)


def industries():
    path = data_file("49_Industry_Portfolios.CSV")
    return pd.read_csv(path, skiprows=11, nrows=1074, index_col=0, na_values=[-99.99])


@pytest.mark.parametrize("factors", [0, "auto", 2])
@pytest.mark.parametrize("read", [late_starters, industries])
def test_real_tables_with_gaps_fit_whole(read, factors):
    returns = read()
    fit = estimate(returns, nan_policy="pairwise", factors=factors)
    assert_valid(fit)
    assert list(fit.to_frame().columns) == list(returns.columns)
    assert 0.85 < np.median(fit.covariance.diagonal() / returns.var()) < 1.1
    assert np.abs(fit.correlation - returns.corr().to_numpy()).mean() < 0.06


def test_a_missing_label_matches_only_itself():
    table = pd.DataFrame(X, columns=pd.Index(["a", None, "c", "d", "e"], dtype="string"))
    fit = estimate(table)
    assert np.array_equal(fit.mahalanobis(table), fit.mahalanobis(X))
    with pytest.raises(ValueError, match="same order"):
        fit.mahalanobis(table.iloc[:, ::-1])


DAYS = pd.date_range("2020", periods=41)
TABLE = pd.DataFrame(X, DAYS[1:], NAMES)
OTHERS = [*NAMES[:4], "other"]


def as_xarray(value):
    return pytest.importorskip("xarray").DataArray(value)


@pytest.mark.parametrize("hold", [lambda value: value, as_xarray], ids=["pandas", "xarray"])
@pytest.mark.parametrize(
    "name, value",
    [
        ("sample_weight", pd.Series(1.0, DAYS[:-1])),
        ("sample_weight", pd.Series(1.0, DAYS[1:] + pd.Timedelta(1, "h"))),
        ("covariates", pd.Series(X[:, 0] ** 2, DAYS[:-1])),
        ("factors", pd.DataFrame(X[:, :2] ** 2, [f"r{k}" for k in range(40)])),
        ("tau", pd.Series(0.01, OTHERS)),
        ("tau", pd.Series(0.01, range(5))),
        ("lam", pd.DataFrame(0.1, NAMES, OTHERS)),
        ("alpha", pd.DataFrame(2.0, OTHERS, NAMES)),
        ("support", pd.DataFrame(True, OTHERS, OTHERS)),
        ("init", pd.DataFrame(np.eye(5), OTHERS, OTHERS)),
    ],
)
def test_an_argument_with_other_labels_is_refused(name, value, hold):
    with pytest.raises(ValueError, match=f"{name} has other (row|column) labels than X"):
        estimate(hold(TABLE), **{"lam": 0.1, name: hold(value)})
    assert estimate(hold(TABLE), **{"lam": 0.1, name: value.to_numpy()}).converged


def test_other_labels_are_refused_in_operands_masks_and_fits():
    fit, v = estimate(TABLE, 0.1), pd.Series(1.0, OTHERS)
    for call in (
        lambda: fit.solve(v),
        lambda: fit.solve(as_xarray(v)),
        lambda: fit.subset(v > 0),
        lambda: fit.__rmatmul__(pl.DataFrame(X, OTHERS)),
        lambda: estimate(TABLE, pl.DataFrame(np.ones((5, 5)), OTHERS)),
        lambda: estimate(TABLE.set_axis(OTHERS, axis=1), 0.1, init=fit),
    ):
        with pytest.raises(ValueError, match="has other column labels"):
            call()
    # The second axis of a right-hand side is the caller's own, even if it is as long.
    assert np.array_equal(fit.solve(pd.DataFrame(np.eye(5), NAMES, OTHERS)), fit.solve(np.eye(5)))


def test_a_default_index_is_no_label_unless_the_other_side_counts_too():
    weights = pd.Series(np.linspace(1, 2, 40))
    expected = estimate(X, 0.1, sample_weight=weights.to_numpy())
    assert np.array_equal(estimate(TABLE, 0.1, sample_weight=weights), expected)
    for index in (pd.RangeIndex(1, 41), np.arange(100, 140), np.delete(np.arange(41), 7)):
        with pytest.raises(ValueError, match="other row labels"):
            estimate(TABLE.set_axis(index), sample_weight=weights)


def test_an_arrow_table_keeps_its_labels_and_its_gaps():
    pa = pytest.importorskip("pyarrow")
    gappy = pd.DataFrame(with_gaps(X, 0.1), np.arange(40) ** 2, NAMES)
    expected = estimate(gappy, 0.1, nan_policy="pairwise")
    table = pa.Table.from_pandas(gappy)  # NaN becomes null, and the index one more column
    for held in (table, table.to_batches()[0], pa.concat_tables([table[:9], table[9:]])):
        fit = estimate(held, 0.1, nan_policy="pairwise")
        pd.testing.assert_frame_equal(fit.to_frame(), expected.to_frame(), check_exact=True)
    assert np.array_equal(fit.impute(table).to_pandas()[NAMES], expected.impute(gappy))
    assert np.array_equal(fit.mahalanobis(table), expected.mahalanobis(gappy))
    with pytest.raises(ValueError, match="same order"):
        fit.mahalanobis(table.select(NAMES[::-1]))
    for odd in (pa.array(["1"] * 40), pa.array(range(40)).dictionary_encode()):
        for held in (
            table.append_column("odd", odd),
            gappy.assign(odd=pd.arrays.ArrowExtensionArray(odd)),
        ):
            with pytest.raises(TypeError, match="column 'odd'"):
                estimate(held)


def test_an_xarray_keeps_its_labels():
    cells = as_xarray(TABLE.rename_axis(index="day", columns="asset"))
    fit, twin = estimate(cells, 0.1), estimate(TABLE, 0.1)
    assert list(fit.labels) == NAMES
    assert np.array_equal(fit, twin)
    assert np.array_equal(fit.mahalanobis(cells).sel(day=DAYS[3]), twin.mahalanobis(TABLE)[DAYS[3]])
    assert fit.cell_scores(cells).sel(asset="b").equals(cells.copy(data=twin.cell_scores(X))[:, 1])
    assert np.array_equal((fit @ cells[0]).sel(asset="m"), (twin @ X[0])[4])
    with pytest.raises(ValueError, match="same order"):
        fit.impute(cells[:, ::-1])


def test_dask_keeps_masks_and_labels():
    masked = np.ma.masked_greater(X, 1.5)
    lazy = pytest.importorskip("dask.array").from_array(masked, chunks=(15, 2), asarray=False)
    expected = estimate(masked, 0.1, nan_policy="pairwise")
    assert np.array_equal(estimate(lazy, 0.1, nan_policy="pairwise"), expected)
    for arguments in ({"X": lazy}, {"sample_weight": lazy[:, 0] ** 2}, {"covariates": lazy[:, 0]}):
        with pytest.raises(ValueError, match=r"masked|missing"):
            estimate(**{"X": X} | arguments)
    frame = pytest.importorskip("dask.dataframe").from_pandas(TABLE, npartitions=2)
    assert estimate(frame, 0.1).to_frame().equals(estimate(TABLE, 0.1).to_frame())


BATCH = np.tile([10, 50, 20, 7], 10)


def arrow_codes():
    return pytest.importorskip("pyarrow").array(BATCH).dictionary_encode()


@pytest.mark.parametrize(
    "hold",
    [
        lambda: pd.CategoricalIndex(BATCH),
        lambda: pd.Categorical(BATCH),
        lambda: pd.MultiIndex.from_arrays([pd.Categorical(BATCH)]),
        lambda: pd.array(BATCH.astype(str), "string"),
        arrow_codes,
        lambda: pytest.importorskip("pyarrow").chunked_array([arrow_codes()]),
        lambda: pytest.importorskip("pyarrow").table({"batch": arrow_codes()}),
        lambda: pd.Series(pd.arrays.ArrowExtensionArray(arrow_codes())),
        lambda: as_xarray(pd.Series(pd.Categorical(BATCH))),
        lambda: as_xarray(pd.Series(BATCH.astype(str))).to_dataset(name="batch"),
    ],
)
def test_categories_stay_categories_in_any_container_and_in_a_file(hold, tmp_path):
    shifted = X + 20 * (BATCH == 20)[:, None]
    expected = estimate(shifted, 0.1, covariates=BATCH.astype(str))
    fit = estimate(shifted, 0.1, covariates=hold())
    assert np.array_equal(fit, expected)
    fit.save(tmp_path / "fit")
    assert np.array_equal(estimate(shifted, **load(tmp_path / "fit").params), expected)
