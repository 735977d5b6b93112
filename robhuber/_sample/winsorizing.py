"""Columns whose cells are cut off at their limits, so that no single cell can sway a sum."""

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel, in_slabs
from robhuber._sample.sample import Sample


@bare_kernel
def _winsorize(
    data: Array,
    weights: Array,
    columns: Array,
    limits: Array,
    roots: Array,
    is_unit: bool,
    out: Array,
    spread: Array,
) -> None:
    for at in range(columns.size):
        k, cells = columns[at], out[at]
        x, w, limit = data[k], weights[min(k, len(weights) - 1)], limits[k]
        mass = first = second = 0.0
        for i in range(x.size):
            cell = x[i] if x[i] < limit else limit
            cells[i] = cell = cell if cell > -limit else -limit
            mass += w[i]
            first += w[i] * cell
        for i in range(x.size):
            cells[i] = cell = cells[i] - first / mass if w[i] > 0 else 0.0
            second += w[i] * cell * cell
        spread[at] = np.sqrt(second / mass)
        if is_unit and second > 0:
            unit = 1 / np.sqrt(second)
            for i in range(x.size):
                cells[i] *= unit * roots[i]


def winsorized(sample: Sample, columns: Array, is_unit: bool = False) -> tuple[Array, Array]:
    """The columns, cut off at their cell limits and centred; and their standard deviations.

    If ``is_unit``, they are weighted and scaled so that without gaps products are correlations.
    """
    out, spread = np.empty((columns.size, sample.data.shape[1])), np.empty(columns.size)
    source, roots = (sample.data, sample.weights), np.sqrt(sample.row_weights)

    def winsorize(at: slice) -> None:
        _winsorize(*source, columns[at], sample.cell_limit, roots, is_unit, out[at], spread[at])

    in_slabs(winsorize, *out.shape)
    return out, spread


def unit_columns(sample: Sample, columns: Array) -> Array:
    return winsorized(sample, columns, is_unit=True)[0]
