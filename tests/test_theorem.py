"""The paper's theorem, on blocks of 5 at 0.7 under t(5)."""

import numpy as np
import pytest

from robhuber import datasets, estimate
from tests.helpers import rules

PAPER = {"factors": 0, "support": "all", "scale_rows": False, "adaptive": False}


def problem(d, seed):
    return datasets.block_sample(600, d, 5, 0.7, seed=seed), datasets.blocks(d, 5, 0.7)


def error(fit, truth):
    return np.linalg.norm(fit.covariance - truth)


@pytest.mark.parametrize("options", [PAPER, {}], ids=["the paper's estimator", "the default"])
def test_the_tuned_error_is_the_oracles(options):
    errors = []
    for seed in range(4):
        X, truth = problem(100, seed)
        oracle = estimate(X, np.where(truth == 0, np.inf, 0.0))
        errors.append((error(estimate(X, **options), truth), error(oracle, truth)))
    ours, oracles = np.mean(errors, axis=0)
    assert ours < 1.05 * oracles


def test_the_scaled_error_stays_flat_in_d_while_that_of_l1_rises():
    def scaled_error(d, penalty):
        errors = []
        for seed in range(6):
            X, truth = problem(d, seed)
            lam, alpha = rules(X)
            errors.append(
                error(estimate(X, 1.5 * lam, alpha, standardize=True, penalty=penalty), truth)
            )
        return np.mean(errors) * np.sqrt(600 / (5 * d))

    growth = {name: scaled_error(640, name) / scaled_error(20, name) for name in ("scad", "l1")}
    assert growth["scad"] < 1.15
    assert growth["l1"] > 1.3


def test_the_error_contracts_stage_by_stage():
    X, truth = problem(100, 0)
    fits = [estimate(X, 0.2, standardize=True, max_stages=t) for t in (1, 2, 3, 4)]
    errors = [error(fit, truth) for fit in fits]
    assert (np.diff(errors) < 0).all()
    changes = np.array([stage.change for stage in fits[-1].stages])
    assert (changes[1:] < 0.5 * changes[:-1]).all()
