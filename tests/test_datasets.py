import numpy as np
import pytest

from robhuber import datasets
from robhuber.__main__ import main


@pytest.mark.parametrize("law", ["gaussian", "t", "independent_t", "lognormal"])
@pytest.mark.parametrize("truth", [datasets.band(6, 4), datasets.decay(6)])
def test_samples_have_the_true_covariance(truth, law):
    assert np.abs(np.cov(datasets.sample(truth, 200_000, law, df=8).T) - truth).max() < 0.06


def test_block_samples_have_the_true_covariance():
    X = datasets.block_sample(200_000, 7, 3, df=8)
    assert np.abs(np.cov(X.T) - datasets.blocks(7, 3)).max() < 0.03


def test_contamination_hits_half_a_percent():
    X = datasets.sample(np.eye(50), 2000, "contaminated")
    assert 0.004 < np.mean(np.abs(X) == 20) < 0.006


def test_the_built_in_example_runs(capsys):
    main()
    assert "converged: True" in capsys.readouterr().out
