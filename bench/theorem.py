"""The paper's theorem in pictures: blocks of 5 at 0.7, t(5), n = 600."""

import numpy as np
from matplotlib import pyplot as plt

from bench.running import save_figure
from robhuber import datasets, estimate

N, SIZES, SEEDS = 600, (25, 50, 100, 200, 400, 800), range(10)
# With these, `estimate` solves the paper's problem and only cross-validates its lam.
PAPER = {"factors": 0, "support": "all", "scale_rows": False, "adaptive": False}


def mean_error(d, method):
    truth = datasets.blocks(d, 5, 0.7)
    fits = (method(datasets.block_sample(N, d, 5, 0.7, seed=seed), truth) for seed in SEEDS)
    return np.mean([np.linalg.norm(fit.covariance - truth) for fit in fits])


def oracle(X, truth):
    return estimate(X, np.where(truth == 0, np.inf, 0.0))


def draw():
    """Save the figure, and return the tuned fit's largest excess over the oracle's error."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    methods = {
        "L1, tuned": lambda X, _: estimate(X, penalty="l1", **PAPER),
        "SCAD, tuned": lambda X, _: estimate(X, **PAPER),
        "oracle": oracle,
    }
    errors = {name: np.array([mean_error(d, fit) for d in SIZES]) for name, fit in methods.items()}
    for (name, error), style in zip(errors.items(), ("s-", "o-", "k--"), strict=True):
        left.semilogx(SIZES, error * np.sqrt(N / (5 * np.array(SIZES))), style, label=name)
    left.set(xlabel="d", ylabel="error \N{MULTIPLICATION SIGN} sqrt(n / s)", ylim=(0, None))
    left.set_xticks(SIZES, map(str, SIZES))
    left.minorticks_off()
    left.legend()

    stages = range(1, 7)
    by_stage = [
        mean_error(200, lambda X, _, t=t: estimate(X, 0.18, standardize=True, max_stages=t))
        for t in stages
    ]
    right.plot(stages, by_stage, "o-", color="C1", label="SCAD, lam = 0.18, d = 200")
    right.axhline(errors["oracle"][SIZES.index(200)], color="k", linestyle="--", label="oracle")
    right.set(xlabel="stage", ylabel="Frobenius error", ylim=(0, None))
    right.legend()
    save_figure(figure, "theorem.png")
    return np.max(errors["SCAD, tuned"] / errors["oracle"]) - 1
