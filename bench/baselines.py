"""What robhuber is measured against. None of it uses robhuber."""

import numpy as np
from numba import njit, prange

_WIDEST_SYMMETRIC = 15_000


@njit(parallel=True, fastmath=True)
def plain_gradient(Xt, cov, alpha):
    """The fused clip loop over all pairs of rows, for every entry of one triangle."""
    d, n = Xt.shape
    out = np.zeros((d, d))
    for turn in prange(d):
        k = np.int64(turn // 2 if turn % 2 else d - 1 - turn // 2)  # long and short rows alternate
        for l in range(k + 1):
            total, value = 0.0, cov[k, l]
            for i in range(n):
                a, b, a_i, b_i = Xt[k], Xt[l], Xt[k, i], Xt[l, i]
                for j in range(i):
                    total += min(max(value - 0.5 * (a_i - a[j]) * (b_i - b[j]), -alpha), alpha)
            out[k, l] = out[l, k] = total / (n * (n - 1) / 2)
    return out


def dpgm(X, lam, tau):
    """Yield the sparse iterates of DPGM (Li, Xia and Zhao, AAAI 2026): squared loss, L1."""
    S = np.cov(X, rowvar=False)
    weights = lam * (1 - np.eye(len(S)))
    dual = np.zeros_like(S)
    while True:
        values, vectors = np.linalg.eigh(S - dual)
        vectors *= np.sqrt((values + np.sqrt(values**2 + 4 * tau)) / 2)
        moved = dual + vectors @ vectors.T
        dual = np.clip(moved, -weights, weights)
        yield moved - dual


def squared_loss_certificate(S, cov, lam, tau):
    """The scaled certificate of the L1 problem that DPGM solves; inf if not positive definite."""
    try:
        np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        return np.inf
    weights = lam * (1 - np.eye(len(S)))
    force = cov - S - tau * np.linalg.inv(cov)
    excess = np.where(cov != 0, np.abs(force + weights * np.sign(cov)), np.abs(force) - weights)
    return (excess / np.sqrt(np.outer(S.diagonal(), S.diagonal()))).max()


def shuffled_band(n, d, seed=0, width=10):
    """Gaussian rows with the covariance of `datasets.band`, shuffled, and no d x d array."""
    rng = np.random.default_rng(seed)
    X, order = np.empty((n, d)), rng.permutation(d)
    for row in X:
        row[order] = np.convolve(rng.standard_normal(d + width - 1), np.ones(width), "valid")
    X /= np.sqrt(width)
    return X


def covariance(X):
    """``np.cov``, whose one symmetric product can crash threaded OpenBLAS on very wide tables."""
    if X.shape[1] <= _WIDEST_SYMMETRIC:
        return np.cov(X, rowvar=False)
    centred, out = (X - X.mean(axis=0)) / np.sqrt(len(X) - 1), np.empty((X.shape[1],) * 2)
    for first in range(0, X.shape[1], 1000):  # the same flops, a panel at a time
        last = first + 1000
        out[first:last, :last] = panel = centred[:, first:last].T @ centred[:, :last]
        out[:last, first:last] = panel.T
    return out


def missed_targets(cases):
    """A line for each target that is missed. A case has ``work``, ``ratio`` and its targets."""
    judged = [(case["work"], case["ratio"], case.get("at_most", np.inf)) for case in cases]
    for name in {case["mean_of"] for case in cases if "mean_of" in case}:
        members = [case for case in cases if case.get("mean_of") == name]
        mean = np.exp(np.mean([np.log(case["ratio"]) for case in members]))
        judged.append((f"the mean of {name}", mean, members[0]["mean_at_most"]))
    return [f"{work}: {ratio:.3g} > {most:.3g}" for work, ratio, most in judged if ratio > most]
