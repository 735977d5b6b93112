"""Correlations of a table whose gaps were drawn, with the rows that were really shared."""

import numpy as np

from robhuber._noise.correlations import Correlations, Pairs
from robhuber._runtime.arrays import Array
from robhuber._sample.sample import Sample


class DrawnCorrelations(Correlations):
    """Those of ``whole``, each on the rows that its pair shares in ``observed``."""

    def __init__(self, whole: Correlations, observed: Sample) -> None:
        super().__init__(whole.sample)
        self._whole, self._observed = whole, Correlations(observed)

    def at(self, rows: Array, cols: Array) -> Pairs:
        pairs = self._whole.at(rows, cols)
        return pairs._replace(shared=self._observed.at(rows, cols).shared)

    def tile(
        self, rows: Array, cols: Array, dtype: type = np.float64
    ) -> tuple[Array, Array | float]:
        return self._whole.tile(rows, cols, dtype)[0], self._observed.tile(rows, cols, dtype)[1]
