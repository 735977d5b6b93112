"""What the further cores give each long call: it is timed on all of them, and then on one."""

import numba
import numpy as np
import pytest
import scipy.sparse
from threadpoolctl import threadpool_limits

import robhuber
from bench import baselines, tables
from robhuber import datasets, estimate


def real(name):
    return lambda find: np.load(find(f"{name}.npz"))["X"].astype(float)


def nakayama(find):
    return np.log2(real("nakayama")(find))


def given(make, *args, **options):
    def prepare(find):
        X = make(find)
        return lambda: estimate(X, *args, **options)

    return prepare


def gradient(_):
    X, truth = datasets.banded_t(1000, 600)
    return lambda: robhuber.huber_gradient(X, truth, 8.0)


def edges(find):
    X = nakayama(find)
    return lambda: robhuber.edges(X, independent_rows=True).correlation


# Each entry takes the function that finds a data file, and returns the call to time.
CALLS = {
    "`huber_gradient`, 1,000 x 600": gradient,
    "nakayama": given(nakayama),
    "eeg_trials": given(real("eeg_trials")),
    "log1p of pbmc": given(lambda find: scipy.sparse.load_npz(find("pbmc_counts.npz")).log1p()),
    "volumes, 200 x 4,096": given(lambda _: tables.filtered_noise(200, (16, 16, 16), 1.3)),
    "six factors and blocks, 2,000 x 2,000": given(lambda _: tables.square(2000)),
    "t(3) blocks, 200,000 x 80": given(lambda _: datasets.block_sample(200_000, 80, df=3)),
    "`alpha=1`, 250 x 2,000": given(
        lambda _: datasets.block_sample(250, 2000, df=8), 0.3, 1.0, standardize=True
    ),
    "t(3) blocks, 1,000 x 8,000, lam = 0.3": given(
        lambda _: datasets.block_sample(1000, 8000, df=3), 0.3
    ),
    "band, 400 x 40,000, lam = 0.3": given(
        lambda _: baselines.shuffled_band(400, 40_000), 0.3, 6.0
    ),
    "srbct, lam = 0.3": given(real("srbct"), 0.3, standardize=True),
    "`edges`, nakayama": edges,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore:X (is constant|has)")
def test_on_all_cores_and_on_one(measure, data_file, name):
    call, cores, alone = CALLS[name](data_file), numba.get_num_threads(), []

    def on_one_core():
        numba.set_num_threads(1)
        try:
            with threadpool_limits(1, "blas"):
                alone[:] = [call()]
        finally:
            numba.set_num_threads(cores)

    answers = measure(call, on_one_core, work=name, cores=cores), *alone
    if isinstance(answers[0], robhuber.Fit):
        assert all(fit.converged for fit in answers)
        scale = answers[0].scale
        probe = np.random.default_rng(0).normal(size=scale.size) / scale.size**0.5 / scale
        answers = [fit @ probe / scale for fit in answers]
    assert np.abs(answers[0] - answers[1]).max() < 1e-4
