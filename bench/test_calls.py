"""Every public call at three sizes, and the known cliffs. The guard runs this on two revisions."""

from copy import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import robhuber
from bench import tables
from robhuber import datasets, estimate

SIZES = {"small": (50, 20), "usual": (250, 200), "large": (250, 2000)}
LAM = 0.3


@cache
def data(size):
    return datasets.block_sample(*SIZES[size], df=8, seed=5)


def fixed(X, **options):
    return estimate(X, LAM, **({"standardize": True} | options))


def with_options(**options):
    return lambda X: lambda: fixed(X, **options)


def on_input(make, **options):
    def prepare(X):
        table = make(X)
        return lambda: fixed(table, **options)

    return prepare


def on_fit(call):
    def prepare(X):
        fit = fixed(X)
        return lambda: call(fit)

    return prepare


def on_new_fit(call, make=np.asarray):
    """Time the first use of a fit with factors, which includes its factorisation."""

    def prepare(X):
        fit, rows = fixed(X, factors=3), make(X)
        return lambda: call(copy(fit), rows)

    return prepare


def saved_and_loaded(fit, _):
    with TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit.npz"))
        return robhuber.load(Path(folder, "fit.npz"))


def with_truth(function):
    def prepare(X):
        truth = datasets.blocks(X.shape[1])
        return lambda: function(X, truth, 6.0)

    return prepare


def adapter(host):
    pytest.importorskip(host)
    return getattr(robhuber, host).RobustSparseCovariance(LAM, standardize=True)


def scoring(call):
    def prepare(X):
        model = adapter("sklearn").fit(X)
        return lambda: call(model, X)

    return prepare


def warm_started(X):
    init = fixed(X[1:])
    return lambda: fixed(X, init=init)


def lam_array(X):
    lam = np.full((X.shape[1],) * 2, LAM)
    return lambda: estimate(X, lam, standardize=True)


def gaps(X):
    return np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)


def with_market(X):
    return X + np.random.default_rng(0).standard_t(5, (len(X), 1))


def untuned(make, **options):
    def prepare(X):
        table = make(X)
        return lambda: estimate(table, **options)

    return prepare


def on_edges(call):
    def prepare(X):
        found = robhuber.edges(X)
        return lambda: call(found, X)

    return prepare


def count_edges(X):
    counts = np.random.default_rng(0).poisson(np.exp(X.clip(-3, 3) / 2 + 1))
    return lambda: robhuber.edges(counts, depth=True).q_value


def differences(X):
    other = np.random.default_rng(0).normal(size=X.shape)
    return lambda: robhuber.differences(X, other).q_value


# Each entry takes the data and returns the call to time.
CALLS = {
    "estimate(X)": lambda X: lambda: estimate(X),
    "estimate(X), with a market": untuned(with_market),
    "estimate(X), market and gaps": untuned(lambda X: gaps(with_market(X)), nan_policy="pairwise"),
    "estimate(X), gaps": untuned(gaps, nan_policy="pairwise"),
    "estimate(X), weights": lambda X: lambda: estimate(X, sample_weight=np.linspace(1, 2, len(X))),
    "estimate(X), covariates": lambda X: lambda: estimate(X, covariates=np.arange(len(X)) % 2 > 0),
    "estimate(X), outliers=drop": untuned(with_market, outliers="drop"),
    "estimate(X), half_life=auto": untuned(with_market, half_life="auto"),
    "estimate(X), horizon=5": untuned(with_market, horizon=5),
    "edges(X)": lambda X: lambda: robhuber.edges(X).correlation,
    "edges(counts, depth=True)": count_edges,
    "differences(X, Y)": differences,
    "modules(signed=True)": on_edges(lambda found, X: found.modules(signed=True)),
    "module_scores(X)": on_edges(lambda found, X: found.module_scores(X)),
    "estimate(X, lam)": with_options(),
    "lam as an array": lam_array,
    "standardize=False": with_options(standardize=False),
    "alpha=inf": with_options(alpha=np.inf),
    "alpha=1": with_options(alpha=1.0),
    "tau=1e-4": with_options(tau=1e-4),
    "penalty=l1": with_options(penalty="l1"),
    "penalty=mcp": with_options(penalty="mcp"),
    "penalty=capped_l1": with_options(penalty="capped_l1"),
    "max_stages=3": with_options(max_stages=3),
    "min_eig=0.5": with_options(min_eig=0.5),
    "tol=1e-8": with_options(tol=1e-8),
    "factors=3": with_options(factors=3),
    "factors=auto": with_options(factors="auto"),
    "init": warm_started,
    "sample_weight": lambda X: lambda: fixed(X, sample_weight=np.linspace(1, 2, len(X))),
    "nan_policy=pairwise": on_input(gaps, nan_policy="pairwise"),
    "pandas frame": on_input(lambda X: pytest.importorskip("pandas").DataFrame(X)),
    "polars frame": on_input(lambda X: pytest.importorskip("polars").DataFrame(X, orient="row")),
    "entrywise(X)": lambda X: lambda: robhuber.entrywise(X),
    "tune(X)": lambda X: lambda: robhuber.tune(X).scores,
    "path(X, 5 lams)": lambda X: lambda: robhuber.path(X, np.linspace(0.6, LAM, 5))[-1],
    "huber_gradient": with_truth(robhuber.huber_gradient),
    "huber_loss": with_truth(robhuber.huber_loss),
    "fit.covariance": on_fit(lambda fit: fit.covariance),
    "fit.sparse()": on_fit(lambda fit: fit.sparse().data),
    "fit.correlation": on_fit(lambda fit: fit.correlation),
    "fit.precision": on_fit(lambda fit: fit.precision),
    "fit.partial_correlation": on_fit(lambda fit: fit.partial_correlation),
    "fit.logdet": on_fit(lambda fit: fit.logdet),
    "fit.solve(b)": on_fit(lambda fit: fit.solve(fit.scale)),
    "fit.to_frame()": on_fit(lambda fit: fit.to_frame()),
    "first fit.solve(b)": on_new_fit(lambda fit, X: fit.solve(X[0])),
    "fit @ v": on_new_fit(lambda fit, X: fit @ X[0]),
    "fit.root() @ v": on_new_fit(lambda fit, X: fit.root() @ X[0]),
    "fit.sample(n)": on_new_fit(lambda fit, X: fit.sample(len(X), rng=0)),
    "fit.subset(half)": on_new_fit(lambda fit, X: fit.subset(np.arange(0, X.shape[1], 2))),
    "fit.with_rank(1)": on_new_fit(lambda fit, X: fit.with_rank(1)),
    "fit.mahalanobis(X)": on_new_fit(lambda fit, X: fit.mahalanobis(X)),
    "fit.mahalanobis(gaps)": on_new_fit(lambda fit, X: fit.mahalanobis(X), gaps),
    "fit.impute(gaps)": on_new_fit(lambda fit, X: fit.impute(X), gaps),
    "fit.cell_scores(X)": on_new_fit(lambda fit, X: fit.cell_scores(X)),
    "fit.cell_scores(gaps)": on_new_fit(lambda fit, X: np.nan_to_num(fit.cell_scores(X)), gaps),
    "fit.save, load": on_new_fit(saved_and_loaded),
    "sklearn fit": lambda X: lambda: adapter("sklearn").fit(X).covariance_,
    "sklearn score": scoring(lambda model, X: model.score(X)),
    "robust_scorer": scoring(lambda model, X: robhuber.sklearn.robust_scorer(model, X)),
    "skfolio fit": lambda X: lambda: adapter("skfolio").fit(X).covariance_,
}


def overlapping_clusters():
    """Each column follows one of many drivers, and each driver its neighbours, as genes do."""
    rng = np.random.default_rng(0)
    drivers = tables.filtered_noise(100, (400,), 10.0)
    return (drivers / drivers.std())[:, rng.integers(400, size=4000)] + rng.normal(size=(100, 4000))


def sparse_counts():
    rng = np.random.default_rng(0)
    return np.log1p(rng.poisson(rng.lognormal(-6, 3, 4000).clip(max=20), (700, 4000)))


def edges_beside_a_market(n, d):
    X = with_market(datasets.block_sample(n, d))
    return lambda: robhuber.edges(X).correlation


def untuned_on(make, *args, **options):
    return lambda: untuned(np.asarray, **options)(make(*args))


# Kinds of table that have been far slower than others of their size. Each returns the call to time.
CLIFFS = {
    "smooth images, 800 x 1,024": untuned_on(tables.filtered_noise, 800, (32, 32), 2.5),
    "smooth volumes, 200 x 1,728": untuned_on(tables.filtered_noise, 200, (12, 12, 12), 1.3),
    "six factors and blocks, 1,000 x 1,000": untuned_on(tables.square, 1000),
    "overlapping clusters, 100 x 4,000": untuned_on(overlapping_clusters),
    "counts with many empty columns, 700 x 4,000": untuned_on(sparse_counts),
    "a hierarchy on t(3) rows, 3,000 x 400": untuned_on(
        tables.generated, "hierarchy", "t(3) rows", 3000, 400
    ),
    "factors on AR rows, 50,000 x 60": untuned_on(
        tables.generated, "factors", "AR(0.5) rows", 50_000, 60
    ),
    "slow decay on AR rows, 400 x 600": untuned_on(
        tables.generated, "slow decay", "AR(0.5) rows", 400, 600
    ),
    "a smooth field on idle rows, 100 x 600": untuned_on(
        tables.generated, "smooth field", "idle rows", 100, 600
    ),
    "`factors=0` on a market, 250 x 600": untuned_on(
        tables.generated, "weak market", "Gaussian", 250, 600, factors=0
    ),
    "`edges` on a market, 50,000 x 80": lambda: edges_beside_a_market(50_000, 80),
    "`edges` on a market, 250 x 2,000": lambda: edges_beside_a_market(250, 2000),
}


@pytest.mark.parametrize("cliff", CLIFFS)
@pytest.mark.filterwarnings("ignore:X (is constant|has)")
def test_cliff(benchmark, measure, cliff):
    record_answer(benchmark, measure(CLIFFS[cliff](), cliff=cliff))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("call", CALLS)
def test_call(benchmark, measure, call, size):
    record_answer(benchmark, measure(CALLS[call](data(size)), call=call, size=size))


def record_answer(benchmark, result):
    if isinstance(result, robhuber.Fit):
        assert result.converged
        np.linalg.cholesky(result.covariance)
    answer = np.asarray(result, float)
    assert np.isfinite(answer).all()
    # The guard compares this between revisions; unequal weights make order and sign count.
    probe = np.random.default_rng(0).uniform(1, 2, answer.shape)
    benchmark.extra_info["answer"] = [
        np.linalg.norm(answer),
        np.sum(answer * probe) / max(answer.size, 1),
    ]
