"""Fit cellMCD and MinCovDet to the tables in one .npz file, and write the answers to another.

robpy pins an older scikit-learn, so this runs in an environment of its own, without robhuber.
"""

import sys
import time
import warnings

import numpy as np
from robpy.covariance import CellMCD
from sklearn.covariance import MinCovDet

PEERS = {"cellMCD": CellMCD, "MinCovDet": lambda: MinCovDet(random_state=0)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    answers = {}
    for name, X in np.load(sys.argv[1]).items():
        for peer, build in PEERS.items():
            began = time.process_time()
            try:
                answers[f"{peer} {name}"] = build().fit(X).covariance_
            except ValueError:  # cellMCD refuses a column with too many far cells
                answers[f"{peer} {name}"] = np.zeros((X.shape[1],) * 2)
            answers[f"seconds {peer} {name}"] = time.process_time() - began
    np.savez(sys.argv[2], **answers)
