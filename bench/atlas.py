"""The time and memory of `edges` on large tables of counts: ``python -m bench.atlas FOLDER``.

It writes about 2 GB of simulated counts into the folder, or reuses them. Each figure comes from a
new process on one thread: the CPU time of the call, and the peak memory of the whole process, its
input included (Linux only). ``--cscore`` is as in `bench.counts`.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.sparse

from bench import counts, nulls
from bench.running import ONE_CORE, ROOT, table
from bench.targets import Target

# CS-CORE holds about ten dense copies of the table, so it gets a smaller one.
WIDE, SHARED, LONG = (60_000, 6000), (30_000, 4000), (100_000, 2000)
SLAB = 2000
MEASURE = """
import sys, time, numpy as np, scipy.sparse
path = sys.argv[1]
{}
start = time.process_time()
{}
seconds = time.process_time() - start
print(seconds, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e9)
"""
LOAD = "X, depth = scipy.sparse.load_npz(path), np.load(path + '.npy')"
COMPILE = "import robhuber; robhuber.edges(np.arange(60).reshape(20, 3) % 7, depth=np.ones(20))"
EDGES = "assert len(robhuber.edges(X, depth=depth)) > X.shape[1] / 2"
CALLS = {
    "`edges`": (f"{LOAD}\n{COMPILE}", EDGES),
    "`X.T @ X`": (LOAD, "X.T @ X"),
    "CS-CORE": (f"{LOAD}\nfrom CSCORE.CSCORE_IRLS import CSCORE_IRLS", "CSCORE_IRLS(X, depth)"),
    "`edges`, backed AnnData": (
        f"import anndata; X = anndata.read_h5ad(path, 'r'); depth = X.obs['depth']\n{COMPILE}",
        EDGES,
    ),
}


def cost(setup, call, path, python=sys.executable, package=ROOT):
    """CPU seconds and peak GB, in a new process that imports the robhuber in that folder."""
    command = [python, "-c", MEASURE.format(setup, call), str(Path(path).resolve())]
    printed = subprocess.check_output(command, cwd=package, env=os.environ | ONE_CORE)
    return [float(each) for each in printed.split()[-2:]]


def simulate(n, d):
    """8% of the cells are not zero. Each block of ten has the same means, from 0.002 to 0.4."""
    rng, slabs = np.random.default_rng(0), []
    depth, means = rng.lognormal(0, 0.5, n), np.resize(np.geomspace(0.002, 0.42, 10), d)
    for first in range(0, n, SLAB):
        rates = counts.log_normal(nulls.blocks(rng, SLAB, d, counts.CORRELATION))
        cells = rng.poisson(depth[first : first + SLAB, None] * means * rates)
        slabs.append(scipy.sparse.csr_array(cells.astype(np.float32)))
    return scipy.sparse.vstack(slabs, format="csr"), depth


def in_memory(folder, shape):
    path = folder / "{}x{}.npz".format(*shape)
    if not path.exists():
        X, depth = simulate(*shape)
        print(f"{X.nnz / np.prod(shape):.1%} of {path.name} is not zero", file=sys.stderr)
        np.save(f"{path}.npy", depth)
        scipy.sparse.save_npz(path, X, compressed=False)
    return path


def on_disk(folder, copies):
    """Copies of one table, each with its blocks in another order."""
    import anndata
    import h5py
    import pandas as pd

    (n, d), path = LONG, folder / f"{copies * LONG[0]}.h5ad"
    if not path.exists():
        source = in_memory(folder, LONG)
        X, depth = scipy.sparse.load_npz(source), np.tile(np.load(f"{source}.npy"), copies)
        cells = pd.DataFrame({"depth": depth}, np.arange(copies * n).astype(str))
        anndata.AnnData(obs=cells, var=pd.DataFrame(index=np.arange(d).astype(str))).write(path)
        with h5py.File(path, "a") as file:
            anndata.io.write_elem(file, "X", scipy.sparse.csr_matrix(X))
            for copy in range(1, copies):
                order = np.random.default_rng(copy).permutation(np.arange(d).reshape(-1, 10))
                moved = scipy.sparse.csr_matrix(X[:, order.ravel()]).sorted_indices()
                anndata.io.sparse_dataset(file["X"]).append(moved)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cscore", metavar="PYTHON")
    given, lines = parser.parse_args(), []

    def run(call, path, shape, python=sys.executable):
        seconds, memory = cost(*CALLS[call], path, python)
        lines.append(["{:,} x {:,}".format(*shape), call, f"{seconds:.1f}", f"{memory:.2f}"])
        return np.array([seconds, memory])

    ours, scipys = (run(c, in_memory(given.folder, WIDE), WIDE) for c in ("`edges`", "`X.T @ X`"))
    targets = [
        Target("60,000 x 6,000: time over that of `X.T @ X`", ours[0] / scipys[0], most=1),
        Target("60,000 x 6,000: GB", ours[1], most=1.5),
    ]
    if given.cscore:
        path = in_memory(given.folder, SHARED)
        ratios = run("CS-CORE", path, SHARED, given.cscore) / run("`edges`", path, SHARED)
        for name, ratio in zip(("time", "memory"), ratios, strict=True):
            targets.append(Target(f"CS-CORE's {name} over ours", ratio, least=10, style=".1f"))
    short, long = (
        run("`edges`, backed AnnData", on_disk(given.folder, copies), (copies * LONG[0], LONG[1]))
        for copies in (1, 10)
    )
    targets += [
        Target("a million cells from disk: GB", long[1], most=2),
        Target("ten times the cells: times as long", long[0] / short[0], most=12, style=".1f"),
    ]
    print(table(["cells x genes", "call", "CPU seconds", "peak GB"], lines), end="\n\n")
    nulls.finish(targets)


if __name__ == "__main__":
    main()
