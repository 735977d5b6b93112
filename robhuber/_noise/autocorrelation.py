"""How far two columns are large at the same frequencies: Bartlett's (1935) factor for a pair."""

import numpy as np

from robhuber._noise.correlations import Pairs
from robhuber._noise.crowding import Factors, Shrinkage, Squares, pair_products
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel, inner_kernel
from robhuber._sample.sample import effective_count

NOTABLE = 1.05  # a smaller factor is too near to 1 to tell anything by
_ORIGIN = 2 - NOTABLE  # factors are scaled from here, or near 1 the gain would be noise over noise
_LAGGED_CELLS = 2**22  # pairs times rows, which gives `_with_ringing` to about 1%
_REACHES = 5  # a table is at least this many times the longest lag, or its mean would be in doubt
_MEMORY = 30  # a filter has stopped ringing after this many independent rows
# In independent rows. It is over 1 because ranks spill a tenth of a band's energy out of it, and
# because such covariates take more from some rows than from others.
_IN_BAND_COST = 1.25
_USUAL_RINGING = 0.3  # the share that a filter's ringing adds to the factor of a short series
_MOST_STRENGTH = 1.3  # beyond the mean pair's, a pair's strength is soon mostly noise
_LEAST_ROOM = 1e-6  # frequencies with less freedom than this were fitted exactly
_SLAB_CELLS = 2**20


class Bands:
    """Each unit column's energy in about sqrt(n) bands of frequencies, the lowest the narrowest.

    ``design`` holds the orthonormal vectors that were projected out.
    """

    def __init__(self, cells: Array, design: Array, judged: Array) -> None:
        (d, n), self.used = cells.shape, np.square(_spectra(design)).sum(axis=0)
        starts = np.arange(1, int(n**0.5) + 1) ** 2
        starts[0], starts = 0, starts[: max(np.searchsorted(starts, n - n**0.5), 1)]
        free = np.add.reduceat(np.maximum(1 - self.used, 0.0), starts)
        unit = np.sqrt(free.sum() / np.maximum(free, _LEAST_ROOM))
        self._energy, step = np.empty((d, starts.size)), max(_SLAB_CELLS // n, 1)
        for first in range(0, d, step):
            squares = np.square(_spectra(cells[first : first + step]))
            self._energy[first : first + step] = np.add.reduceat(squares, starts, axis=1) * unit
        self._compared, self._lost = np.count_nonzero(free > _LEAST_ROOM) - 1, self.used.sum()
        self._noise = _noise_of(self._energy[judged].mean(axis=0) / unit, free) * free.sum() ** 2
        # How far each column is from white noise, beside the mean column.
        excess = np.square(self._energy).sum(axis=1) - 1 - 2 * self._compared / (free.sum() + 2)
        self.strength = np.sqrt(np.maximum(excess, 0.0))
        self.strength /= max(self.strength[judged].mean(), 1e-9)

    def factors(self, pairs: Pairs) -> Factors:
        unit = 1 / np.maximum(pairs.shared - self._lost, 1.0)
        own = pair_products(self._energy, pairs.rows, pairs.cols)
        # Linked columns share their chance spectrum too.
        own -= 2 * self._compared * unit * (pairs.correlation**2 - unit)
        return Factors(own, self._noise * unit * unit)


class Autocorrelation:
    """Bands hide a sharp line or edge, and any spectrum hides a filter's ringing.

    So their factors are scaled to the mean that finer measures give for the unlinked pairs.
    """

    def __init__(self, bands: Bands, cells: Array, weights: Array, unlinked: Pairs) -> None:
        self._bands, self._shrinkage = bands, Shrinkage.among(bands.factors(unlinked))
        finer = _finer_mean(cells, weights, unlinked, bands.used) if unlinked.rows.size else 1.0
        self._gain = max((finer - _ORIGIN) / (self._shrinkage.mean - _ORIGIN), 1.0)

    def factors(self, pairs: Pairs) -> Array:
        """How many neighbouring rows are worth one independent row, for each pair."""
        found = self._bands.factors(pairs)
        coarse = self._shrinkage.of(found)
        # A column that is white owes nothing to the others' mean. But steps between classes link
        # all frequencies, so two spectra that are not white prove little by differing.
        strength = np.minimum(pair_products(self._bands.strength, *pairs[:2]), _MOST_STRENGTH)
        coarse -= np.maximum(1 - strength, 0.0) * np.maximum(coarse - found.own, 0.0)
        np.maximum(coarse, 1 + (self._shrinkage.mean - 1) * strength, out=coarse)
        return _ORIGIN + (coarse - _ORIGIN) * self._gain


def _noise_of(energy: Array, free: Array) -> float:
    """The variance of the own factor among Gaussian columns that all have this spectrum."""
    free = np.maximum(free, 1.0)
    terms = energy**2 * free.sum() / free
    first_order = np.square(terms - terms.sum() * energy) / free
    return float(4 * np.sum(first_order + np.square(terms / free) * (1 - 1 / free.size)))


def _spectra(cells: Array) -> Array:
    """The orthonormal cosine transform, by one FFT. SciPy's is slow to import, and sets filters."""
    n = cells.shape[1]
    turns = np.sqrt(2 / n) * np.exp(-0.5j * np.pi / n * np.arange(n // 2 + 1))
    turns[0] /= np.sqrt(2)
    half = np.fft.rfft(np.hstack([cells[:, ::2], cells[:, 1::2][:, ::-1]])) * turns
    return np.hstack([half.real, -half.imag[:, (n - 1) // 2 : 0 : -1]])


def _finer_mean(cells: Array, weights: Array, pairs: Pairs, used: Array) -> float:
    """The pairs' mean factor from single frequencies, or from lags if that is more."""
    n, free = cells.shape[1], np.maximum(1 - used, _LEAST_ROOM)
    is_paired = np.bincount(np.append(pairs.rows, pairs.cols), minlength=len(cells)) > 0
    place, cells = np.cumsum(is_paired) - 1, cells[is_paired]
    pairs = Pairs(place[pairs.rows], place[pairs.cols], pairs[2], np.full(pairs.rows.size, 1.0 * n))
    spectra = Squares(_spectra(cells), np.ones((1, n)), free)
    mean = Shrinkage.among(spectra.factors(*pairs)).mean
    if mean < NOTABLE:
        return mean
    weights = weights[is_paired] if len(weights) > 1 else weights
    profile = spectra.values.mean(axis=0) * free.sum() / free
    return max(mean, _with_ringing(cells, weights, pairs, mean, used, profile))


def _with_ringing(
    cells: Array, weights: Array, pairs: Pairs, spectral: float, used: Array, profile: Array
) -> float:
    """The mean factor for rows that need not be stationary.

    A filter rings at the ends of a series and around each spike. So this takes the pairs' products
    row by row, and sums their autocovariances. That does not see what the design has ``used``: a
    covariate costs rows if it lies in the columns' band, and nothing outside it.
    """
    rows = effective_count(weights.max(axis=0))
    reach = int(min(rows / _REACHES, _MEMORY * spectral))
    step = 1 + pairs.rows.size * cells.shape[1] // _LAGGED_CELLS
    ends = pairs.rows[::step].copy(), pairs.cols[::step].copy()
    energy, work = np.square(cells).mean(axis=0), np.empty((2, cells.shape[1]))
    lagged, near = _lagged_products(cells, weights, energy, *ends, reach, work)
    lost = _IN_BAND_COST * np.sum(used * np.minimum(profile / spectral, 1.0))
    factor = (rows - used.sum()) / max(rows / max(lagged, 1.0) - lost, 1.0)
    # Few columns give a noisy figure, which then moves the spectral one only part of the way.
    doubt = 2 * near / max(1 - near, 1e-9) / ends[0].size
    return float(spectral + (factor - spectral) / (1 + doubt / _USUAL_RINGING**2))


@inner_kernel
def _near_products(x: Array, reach: int) -> float:
    """The sum of ``x[i] * x[j]`` over all i and j that are at most ``reach`` apart."""
    total = window = 0.0
    for i in range(x.size):
        total += x[i] * (x[i] + 2 * window)
        window += x[i] - (x[i - reach] if i >= reach else 0.0)
    return total


@bare_kernel
def _lagged_products(
    cells: Array, weights: Array, energy: Array, rows: Array, cols: Array, reach: int, work: Array
) -> tuple[float, float]:
    """The factor; and the share of the variance that centring the products has taken."""
    products, shares, last = work[0], work[1], len(weights) - 1
    lagged = plain = lost = 0.0
    for e in range(rows.size):
        a, b = cells[rows[e]], cells[cols[e]]
        weight_a, weight_b = weights[min(rows[e], last)], weights[min(cols[e], last)]
        r, mass, own = 0.0, 1e-300, 0.0
        for i in range(a.size):
            shares[i] = energy[i] if weight_a[i] > 0 and weight_b[i] > 0 else 0.0
            mass += shares[i]
            r += a[i] * b[i]
        for i in range(a.size):
            shares[i] /= mass
            products[i] = a[i] * b[i] - r * shares[i]
            own += products[i] * products[i]
        lagged += _near_products(products, reach)
        lost += own * _near_products(shares, reach)
        plain += own
    return lagged / max(plain - lost, 1e-300), lost / max(plain, 1e-300)
