"""The accuracy of `edges` on counts: ``python -m bench.counts --cscore PYTHON``.

The rates have blocks of ten, or no link. PYTHON is an interpreter that has CS-CORE's package, from
the repository ChangSuBiostats/CS-CORE_python; without it that comparison is left out.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.stats

import robhuber
from bench import nulls
from bench.running import table
from bench.targets import Target

D, CORRELATION, SPREAD = 200, 0.6, 0.7
CSCORE = """
import sys, numpy as np
from CSCORE.CSCORE_IRLS import CSCORE_IRLS
for name in sys.argv[1:]:
    given = np.load(name)
    np.save(name + ".npy", CSCORE_IRLS(given["X"] * 1.0, given["depth"])[:2])
"""


def log_normal(Z, spread=SPREAD):
    return np.exp(spread * Z - spread**2 / 2)


def gamma(Z):
    return scipy.stats.gamma.ppf(scipy.stats.norm.cdf(Z), 2) / 2


def poisson_counts(rates, rng, low, high, depth_spread=0.5):
    """Counts whose means run from low to high, and the rows' depths."""
    depth = rng.lognormal(0, depth_spread, len(rates))
    means = np.resize(np.geomspace(low, high, 7), rates.shape[1])
    return rng.poisson(depth[:, None] * means * rates), depth


def plain(n, low, high, law=log_normal, depth_spread=0.5):
    def draw(correlation, rng):
        rates = law(nulls.blocks(rng, n, D, correlation))
        X, depth = poisson_counts(rates, rng, low, high, depth_spread)
        return X, {"depth": depth}, rates

    return draw


def by_row_sums(correlation, rng):
    X, _, rates = plain(5000, 0.2, 20)(correlation, rng)
    return X, {"depth": True}, rates


def with_covariates(correlation, rng):
    """Five cell types with their own means and depths, and an amount that multiplies the rates."""
    kind, amount = rng.integers(5, size=5000), rng.standard_normal(5000)
    rates = log_normal(nulls.blocks(rng, 5000, D, correlation))
    effects = rng.lognormal(0, 1, (5, D))[kind] * np.exp(np.outer(amount, rng.normal(0, 0.2, D)))
    X, depth = poisson_counts(rates * effects * (1 + kind[:, None]) / 3, rng, 0.2, 5)
    covariates = np.array([kind.astype(str), amount], object).T
    return X, {"depth": depth * (1 + kind), "covariates": covariates}, rates


CASES = {
    "200 cells, means 1 to 20": plain(200, 1, 20),
    "1,000 cells, means 0.2 to 5": plain(1000, 0.2, 5),
    "5,000 cells, means 0.2 to 5": plain(5000, 0.2, 5),
    "5,000 cells, means 0.005 to 1": plain(5000, 0.005, 1),
    "2,000 cells, gamma rates": plain(2000, 0.2, 5, gamma),
    "2,000 cells, very uneven depths": plain(2000, 0.2, 5, depth_spread=1.2),
    "5,000 cells, row sums as depth": by_row_sums,
    "5,000 cells, 5 types and a trend": with_covariates,
}


def scores(found, rates):
    """False share, power, and the mean error of the true edges' correlations."""
    is_true = found.rows // nulls.BLOCK == found.cols // nulls.BLOCK
    errors = (found.correlation - np.corrcoef(rates.T)[found.rows, found.cols])[is_true]
    false = np.count_nonzero(~is_true) / max(is_true.size, 1)
    return false, is_true.sum() / (4.5 * D), np.nanmean(errors)


def cscore(python, tables):
    """Its edges by Benjamini-Hochberg. It takes no covariates."""
    rows, cols = np.triu_indices(D, 1)
    with tempfile.TemporaryDirectory() as folder:
        names = [str(Path(folder, f"{k}.npz")) for k in range(len(tables))]
        for name, (X, keywords, _) in zip(names, tables, strict=True):
            depth = X.sum(axis=1) * 1.0 if keywords["depth"] is True else keywords["depth"]
            np.savez(name, X=X, depth=depth)
        subprocess.run([python, "-c", CSCORE, *names], check=True, capture_output=True)
        for name in names:
            values, p_values = np.load(name + ".npy")[:, rows, cols]
            at = scipy.stats.false_discovery_control(np.nan_to_num(p_values, nan=1.0)) <= nulls.FDR
            yield SimpleNamespace(rows=rows[at], cols=cols[at], correlation=values[at])


def measure(name, draws, python=None):
    """Tables without links that have an edge; our `scores`; and CS-CORE's, or NaN."""
    rng, any_edge, ours = np.random.default_rng(list(CASES).index(name)), [], []
    tables = [CASES[name](CORRELATION, rng) for _ in range(draws)]
    for X, keywords, rates in tables:
        ours.append(scores(robhuber.edges(X, **keywords), rates))
        X, keywords, _ = CASES[name](0.0, rng)
        any_edge.append(len(robhuber.edges(X, **keywords)) > 0)
    theirs = [[np.nan] * 3]
    if python and "covariates" not in keywords:
        theirs = [
            scores(each, t[2]) for each, t in zip(cscore(python, tables), tables, strict=True)
        ]
    return np.array([np.mean(any_edge), *np.mean(ours, axis=0), *np.mean(theirs, axis=0)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cscore", metavar="PYTHON")
    parser.add_argument("--draws", type=int, default=40)
    given = parser.parse_args()
    results = np.array([measure(name, given.draws, given.cscore) for name in CASES])
    three = "{:.1%} / {:.2f} / {:+.3f}".format
    lines = [
        [name, f"{row[0]:.0%}", three(*row[1:4]), "" if np.isnan(row[4]) else three(*row[4:])]
        for name, row in zip(CASES, results, strict=True)
    ]
    print(table(["", "any edge", "`edges`", "CS-CORE"], lines), end="\n\n")
    errors = (results[:, 0].max() - nulls.FDR) / np.sqrt(nulls.FDR * (1 - nulls.FDR) / given.draws)
    # Where most links are missed, those that are found were chosen for being overestimated.
    error = np.abs(results[results[:, 2] > 0.5, 3]).max()
    targets = [
        Target("tables with any edge: most standard errors above 5%", errors, most=3, style=".1f"),
        Target("largest false share", results[:, 1].max(), most=nulls.MOST_FALSE, style=".1%"),
        Target("largest error, where most links are found", error, most=0.05, style=".3f"),
    ]
    if given.cscore:
        is_kept = results[:, 4] <= nulls.MOST_FALSE
        ratio = results[is_kept, 2].mean() / results[is_kept, 5].mean()
        targets.append(Target("power over CS-CORE's, where that keeps its rate", ratio, least=1))
    nulls.finish(targets)


if __name__ == "__main__":
    main()
