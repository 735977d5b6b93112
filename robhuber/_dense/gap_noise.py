"""White noise for the gaps, seeded by the cells around each.

A gap keeps its noise when a window of rows rolls on, or daily refits would jump. The seeds are
ratios of differences, so a column's units, offset and place have no say.
"""

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import kernel
from robhuber._sample.sample import Sample

_MOST_AGREEMENT = 0.01  # a column with more ties would give many gaps the same seed
_TURNS = 1000.0  # enough to scramble, and few enough that rounding changes nothing


class GapNoise:
    def __init__(self, sample: Sample, gaps: Array) -> None:
        rng, n = np.random.default_rng(0), gaps.shape[1]
        counts, self._turn = gaps.sum(axis=1), 0
        signs = np.sign(np.einsum("ki,i->k", sample.data, rng.standard_normal(n)) + 1e-300)
        self._seeds = _TURNS * rng.random(counts.sum()) * np.repeat(signs, counts)
        has_seeds = (sample.agreement < _MOST_AGREEMENT) & (n - counts >= 4)
        _seed(sample.data, gaps, has_seeds, self._seeds)

    def draw(self) -> Array:
        """New standard normal numbers: one for each gap, column by column."""
        from scipy.special import ndtri  # slow to import

        self._turn += 1
        turned = self._seeds * np.exp(self._turn / 7)
        return ndtri(np.clip(turned - np.floor(turned), 1e-6, 1 - 1e-6))


@kernel
def _seed(data: Array, gaps: Array, has_seeds: Array, seeds: Array) -> None:
    """Mix a number from the gap's row with one from the next four cells of its column."""
    d, n = data.shape
    of_rows, seen, at = np.zeros(n), np.empty(n), 0
    for k in range(d):
        last = before = np.nan
        for i in range(n * has_seeds[k]):
            if not gaps[k, i]:
                x = data[k, i]
                if abs(x - last) + abs(x - before) > 0:
                    of_rows[i] += abs(x - last) / (abs(x - last) + abs(x - before))
                last, before = x, last
    for k in range(d):
        count = passed = 0
        for i in range(n):
            seen[count] = data[k, i]
            count += not gaps[k, i]
        for i in range(n):
            if not gaps[k, i]:
                passed += 1
                continue
            if has_seeds[k] and of_rows[i] > 0:
                j = min(passed, count - 4)
                a, b, c = seen[j + 1] - seen[j], seen[j + 2] - seen[j], seen[j + 3] - seen[j]
                if a or b or c:
                    of_column = (a + 2.3 * b + 3.7 * c) / (abs(a) + abs(b) + abs(c))
                    of_column += np.sign(of_column)
                    seeds[at] = _TURNS * of_column * (1 + of_rows[i] * 2**0.5 % 1)
            at += 1
