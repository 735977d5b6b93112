"""Generated tables whose covariance is known: a structure, a law and a shape, drawn at random."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.linalg import toeplitz
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter

from robhuber import datasets

SHAPES = [
    *[(10, 60), (25, 8), (30, 100), (100, 30), (100, 300)],
    *[(250, 200), (500, 10), (500, 100), (3000, 30), (10_000, 8)],
]


def grouped(labels):
    return np.equal.outer(labels, labels) * 1.0


def with_spectrum(rng, values):
    axes = stats.ortho_group.rvs(len(values), random_state=rng)
    return (axes * values) @ axes.T


def common(rng, d, count):
    """The first factor is a market, to which nearly every column is exposed."""
    loadings = rng.normal(size=(d, count))
    loadings[:, 0] += 1
    return loadings @ loadings.T / count


def with_hedges(rng, d):
    """Stocks in one market, a second listing of the first, and a fund of up to ten."""
    stocks, held = d - 2, min(d - 2, 10)
    fund = np.r_[np.full(held, 1 / held), np.zeros(stocks - held)]
    positions = np.vstack([np.eye(stocks), np.eye(1, stocks), fund])
    return positions @ (common(rng, stocks, 1) + np.eye(stocks)) @ positions.T + np.eye(d) / 300


def graphical(rng, d):
    """The inverse is sparse: each column has about two neighbours."""
    signs = np.tril(rng.choice([-1.0, 0.0, 1.0], (d, d), p=[1 / d, 1 - 2 / d, 1 / d]), -1)
    signs += signs.T
    return np.linalg.inv(signs + np.eye(d) * (0.2 - np.linalg.eigvalsh(signs).min()))


def smooth(rng, d):
    return toeplitz(stats.norm.pdf(np.arange(d) / rng.uniform(2, 15))) + np.eye(d) / 2500


def tree(rng, d):
    """Sectors within regions, as in a hierarchy of industries or of species."""
    levels = [rng.uniform(0.2, 1) * grouped(np.arange(d) * count // d) for count in (1, 3, d // 2)]
    return sum(levels) + np.eye(d)


STRUCTURES = {
    "independent": lambda rng, d: np.eye(d),
    "blocks": lambda rng, d: datasets.blocks(d, min(d // 2, 10), rng.uniform(0.4, 0.75)),
    "three groups": lambda rng, d: grouped(rng.choice(3, d)) + np.eye(d) * rng.uniform(0.2, 2),
    "band": lambda rng, d: datasets.band(d, min(d // 2, 10)),
    "decay": lambda rng, d: datasets.decay(d, rng.uniform(0.4, 0.8)),
    "slow decay": lambda rng, d: datasets.decay(d, rng.uniform(0.95, 0.995)),
    "smooth field": smooth,
    "weak market": lambda rng, d: datasets.blocks(d, d, rng.uniform(0.05, 0.25)),
    "strong market": lambda rng, d: datasets.blocks(d, d, rng.uniform(0.75, 0.95)),
    "factors": lambda rng, d: common(rng, d, 3) + np.diag(rng.uniform(0.3, 1.5, d)),
    "factors and blocks": lambda rng, d: common(rng, d, 3) + datasets.blocks(d, 4, 0.5),
    "hierarchy": tree,
    "hedges": with_hedges,
    "power law": lambda rng, d: with_spectrum(rng, (1.0 + np.arange(d)) ** rng.uniform(-2, -0.7)),
    "constraints": lambda rng, d: with_spectrum(rng, 1e-4 + (np.arange(d) > d // 10)),
    "sparse inverse": graphical,
    "Wishart": lambda rng, d: stats.wishart.rvs(2 * d, np.eye(d), random_state=rng),
}


def in_steps(below):
    """The map to whole numbers, with these shares of the cells below each step."""
    return lambda z: np.digitize(z, stats.norm.ppf(below)) * 1.0


def student(z):
    return np.sign(z) * stats.t.isf(stats.norm.sf(np.abs(z)), 5)


MARGINS = {
    "Gaussian": lambda z: z,
    "t(5) margins": student,
    "log-normal": lambda z: np.exp(0.75 * z),
    "rectified": lambda z: (z - 0.5).clip(min=0),
    "binary": in_steps([0.6]),
    "rare events": in_steps([0.96]),
    "counts": in_steps(stats.poisson.cdf(range(9), 0.7)),
    "ratings": in_steps([0.07, 0.2, 0.5, 0.8]),
}
_TERMS = 500


@cache
def expansion(margin):
    """The margin's variance, and its coefficients in the orthonormal Hermite polynomials."""
    z = np.linspace(-9, 9, 36_000)
    mass, values = stats.norm.pdf(z) * (z[1] - z[0]), MARGINS[margin](z)
    values = values - mass @ values
    polynomials, coefficients = (np.zeros(z.size), np.ones(z.size)), np.empty(_TERMS)
    for order in range(_TERMS):
        lower, current = polynomials
        polynomials = current, (z * current - np.sqrt(order) * lower) / np.sqrt(order + 1)
        coefficients[order] = polynomials[1] @ (mass * values)
    return mass @ values**2, coefficients


def with_margins(Z, correlation, margins):
    """Mehler's formula gives the covariance of two functions of correlated normals."""
    variances, coefficients = map(np.array, zip(*map(expansion, margins), strict=True))
    truth = np.zeros(correlation.shape)
    for column in coefficients.T[::-1]:
        truth = (truth + np.outer(column, column)) * correlation
    np.fill_diagonal(truth, variances)
    return np.column_stack([MARGINS[m](z) for m, z in zip(margins, Z.T, strict=True)]), truth


def mixed_margins(rng, Z, truth):
    return with_margins(Z, truth, rng.choice(list(MARGINS), len(truth)).tolist())


def student_rows(df):
    return lambda rng, Z, truth: (Z * np.sqrt((df - 2) / rng.chisquare(df, (len(Z), 1))), truth)


def student_sources(rng, Z, truth):
    return datasets.sample(truth, len(Z), "independent_t", 3, rng.integers(2**32)), truth


def crashes(rng, Z, truth):
    """In one row of twenty, the leading axis is five times as large."""
    values, axes = np.linalg.eigh(truth)
    lead = axes[:, -1] * np.sqrt(24 * values[-1])
    shocks = rng.normal(size=len(Z)) * (rng.random(len(Z)) < 0.05)
    return Z + np.outer(shocks, lead), truth + 0.05 * np.outer(lead, lead)


def sorted_classes(rng, Z, truth):
    means = rng.normal(size=(5, len(truth)))[np.sort(np.arange(len(Z)) % 5)]
    return Z + means, truth + np.cov(means, rowvar=False, ddof=0)


def autoregressive(rng, Z, truth):
    Z[1:] *= np.sqrt(1 - 0.5**2)
    return lfilter([1], [1, -0.5], Z, axis=0), truth


def idle_rows(rng, Z, truth):
    return Z * (rng.random((len(Z), 1)) < 0.4), 0.4 * truth


def one_margin(margin):
    return lambda rng, Z, truth: with_margins(Z, truth, [margin] * len(truth))


# Each takes Gaussian rows and their correlations, and gives a table and its covariance.
LAWS = {margin: one_margin(margin) for margin in MARGINS} | {
    "mixed margins": mixed_margins,
    "t(5) rows": student_rows(5),
    "t(3) rows": student_rows(3),
    "t(3) sources": student_sources,
    "crashes": crashes,
    "sorted classes": sorted_classes,
    "AR(0.5) rows": autoregressive,
    "idle rows": idle_rows,
}


class Case(NamedTuple):
    structure: str
    law: str
    X: np.ndarray
    truth: np.ndarray


def draw(structure, law, n, d, rng):
    truth = STRUCTURES[structure](rng, d)
    truth = truth / np.sqrt(np.outer(truth.diagonal(), truth.diagonal()))
    Z = datasets.sample(truth, n, "gaussian", seed=rng.integers(2**32))
    return Case(structure, law, *LAWS[law](rng, Z, truth))


def generated(structure, law, n, d):
    return draw(structure, law, n, d, np.random.default_rng(0)).X


def filtered_noise(n, shape, width):
    """Images or volumes of white noise under a Gaussian filter, each as one row."""
    noise = np.random.default_rng(0).normal(size=(n, *shape))
    return gaussian_filter(noise, (0, *[width] * len(shape))).reshape(n, -1)


def square(size):
    """As many t(5) rows as columns, of six factors and blocks of 10."""
    truth = common(np.random.default_rng(0), size, 6) + datasets.blocks(size)
    return datasets.sample(truth, size, "t", 5, seed=1)


def cases(count, seed=0, shapes=SHAPES):
    """Tables with a constant column or two equal ones are passed over: the baselines fail there."""
    rng = np.random.default_rng(seed)
    while count:
        structure, law, shape = (
            list(kinds)[rng.integers(len(kinds))] for kinds in (STRUCTURES, LAWS, shapes)
        )
        case = draw(structure, law, *shape, rng)
        if np.ptp(case.X, axis=0).all() and len(np.unique(case.X.T, axis=0)) == shape[1]:
            count -= 1
            yield case
