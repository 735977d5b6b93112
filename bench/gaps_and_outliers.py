"""Measure the fit on tables with gaps and outliers, and exit with 1 if it misses a target."""

import argparse
import subprocess
import sys
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np

from bench.dirty_tables import corrupted, divergence, gaussian, plain_em, truth_of, with_gaps
from bench.running import ROOT, table
from bench.targets import Target, targets_table
from robhuber import estimate

TRUTHS = ("chain", "blocks", "factors", "dense")
GAPS = ("random", "late", "following")
FAULTS = ("cells", "signed cells", "noisy rows", "shifted rows")
DISTANCES = (3, 6, 12)
PEERS = ("cellMCD", "MinCovDet")
LARGE = 1000, 50
TIMED = ((60, 25), (504, 100), LARGE, (1000, 500), (100, 2000), (50_000, 80))


def drawn(kind, n, d, seed):
    truth, rng = truth_of(kind, d), np.random.default_rng([seed, n, d])
    return truth, gaussian(truth, n, rng), rng


def gap_ratios(n, d, seeds):
    """Our mean divergence over plain EM's, for each truth and kind of gap."""
    sums = np.zeros((2, len(TRUTHS), len(GAPS)))
    for (t, kind), (g, gaps), seed in product(enumerate(TRUTHS), enumerate(GAPS), range(seeds)):
        truth, X, rng = drawn(kind, n, d, seed)
        X = with_gaps(X, gaps, rng)
        sums[0, t, g] += divergence(estimate(X, nan_policy="pairwise"), truth)
        sums[1, t, g] += divergence(plain_em(X)[1], truth)
    return sums[0] / sums[1]


def corrupted_tables(seeds):
    """Each table with its truth, by its rows, fault, distance, kind of truth and seed."""
    keys = [
        *product([(200, 10)], FAULTS, DISTANCES, ("chain", "dense"), range(seeds)),
        *product([LARGE], ("cells", "shifted rows"), DISTANCES, ["chain"], [0]),
    ]
    tables = {}
    for shape, fault, size, kind, seed in keys:
        truth, X, rng = drawn(kind, *shape, seed)
        tables[shape[0], fault, size, kind, seed] = corrupted(X, truth, fault, size, rng), truth
    return tables


def peers_answers(tables, python, cache):
    """They take minutes, so they are kept. Delete the file to run the peers again."""
    if not cache.exists():
        inputs = cache.with_suffix(".in.npz")
        np.savez(inputs, **{str(key): X for key, (X, _) in tables.items()})
        script = str(ROOT / "bench" / "peer_outliers.py")
        subprocess.run([python, "-I", script, inputs, cache], check=True)
        inputs.unlink()
    return np.load(cache)


def outlier_divergences(tables, answers):
    """Ours and each peer's, as means over the seeds."""
    found = {}
    for key, (X, truth) in tables.items():
        covariances = [estimate(X, outliers="drop"), *(answers[f"{p} {key}"] for p in PEERS)]
        found.setdefault(key[:-1], []).append([divergence(cov, truth) for cov in covariances])
    return {key: np.mean(rows, axis=0) for key, rows in found.items()}


def clean_ratio(n, d, kind, seeds):
    tables = [drawn(kind, n, d, seed)[:2] for seed in range(seeds)]
    dropped, default = (
        sum(divergence(estimate(X, outliers=mode), truth) for truth, X in tables)
        for mode in ("drop", None)
    )
    return dropped / default


def seconds(X, **options):
    """Processor time, the best of three."""
    times = []
    for _ in range(3):
        began = time.process_time()
        estimate(X, **options)
        times.append(time.process_time() - began)
    return min(times)


def time_ratios(n, d):
    """Each kind of gap, and then "drop", over the default on the whole and clean table."""
    truth, X, rng = drawn("factors", n, d, 0)
    times = [seconds(with_gaps(X, gaps, rng), nan_policy="pairwise") for gaps in GAPS]
    times += [seconds(corrupted(X, truth, fault, 6, rng), outliers="drop") for fault in FAULTS[::2]]
    return np.array(times) / seconds(X)


def show(header, names, rows):
    cells = [(name, *(f"{x:.2f}" for x in row)) for name, row in zip(names, rows, strict=True)]
    print(f"\n{table(header, cells)}", flush=True)


def gap_targets(seeds):
    tall, short = gap_ratios(400, 20, seeds), gap_ratios(60, 40, 2)
    show(["over EM, 400 x 20", *GAPS], TRUTHS, tall)
    show(["over EM, 60 x 40", *GAPS], TRUTHS, short)
    return [
        Target("gaps, n = 20 d: divergence over EM's, at worst", tall.max(), most=1.15),
        Target("gaps, n = 1.5 d: the same", short.max(), most=1),
    ]


def outlier_targets(seeds, python, cache):
    tables = corrupted_tables(seeds)
    answers = peers_answers(tables, python, cache)
    found = outlier_divergences(tables, answers)
    show(["rows, fault, distance, truth", "drop", *PEERS], map(str, found), found.values())
    worst = max(ours / min(peers) for ours, *peers in found.values())
    shapes = (200, 10), LARGE, (100, 200)
    clean = [[clean_ratio(*shape, kind, seeds) for shape in shapes] for kind in TRUTHS]
    show(["clean: drop over default", *(f"{n} x {d}" for n, d in shapes)], TRUTHS, clean)
    large = [key for key in tables if key[0] == LARGE[0]]
    ours = sum(seconds(tables[key][0], outliers="drop") for key in large)
    speeds = {peer: sum(answers[f"seconds {peer} {key}"] for key in large) / ours for peer in PEERS}
    return [
        Target("drop: divergence over the better peer's, at worst", worst, most=1.25),
        Target("drop on clean data: over the default's, at worst", np.max(clean), most=1.15),
        *(
            Target(f"drop: times as fast as {p}", x, least=10, style=".0f")
            for p, x in speeds.items()
        ),
    ]


def time_targets():
    ratios = np.array([time_ratios(*shape) for shape in TIMED])
    names = [f"{n} x {d}" for n, d in TIMED]
    show(["time over the default's", *GAPS, *FAULTS[::2]], names, ratios)
    return [
        Target("gaps: time over the default's, at worst", ratios[:, : len(GAPS)].max(), most=3),
        Target("drop: the same", ratios[:, len(GAPS) :].max(), most=5),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment that has robpy")
    parser.add_argument("cache", type=Path, help="an .npz file for the peers' answers")
    arguments, seeds = parser.parse_args(), 4
    warnings.filterwarnings("ignore", category=UserWarning)
    found = gap_targets(seeds) + outlier_targets(seeds, arguments.python, arguments.cache)
    found += time_targets()
    print(f"\n{targets_table(found)}")
    sys.exit(any(target.cells()[-1] != "yes" for target in found))


if __name__ == "__main__":
    main()
