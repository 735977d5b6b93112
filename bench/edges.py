"""The false share and the power of `edges`, beside Spearman's test: ``python -m bench.edges``.

The truth is blocks of 10 columns that correlate at 0.5, and the stated false discovery rate is 5%.
``--against FOLDER FILE`` also times nakayama.npz with this robhuber and with the one in the folder.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.signal
import scipy.stats

import robhuber
from bench import atlas, nulls
from bench.running import ROOT
from bench.targets import Target
from robhuber import datasets
from robhuber._runtime.arrays import Array

D, BLOCK, CORRELATION, FDR = 400, 10, 0.5, 0.05
# A table, and the keywords that go with it.
Case = tuple[Array, dict[str, Any]]


def law(name: str, seed: int, n: int = 80, df: float = 3) -> Array:
    return datasets.sample(datasets.blocks(D, BLOCK, CORRELATION), n, name, df, seed)


def noise(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, 1])


def autocorrelated(seed: int, rates: Array | float) -> Array:
    X = law("gaussian", seed, 260)
    for i in range(1, len(X)):
        X[i] += rates * X[i - 1]
    return X[100:]


def band_pass(X: Array) -> Array:
    """0.01 to 0.1 Hz at one scan in two seconds, as is usual for resting-state fMRI."""
    sections = scipy.signal.butter(5, [0.01, 0.1], "bandpass", fs=0.5, output="sos")
    return scipy.signal.sosfiltfilt(sections, X, axis=0)


def confounded(seed: int) -> Case:
    confounds = band_pass(noise(seed).standard_normal((300, 24)))
    X = band_pass(law("gaussian", seed, 300)) + confounds @ noise(seed + 1).normal(size=(24, D))
    return X, {"covariates": confounds}


def in_batches(X: Array, seed: int) -> Case:
    batch = np.arange(len(X)) * 12 // len(X)
    return X + noise(seed).normal(0, 3, (12, D))[batch], {"covariates": batch.astype(str)}


def with_gaps(case: Case, seed: int) -> Case:
    X, keywords = case
    X = np.where(noise(seed + 1).random(X.shape) < 0.2, np.nan, X)
    return X, keywords | {"nan_policy": "pairwise"}


def with_factors(seed: int, is_known: bool) -> Case:
    rng = noise(seed)
    scores = rng.standard_t(4, (80, 3))
    X = law("t", seed) + scores @ rng.standard_normal((3, D))
    return X, {"factors": scores if is_known else 3}


def counts(seed: int) -> Array:
    """From 1 row in 500 to every other one is not zero."""
    means = np.exp(noise(seed).uniform(np.log(0.002), np.log(1.0), D))
    return scipy.stats.poisson.ppf(scipy.stats.norm.cdf(law("gaussian", seed, 1000)), means)


CASES: dict[str, Callable[[int], Case]] = {
    "Gaussian": lambda s: (law("gaussian", s), {}),
    "multivariate t(3)": lambda s: (law("t", s), {}),
    "independent t(3)": lambda s: (law("independent_t", s), {}),
    "log-normal": lambda s: (law("lognormal", s), {}),
    "exponentiated Gaussian": lambda s: (np.exp(law("gaussian", s)), {}),
    "0.5% wild cells": lambda s: (law("contaminated", s), {}),
    "AR(0.5) rows": lambda s: (autocorrelated(s, 0.5), {}),
    "AR(0) to AR(0.8), by block": lambda s: (
        autocorrelated(s, np.repeat(np.linspace(0, 0.8, D // BLOCK), BLOCK)),
        {},
    ),
    "band-passed rows": lambda s: (band_pass(law("gaussian", s, 300)), {}),
    "band-passed, 24 confounds": confounded,
    "12 batches": lambda s: in_batches(law("gaussian", s, 96), s),
    "12 batches, t(3)": lambda s: in_batches(law("t", s, 96), s),
    "12 batches, log-normal": lambda s: in_batches(law("lognormal", s, 96), s),
    "12 batches, wild cells, 20% gaps": lambda s: with_gaps(
        in_batches(law("contaminated", s, 144), s), s
    ),
    "t(3), 20% gaps": lambda s: with_gaps((law("t", s, 120), {}), s),
    "t(3), weights of half-life 30": lambda s: (
        law("t", s, 200),
        {"sample_weight": 0.5 ** (np.arange(200) / 30)},
    ),
    "3 known factors": lambda s: with_factors(s, True),
    "3 hidden factors": lambda s: with_factors(s, False),
    "sparse counts": lambda s: (counts(s), {}),
    "sparse counts, 12 batches": lambda s: (
        counts(s),
        {"covariates": (np.arange(1000) % 12).astype(str)},
    ),
}


def spearman(X: Array, keywords: dict[str, Any]) -> tuple[Array, Array]:
    """The usual test, by hand: least squares on the design, ranks, and n - 2 less the design.

    It takes the weights as a smaller number of rows, and each pair's shared rows for n.
    """
    seen = ~np.isnan(X)
    design = np.asarray(keywords.get("covariates", keywords.get("factors", np.ones((len(X), 0)))))
    if design.dtype.kind == "U":
        design = (design[:, None] == np.unique(design)[1:]) * 1.0
    elif not design.ndim:
        design = np.linalg.svd(scipy.stats.zscore(X), full_matrices=False)[0][:, : int(design)]
    lost, ranks = design.shape[1], np.zeros(X.shape)
    design = np.column_stack([design, np.ones(len(X))])
    weights = keywords.get("sample_weight", np.ones(len(X)))
    for k, at in enumerate(seen.T):
        x = X[at, k] - (design[at] @ np.linalg.lstsq(design[at], X[at, k])[0] if lost else 0)
        ranks[at, k] = scipy.stats.rankdata(x) - (at.sum() + 1) / 2
    ranks *= np.sqrt(weights)[:, None]
    rows, cols = np.triu_indices(X.shape[1], 1)
    norms = np.square(ranks).T @ seen
    r = ((ranks.T @ ranks) / np.sqrt(np.maximum(norms * norms.T, 1e-300)))[rows, cols]
    shared = ((seen.T * weights) @ seen) ** 2 / ((seen.T * weights**2) @ seen)
    freedom = shared[rows, cols] - 2 - lost
    p = 2 * scipy.stats.t.sf(np.abs(r) * np.sqrt(freedom / np.maximum(1 - r * r, 1e-15)), freedom)
    is_edge = scipy.stats.false_discovery_control(p) <= FDR
    return rows[is_edge], cols[is_edge]


def false_share_and_power(rows: Array, cols: Array) -> tuple[float, float]:
    true = np.count_nonzero(rows // BLOCK == cols // BLOCK)
    return (rows.size - true) / max(rows.size, 1), true / (D * (BLOCK - 1) / 2)


def measure(name: str, seeds: range) -> Array:
    """Means over the seeds: our false share and power, and Spearman's."""
    results = []
    for seed in seeds:
        X, keywords = CASES[name](seed)
        found = robhuber.edges(X, FDR, independent_rows=False, **keywords)
        ours = false_share_and_power(found.rows, found.cols)
        results.append([*ours, *false_share_and_power(*spearman(X, keywords))])
    return np.mean(results, axis=0)


def time_against(folder: str, path: str, independent_rows: bool) -> Target:
    call = f"robhuber.edges(X, independent_rows={independent_rows})"
    setup = (
        f"import robhuber; whole = np.log2(np.load(path)['X'] * 1.0); X = whole[:, :1500]\n{call}"
    )
    ours, theirs = (
        min(atlas.cost(f"{setup}\nX = whole", call, path, package=package)[0] for _ in range(3))
        for package in (ROOT, folder)
    )
    name = f"nakayama, independent_rows={independent_rows}: {ours:.1f} s over {theirs:.1f} s"
    return Target(name, ours / theirs, most=1.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--against", nargs=2, metavar=("FOLDER", "FILE"))
    given = parser.parse_args()
    seeds, worst = range(given.seeds), 0.0
    print("| data | rows | false share | power | Spearman's false share | Spearman's power |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, case in CASES.items():
        false, power, their_false, their_power = measure(name, seeds)
        worst = max(worst, false)
        print(
            f"| {name} | {len(case(0)[0])} | {false:.1%} | {power:.2f} "
            f"| {their_false:.1%} | {their_power:.2f} |",
            flush=True,
        )
    targets = [Target("largest false share", worst, most=nulls.MOST_FALSE, style=".1%")]
    if given.against:
        targets += [time_against(*given.against, each) for each in (False, True)]
    print()
    nulls.finish(targets)


if __name__ == "__main__":
    main()
