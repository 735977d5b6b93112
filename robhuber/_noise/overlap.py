"""Pairs of columns that are never observed together."""

import numpy as np

from robhuber._input.labels import name_columns
from robhuber._linalg.products import row_products
from robhuber._noise.tiles import sides
from robhuber._runtime.alerts import warn
from robhuber._sample.sample import Sample


def warn_of_disjoint_pairs(sample: Sample) -> bool:
    """Whether some pair of columns shares fewer than two rows."""
    if not sample.has_gaps or sample.live.size < 2:
        return False
    live, n = sample.live, sample.data.shape[1]
    seen = np.count_nonzero(sample.weights, axis=1)[live]
    suspects = live[seen + seen.min() < n + 2]
    # Columns with the same gaps stand or fall together, and real tables have few patterns.
    bits, first, copies = np.unique(
        np.packbits(sample.weights[suspects] > 0, axis=1),
        axis=0,
        return_index=True,
        return_counts=True,
    )
    present = np.unpackbits(bits, axis=1, count=n).astype(np.float32)
    count, example = 0, None
    for side in sides(len(present)):
        rows, cols = np.nonzero(row_products(present[side], present) < 2)
        count += int(copies[side.start + rows] @ copies[cols])
        if example is None and rows.size:
            example = np.sort(suspects[first[[side.start + rows[0], cols[0]]]])
    if example is not None:
        warn(
            f"{count // 2} pair(s) of columns have no overlap (fewer than 2 shared rows), such as "
            f"{name_columns(example, sample.labels)}; their entries in the sparse part are 0"
        )
    return example is not None
