"""The error rate and the power of `differences`: ``python -m bench.differences``.

Both groups have 20 blocks of ten at 0.6. In the second, five blocks fall to 0.25, or none does.
Fisher's z test runs on Pearson's correlations, with the same Benjamini-Hochberg step.
"""

import argparse
import warnings

import numpy as np
import scipy.stats

import robhuber
from bench import counts, nulls
from bench.running import table
from bench.targets import Target
from robhuber import datasets

D, BLOCK, CHANGED, FDR = 200, 10, 50, 0.05
ROWS = (150, 90)


def mixed(law):
    """Independent variables, mixed by the root of the truth."""
    return lambda truth, n, rng: datasets.sample(truth, n, law, 3, rng.integers(2**31))


def of_gaussian(law):
    return lambda truth, n, rng: law(mixed("gaussian")(truth, n, rng), rng)


def rates(truth, n, rng):
    return counts.poisson_counts(counts.log_normal(mixed("gaussian")(truth, n, rng)), rng, 0.3, 30)


SHARED = "Gaussian", "t(3) rows", "log-normal", "0.5% wild cells", "binary", "rare events"
LAWS = {name: of_gaussian(nulls.LAWS[name]) for name in (*SHARED, "AR(0.6) rows")}
LAWS |= {
    "volatility by sector": of_gaussian(nulls.LAWS["volatility by sector"]),
    "mixed log-normal": mixed("lognormal"),
    "mixed t(3)": mixed("independent_t"),
    "counts, 10 times the rows": rates,
}


def fishers_test(X, Y):
    rows, cols = np.triu_indices(X.shape[1], 1)
    with np.errstate(all="ignore"):
        x, y = (np.arctanh(np.corrcoef(each.T)[rows, cols]) for each in (X, Y))
        z = np.nan_to_num((x - y) / np.sqrt(1 / (len(X) - 3) + 1 / (len(Y) - 3)))
    is_found = scipy.stats.false_discovery_control(2 * scipy.stats.norm.sf(np.abs(z))) <= FDR
    return rows[is_found], cols[is_found]


def both_tests(name, change, rng, sizes):
    first = datasets.blocks(D, BLOCK, 0.6)
    second = first.copy()
    second[:CHANGED, :CHANGED] = datasets.blocks(CHANGED, BLOCK, 0.6 - change)
    has_counts = LAWS[name] is rates
    sizes = np.multiply(sizes, 10 if has_counts else 1)
    X, Y = (LAWS[name](truth, n, rng) for truth, n in zip((first, second), sizes, strict=True))
    depth = (X[1], Y[1]) if has_counts else None
    X, Y = (X[0], Y[0]) if has_counts else (X, Y)
    with warnings.catch_warnings(action="ignore"):
        found = robhuber.differences(X, Y, FDR, depth=depth)
    if has_counts:
        X, Y = (np.log1p(each / s[:, None]) for each, s in zip((X, Y), depth, strict=True))
    return (found.rows, found.cols), fishers_test(X, Y)


def measure(name, draws, seed=0, sizes=ROWS):
    """Ours, then Fisher's: tables with any pair if nothing changed; false share; power."""
    results = np.zeros((draws, 2, 3))
    for draw in range(draws):
        rng = np.random.default_rng([seed, draw])
        results[draw, :, 0] = [rows.size > 0 for rows, _ in both_tests(name, 0.0, rng, sizes)]
        for k, (rows, cols) in enumerate(both_tests(name, 0.35, rng, sizes)):
            true = np.count_nonzero((rows // BLOCK == cols // BLOCK) & (cols < CHANGED))
            results[draw, k, 1:] = (rows.size - true) / max(rows.size, 1), true / (CHANGED * 4.5)
    return results.mean(axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--rows", type=int, nargs=2, default=ROWS)
    given = parser.parse_args()
    results = {name: measure(name, given.draws, sizes=given.rows) for name in LAWS}
    lines = [
        [name, *("{:.0%} / {:.1%} / {:.2f}".format(*each) for each in both)]
        for name, both in results.items()
    ]
    print(table(["", "`differences`", "Fisher's z"], lines), end="\n\n")
    ours, gaussian = np.array([both[0] for both in results.values()]), results["Gaussian"]
    errors = (ours[:, 0].max() - FDR) / np.sqrt(FDR * (1 - FDR) / given.draws)
    nulls.finish(
        [
            Target("Gaussian power over Fisher's", gaussian[0, 2] / gaussian[1, 2], least=0.85),
            Target(
                "tables with any pair: most standard errors above 5%", errors, most=3, style=".1f"
            ),
            Target("largest false share", ours[:, 1].max(), most=nulls.MOST_FALSE, style=".1%"),
        ]
    )


if __name__ == "__main__":
    main()
