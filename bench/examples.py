"""Run the pages of worked examples on the real data, and redraw their pictures."""

import argparse
import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from matplotlib import pyplot as plt

from bench.running import ROOT, save_figure


def write_tables(folder, genes, scan):
    """The pages' files, from mappings like those of the two data files."""
    pd.DataFrame(genes["X"], columns=genes["columns"]).to_csv(folder / "expression.csv")
    pd.DataFrame({"lineage": genes["labels"]}).to_csv(folder / "patients.csv")
    pd.DataFrame(scan["X"], columns=scan["columns"]).to_csv(folder / "scan.csv", index=False)
    pd.DataFrame({"network": scan["groups"]}, scan["columns"]).to_csv(folder / "parcels.csv")


def write_cells(folder, counts, labels):
    """The single cells' file, from the counts and a mapping like that of their labels' file."""
    import anndata

    obs = pd.DataFrame({"cell_type": labels["labels"]}).rename(index=str)
    genes = pd.DataFrame(index=labels["columns"])
    anndata.AnnData(scipy.sparse.csr_matrix(counts), obs, genes).write(folder / "pbmc.h5ad")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with the real data")
    parser.add_argument("pages", nargs="*", default=["genes", "lineages", "cells", "fmri"])
    given = parser.parse_args()
    data = given.data
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(folder), np.load(data / "all_leukemia.npz"), np.load(data / "fmri.npz"))
        counts = scipy.sparse.load_npz(data / "pbmc_counts.npz")
        write_cells(Path(folder), counts, np.load(data / "pbmc_counts_meta.npz"))
        for name in given.pages:
            page = (ROOT / "docs" / f"{name}.md").read_text("utf-8")
            with contextlib.chdir(folder):
                exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
            save_figure(plt.gcf(), f"{name}.png")
            plt.close("all")


if __name__ == "__main__":
    main()
