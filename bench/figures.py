"""Redraw the manual's illustrations."""

import argparse
import contextlib
import re
from functools import partial
from pathlib import Path
from string import ascii_uppercase

import numpy as np
from matplotlib import pyplot as plt

import robhuber
from bench.running import ROOT, save_figure
from robhuber import datasets, plot


def example():
    truth = datasets.blocks(100)
    X = datasets.sample(truth, 150, "contaminated")
    matrices = {"truth": truth, "np.cov": np.cov(X.T), "robhuber": robhuber.estimate(X).covariance}
    figure, axes = plt.subplots(1, 3, figsize=(8, 2.8), layout="constrained")
    for ax, (name, cov) in zip(axes, matrices.items(), strict=True):
        image = ax.imshow(cov, "RdBu_r", vmin=-1.2, vmax=1.2)
        ax.set(title=name, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes, shrink=0.9, extend="both")
    save_figure(figure, "example.png")


def method():
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.9), layout="constrained")
    a, b = datasets.block_sample(120, 2, df=3, seed=3).T
    alpha, value = 2.0, 0.6
    sum_limit, difference_limit = np.sqrt(2 * (alpha + value)), np.sqrt(2 * (alpha - value))
    core = (np.abs(a + b) < sum_limit) & (np.abs(a - b) < difference_limit)
    u, v = sum_limit * np.array([1, 1, -1, -1]), difference_limit * np.array([1, -1, -1, 1])
    left.fill((u + v) / 2, (u - v) / 2, alpha=0.12)
    left.plot(a[core], b[core], ".", label="core rows")
    left.plot(a[~core], b[~core], "x", color="C3", label="tail rows")
    left.set(xlabel="column k", ylabel="column l", title="The rows of one entry")
    left.set_aspect("equal", "datalim")
    left.legend()

    a, b = (column[np.argsort(core, kind="stable")] for column in (a, b))
    i, j = np.nonzero(np.abs(value - np.subtract.outer(a, a) * np.subtract.outer(b, b) / 2) > alpha)
    tails = np.sum(~core) - 0.5
    right.fill([tails, 120, 120], [tails, 120, tails], alpha=0.12, label="core pairs: closed form")
    right.plot(j[i < j], i[i < j], "s", color="C3", markersize=1.5, label="pairs that clip")
    right.set(xlabel="row j, tails first", ylabel="row i", title="Its pairs", ylim=(120, -2))
    right.legend(loc="lower left", markerscale=3)
    save_figure(figure, "method.png")


def gallery():
    order = np.random.default_rng(0).permutation(80)
    X = datasets.block_sample(150, 80, 8)[:, order]
    groups = [f"group {ascii_uppercase[k // 8]}" for k in order]
    fit = robhuber.estimate(X)
    figure, axes = plt.subplots(3, 2, figsize=(10.5, 11), layout="constrained")
    drawn = {
        "matrix(fit)": partial(plot.matrix, fit),
        "matrix(fit, groups=groups)": partial(plot.matrix, fit, groups=groups),
        "row_scales(fit)": partial(plot.row_scales, fit),
        "tuning(tune(X))": partial(plot.tuning, robhuber.tune(X)),
        "path(path(X))": partial(plot.path, robhuber.path(X)),
        "convergence(estimate(X, max_stages=4))": partial(
            plot.convergence, robhuber.estimate(X, max_stages=4)
        ),
    }
    for ax, (call, draw) in zip(axes.flat, drawn.items(), strict=True):
        draw(ax).set_title(f"plot.{call}")
    save_figure(figure, "plots.png")


def portfolio(folder):
    """Run the page's own example, so that the picture is what a reader would get."""
    page = (ROOT / "docs" / "portfolio.md").read_text("utf-8")
    names = {}
    with contextlib.chdir(folder):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    save_figure(names["figure"], "portfolio.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holding stock_prices.csv")
    folder = parser.parse_args().folder
    example()
    method()
    gallery()
    if folder is not None:
        portfolio(folder)


if __name__ == "__main__":
    main()
