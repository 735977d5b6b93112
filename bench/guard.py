"""Benchmark the working tree against a git revision; fail on a slowdown or a changed answer.

It times each call and each cliff of `test_calls.py`. A newly found cliff belongs in `CLIFFS` there.
"""

import argparse
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from bench.running import ROOT, run_benchmarks, table

CALLS = "bench/test_calls.py"
RETRIES = 2
ANSWER_TOLERANCE = 1e-3  # two certified fits may differ by many times tol
SPARE_OPERATIONS = 5  # a share alone would be too strict for counts of 0 or 1


def is_slower(base, head, relative, absolute):
    return head["seconds"] - base["seconds"] > max(relative * base["seconds"], absolute)


def faults(base, head, relative, absolute):
    """What is wrong with one benchmark of the working tree, beside the revision's."""
    found = []
    if is_slower(base, head, relative, absolute):
        found.append("slower")
    if not np.allclose(head.get("answer", np.nan), base["answer"], rtol=ANSWER_TOLERANCE, atol=0):
        found.append("different answer")
    for kind, (before, after) in changed_counts(base, head).items():
        if after > (1 + relative) * before + SPARE_OPERATIONS:
            found.append(f"more {kind}")
    return found


def changed_counts(base, head):
    kinds = sorted(base["counts"] | head["counts"])
    pairs = {kind: (base["counts"].get(kind, 0), head["counts"].get(kind, 0)) for kind in kinds}
    return {kind: pair for kind, pair in pairs.items() if pair[0] != pair[1]}


def check_out(revision, folder):
    """The revision's package, beside the working tree's benchmarks."""
    archive = subprocess.check_output(["git", "archive", revision, "robhuber"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    shutil.copytree(ROOT / "bench", folder / "bench")
    shutil.copy(ROOT / "pyproject.toml", folder)


def time_suspects_again(base, head, base_folder, margins):
    """Noise only ever adds time, so suspects run again and each side keeps its best."""
    for _ in range(RETRIES):
        suspects = [name for name in base if is_slower(base[name], head[name], *margins)]
        if not suspects:
            return
        for results, folder in ((base, base_folder), (head, ROOT)):
            _, again = run_benchmarks([f"{CALLS}::{name}" for name in suspects], folder)
            for name, result in again.items():
                results[name]["seconds"] = min(results[name]["seconds"], result["seconds"])


def row(name, base, head, found):
    work = (f"{kind} {old} to {new}" for kind, (old, new) in changed_counts(base, head).items())
    times = (f"{1e3 * side['seconds']:.2f}" for side in (base, head))
    return name, *times, ", ".join(work), ", ".join(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("-k", default="", help="select benchmarks, as in pytest")
    parser.add_argument("--relative", type=float, default=0.2, help="margin, as a share")
    parser.add_argument("--absolute", type=float, default=0.0005, help="margin, in seconds")
    options = parser.parse_args()
    margins, selection = (options.relative, options.absolute), [CALLS, "-k", options.k]

    with tempfile.TemporaryDirectory() as scratch:
        check_out(options.revision, Path(scratch))
        # A call that the revision lacks fails there, leaves no answer, and counts as new.
        _, base = run_benchmarks([*selection, "--tb=no"], scratch)
        passed, head = run_benchmarks(selection)
        base = {name: base[name] for name in head if "answer" in base.get(name, {})}
        time_suspects_again(base, head, scratch, margins)

    verdicts = {name: faults(base[name], head[name], *margins) for name in base}
    rows = [row(name, base[name], head[name], found) for name, found in verdicts.items()]
    header = ["benchmark", f"{options.revision}, ms", "working tree, ms", "work", "faults"]
    print(table(header, rows))
    failed = sum(map(bool, verdicts.values()))
    print(f"{len(base)} compared, {len(head) - len(base)} new, {failed} with faults")
    return 0 if passed and base and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
