"""The speed of `edges` on a whole transcriptome, against ``np.cov`` in the same run."""

import numpy as np
import pytest

import robhuber
from bench import baselines

AT_MOST = 5


@pytest.mark.parametrize("independent_rows", [False, True])
def test_all_of_nakayama(request, benchmark, measure, data_file, independent_rows):
    X = np.log2(np.load(data_file("nakayama.npz"))["X"].astype(float))
    found = measure(
        lambda: robhuber.edges(X, independent_rows=independent_rows),
        lambda: baselines.covariance(X),
        work=f"`edges(X, independent_rows={independent_rows})`, nakayama, 105 x 22,283",
        against="`np.cov`",
        at_most=AT_MOST,
    )
    assert found.q_value.max() <= 0.05
    some = slice(None, None, len(found) // 1000)
    unit = (X - X.mean(axis=0)) / X.std(axis=0)
    pearson = np.mean(unit[:, found.rows[some]] * unit[:, found.cols[some]], axis=0)
    assert np.median(np.abs(found.correlation[some] - pearson)) < 0.05

    ours, theirs = benchmark.stats.stats.min, benchmark.extra_info["baseline"]
    print(f"{len(found):,} edges in {ours:.1f} s; np.cov takes {theirs:.1f} s")
    # If the figures are saved, their reader judges them.
    assert ours <= AT_MOST * theirs or request.config.getoption("benchmark_json")
