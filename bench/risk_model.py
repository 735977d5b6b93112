"""Walk half_life="auto" through the daily markets, and exit with 1 if it misses a target.

Each method fits 504 rows, is scored on the next 21, and moves on by as many.
"""

import argparse
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import cholesky, solve_triangular
from scipy.signal import lfilter

import robhuber
from bench.peers import PEERS
from bench.running import table
from bench.targets import Target, targets_table
from bench.tasks import SPLIT, direction_likelihood, read

WINDOW, HOLD = 504, 21
FIXED = (42, 63, 126, 252, 504)
PEER_HALF_LIVES = (20, 40, 80)
TIMED_WINDOWS = 8
SCORES = ("likelihood", "of directions", "miss", "risk")


def markets(folder, is_wide):
    """The constants of "auto" were chosen on every ``step``-th stock from the first on, and on the
    10 stocks before 2006. Unless ``is_wide``, these are other stocks.
    """
    prices = pd.read_csv(folder / "stock_prices.csv", index_col="date").dropna(axis=1)
    steps = {"sp500": 5, "sp500_2018": 5, "us_stocks": 12}
    return {
        name: read(folder, name)[:, 2 :: step // 4 if is_wide else step]
        for name, step in steps.items()
    } | {"10 stocks": prices.pct_change().to_numpy()[-3100:]}


def ours(X, **options):
    return robhuber.estimate(X, **options).covariance


def scaled_shrinkage(X, half_life):
    """Nonlinear shrinkage of returns over their recent volatility, scaled back by the latest.

    Stock splits are taken out for it, which robhuber has to do for itself.
    """
    centred = X * (np.abs(X) <= SPLIT)
    centred = centred - centred.mean(axis=0)
    decay, start = 0.5 ** (1 / half_life), centred.var(axis=0)[None]
    later = lfilter([1 - decay], [1, -decay], centred**2, axis=0, zi=decay * start)[0]
    volatility = np.sqrt(np.r_[start, later])
    return PEERS["nonlinear"](centred / volatility[:-1]) * np.outer(volatility[-1], volatility[-1])


METHODS = {
    "default": ours,
    "auto": partial(ours, half_life="auto"),
    **{f"half-life {h}": partial(ours, half_life=h) for h in FIXED},
    **{f"nonlinear, {h}": partial(scaled_shrinkage, half_life=h) for h in PEER_HALF_LIVES},
}


def walk_forward(returns, method):
    """Two likelihoods in centinats a column; and for the portfolio of least variance, the mean of
    |log(realised / predicted risk)| over the holds, and the log of its risk, both in percent.
    """
    rows = []
    for today in range(WINDOW, len(returns) - HOLD + 1, HOLD):
        past, future = returns[today - WINDOW : today], returns[today : today + HOLD]
        future = future * (np.abs(future) <= SPLIT)
        root, centred = cholesky(method(past), lower=True), future - np.median(past, axis=0)
        whitened = solve_triangular(root, centred.T, lower=True)
        gaussian = -100 * (np.log(root.diagonal()).mean() + np.mean(whitened**2) / 2)
        ones = solve_triangular(root, np.ones(len(root)), lower=True)
        predicted = 1 / (ones @ ones)
        realised = np.mean((future @ solve_triangular(root.T, ones) * predicted) ** 2)
        miss = 50 * abs(np.log(realised / predicted))
        rows.append((gaussian, direction_likelihood(root, centred), miss, realised))
    *means, variance = np.mean(rows, axis=0)
    return [*means, 50 * np.log(variance)]


def time_ratio(returns):
    """Processor time of "auto" over the default's: the best of three on each of a few windows."""
    seconds = np.full((2, TIMED_WINDOWS), np.inf)
    starts = np.linspace(0, len(returns) - WINDOW, TIMED_WINDOWS).astype(int)
    for _, k, m in np.ndindex(3, TIMED_WINDOWS, 2):
        began = time.process_time()
        robhuber.estimate(returns[starts[k] : starts[k] + WINDOW], half_life=(None, "auto")[m])
        seconds[m, k] = min(seconds[m, k], time.process_time() - began)
    return seconds[1].sum() / seconds[0].sum()


def targets(gains, slowest):
    """``gains`` holds each method's scores less the default's, as means over the markets."""
    auto = gains.loc["auto"]
    out = []
    for kind, text in (("half-life", "any fixed half-life"), ("nonlinear", "nonlinear shrinkage")):
        others = gains.filter(like=kind, axis=0)
        for score in SCORES[:2]:
            name = "likelihood" + f" {score}" * (score != "likelihood")
            out.append(Target(f"{name}, above {text}", auto[score] - others[score].max(), least=0))
    return [
        *out,
        Target("miss of the predicted risk, less the default's", auto["miss"], most=0),
        Target("least-variance risk, % above the default's", auto["risk"], most=0),
        Target("time over the default's, on the worst market", slowest, most=3),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holding the real data")
    parser.add_argument("--wide", action="store_true", help="about 450 stocks a market, not 100")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", category=UserWarning)
    gains, ratios = {}, []
    for name, returns in markets(arguments.folder, arguments.wide).items():
        scores = {method: walk_forward(returns, call) for method, call in METHODS.items()}
        scores = pd.DataFrame(scores, SCORES).T
        gains[name] = scores - scores.loc["default"]
        ratios.append(time_ratio(returns))
        print(f"\n{name}, {returns.shape[1]} stocks; auto takes {ratios[-1]:.2f} times as long\n")
        print(as_table(gains[name]), flush=True)
    mean = sum(gains.values()) / len(gains)
    found = targets(mean, max(ratios))
    print(f"\nThe mean\n\n{as_table(mean)}\n\n{targets_table(found)}")
    sys.exit(any(target.cells()[-1] != "yes" for target in found))


def as_table(gains):
    rows = [(method, *(f"{x:+.1f}" for x in row)) for method, row in gains[1:].iterrows()]
    return table(["less the default's", *SCORES], rows)


if __name__ == "__main__":
    main()
