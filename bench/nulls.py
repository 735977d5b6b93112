"""The error rate of `edges` on laws whose unlinked pairs are known: ``python -m bench.nulls``.

Each law is drawn with no link at all, and with blocks of ten at 0.5. Unlinked columns have
covariance 0, but need not be independent. ``--against FOLDER`` also runs the robhuber there.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings

import numpy as np
import scipy.signal

import robhuber
from bench.running import table
from bench.targets import Target, targets_table

FDR, MOST_FALSE, BLOCK = 0.05, 0.07, 10
# Rows, columns and tables. A short table has few edges, so its false share needs many draws.
SHAPES = [(20, 200, 400), (40, 100, 400), (100, 200, 100), (300, 100, 100), (2000, 50, 100)]


def blocks(rng, n, d, correlation):
    shared = np.repeat(rng.standard_normal((n, d // BLOCK)), BLOCK, axis=1)
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.standard_normal((n, d))


def slow(Z, rate, columns=None):
    X = Z.copy()
    X[:, :columns] = scipy.signal.lfilter([1], [1, -rate], Z[:, :columns], axis=0)
    return X


def band_passed(Z, rng):
    sections = scipy.signal.butter(3, (0.04, 0.4), "bandpass", output="sos")
    return scipy.signal.sosfiltfilt(sections, Z, axis=0, padlen=15)


def count_residuals(Z, rng, power):
    """Counts with log-normal rates, less their mean at their depth, over a power of that mean."""
    n, d = Z.shape
    means = rng.lognormal(0, 0.5, (n, 1)) * rng.permutation(np.geomspace(max(20 / n, 0.05), 5, d))
    return (rng.poisson(means * np.exp(0.7 * Z - 0.7**2 / 2)) - means) / means**power


def by_group(rng, shape, size):
    """Log-normal volatilities, each for a run of that many columns."""
    return np.repeat(rng.lognormal(0, 0.7, shape), size, axis=1)[:, : shape[1]]


def clustered_volatility(Z, rng):
    return Z * np.exp(0.2 * slow(rng.standard_normal((len(Z), 1)), 0.95))


def sorted_classes(Z, rng):
    """Each column has its own level in each of 8 classes."""
    return Z + 0.7 * blocks(rng, 8, Z.shape[1], 0.0)[np.arange(len(Z)) * 8 // len(Z)]


def skewed_with_shared_size(Z, rng):
    return (np.exp(0.7 * Z) - np.exp(0.7**2 / 2)) * rng.lognormal(0, 0.5, (len(Z), 1))


LAWS = {
    "Gaussian": lambda Z, rng: Z,
    "t(3) rows": lambda Z, rng: Z * rng.chisquare(3, (len(Z), 1)) ** -0.5,
    "log-normal": lambda Z, rng: np.exp(Z),
    "0.5% wild cells": lambda Z, rng: np.where(
        rng.random(Z.shape) < 0.005, 20 * np.sign(rng.standard_normal(Z.shape)), Z
    ),
    "binary": lambda Z, rng: (Z > 0) * 1.0,
    "rare events": lambda Z, rng: (Z > 1.5) * 1.0,
    "three levels": lambda Z, rng: np.digitize(Z, [0.0, 1.3]) * 1.0,
    "half zeros": lambda Z, rng: np.maximum(Z, 0),
    "40% idle rows": lambda Z, rng: Z * (rng.random((len(Z), 1)) > 0.4),
    "volatility by sector": lambda Z, rng: Z * by_group(rng, Z.shape, 25),
    "clustered volatility": clustered_volatility,
    "skewed, with shared sizes": skewed_with_shared_size,
    "AR(0.6) rows": lambda Z, rng: slow(Z, 0.6),
    "20 slow columns": lambda Z, rng: slow(Z, 0.9, 20),
    "band-passed": band_passed,
    "sorted by class": sorted_classes,
    "Pearson residuals": lambda Z, rng: count_residuals(Z, rng, 0.5),
    "counts over depth": lambda Z, rng: count_residuals(Z, rng, 1.0),
}


def false_share_and_power(found, correlation=0.5):
    true = np.count_nonzero(found.rows // BLOCK == found.cols // BLOCK) if correlation else 0
    return (len(found) - true) / max(len(found), 1), true / (found.n_columns * (BLOCK - 1) / 2)


def measure(name, n, d, draws, seed=0):
    """The share of tables without links that have an edge; with links, false share and power."""
    results = []
    for draw in range(draws):
        rng = np.random.default_rng([seed, list(LAWS).index(name), n, draw])
        with warnings.catch_warnings(action="ignore"):
            none, some = (robhuber.edges(LAWS[name](blocks(rng, n, d, c), rng)) for c in (0, 0.5))
        results.append([len(none) > 0, *false_share_and_power(some)])
    return np.mean(results, axis=0).tolist()


def any_edge_errors(results):
    """How far the share of tables with any edge is above the stated one, in standard errors."""
    draws = np.array([shape[2] for shape in SHAPES])
    return (results[..., 0] - FDR) / np.sqrt(FDR * (1 - FDR) / draws)


def power_against(folder, results, seed):
    """Our mean power over theirs, where they keep their promise."""
    command = [sys.executable, "-P", __file__, "--raw", f"--seed={seed}"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": folder})
    theirs = np.array(json.loads(printed))
    is_kept = (any_edge_errors(theirs) <= 2) & (theirs[..., 1] <= MOST_FALSE)
    print(f"{folder} keeps its promise in {is_kept.sum()} of {is_kept.size} cases\n")
    return results[is_kept, 2].mean() / theirs[is_kept, 2].mean()


def finish(targets):
    """Print the targets, and fail if one is missed."""
    print(targets_table(targets))
    sys.exit(any(target.cells()[-1] != "yes" for target in targets))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="FOLDER", help="a checkout of another release")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--raw", action="store_true", help="only print the figures, as JSON")
    given = parser.parse_args()
    results = np.array([[measure(name, *shape, given.seed) for shape in SHAPES] for name in LAWS])
    if given.raw:
        print(json.dumps(results.tolist()))
        return
    lines = [
        [name, *("{:.0%} / {:.1%} / {:.2f}".format(*cell) for cell in cells)]
        for name, cells in zip(LAWS, results, strict=True)
    ]
    print(table(["", *(f"{n} x {d}" for n, d, _ in SHAPES)], lines), end="\n\n", flush=True)
    worst = any_edge_errors(results).max()
    targets = [
        Target("tables with any edge: most standard errors above 5%", worst, most=3, style=".1f"),
        Target("largest false share", results[..., 1].max(), most=MOST_FALSE, style=".1%"),
    ]
    if given.against:
        ratio = power_against(given.against, results, given.seed)
        targets.append(Target("mean power over the other release's", ratio, least=0.95))
    finish(targets)


if __name__ == "__main__":
    main()
