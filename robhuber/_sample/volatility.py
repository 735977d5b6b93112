"""Each column's volatility through time, from its earlier rows alone.

With s the capped squares of a column, over their mean, and a = 2 ** (-1 / half_life),

    m_0 = 1,    m_{t+1} = a m_t + (1 - a) s_t,    u_t = 0.7 m_t + 0.3,

and the variance of row t is u_t ** 0.7 times (the columns' mean u_t) ** 0.3. The fixed 0.3 is the
pull to the usual level that a GARCH model has. The columns' mean is far less noisy than any one.
"""

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import kernel

_RECENT_SHARE, _COMMON_SHARE = 0.7, 0.3
# In variances. A jump in one column, such as on its earnings, says little of the next rows.
_CAP = 5.0
_MEDIAN_SQUARE = 0.455  # of a Gaussian
_MOST_ROW_SIZE = 25.0  # in variances: a larger row is more likely an error than a crash
_NEARBY_ROWS = 21


def capped_squares(cells: Array, moves: Array) -> Array:
    """The squares of centred columns of unit scale, each with a mean of 1. Both are (d, n).

    A square is capped unless its row, or the nearby rows of its column, are large too. Where the
    mask ``moves`` is False a column tells nothing, and takes the size of the others.
    """
    from scipy.ndimage import uniform_filter1d  # slow to import, and seldom needed

    counts = moves.sum(axis=0)
    squares = np.where(moves, np.square(cells), 0.0)
    # A column that is not there sorts first, and the lower of two middle cells is taken.
    middle = np.sort(squares, axis=0)[-1 - counts // 2, np.arange(counts.size)]
    row_size = np.clip(middle / _MEDIAN_SQUARE, 1.0, _MOST_ROW_SIZE)
    nearby = uniform_filter1d(np.minimum(squares, _CAP), _NEARBY_ROWS, axis=1)
    np.minimum(squares, _CAP * np.maximum(row_size, nearby), out=squares)

    squares *= _ratio(moves.sum(axis=1), squares.sum(axis=1))[:, None]
    if not moves.all():
        common = _ratio(squares.sum(axis=0), counts)
        # A column that was there only in calm rows has a calm mean.
        squares *= _ratio(np.einsum("ki,i->k", moves, common), squares.sum(axis=1))[:, None]
        squares = np.where(moves, squares, common)
    return squares * _ratio(np.array(counts.size), squares.sum(axis=1))[:, None]


def _ratio(above: Array, below: Array) -> Array:
    return np.divide(above, below, out=np.ones(below.shape), where=below > 0)


@kernel
def _follow(squares: Array, decay: float, out: Array) -> None:
    for k in range(len(squares)):
        mean, out[k, 0] = 1.0, 1.0
        for i in range(squares.shape[1]):
            mean = decay * mean + (1 - decay) * squares[k, i]
            out[k, i + 1] = _RECENT_SHARE * mean + (1 - _RECENT_SHARE)


def log_variances(squares: Array, half_life: float) -> Array:
    """Of shape (d, n + 1): for each row, and then for the next one. The usual level is 0."""
    own = np.empty((len(squares), squares.shape[1] + 1))
    _follow(np.ascontiguousarray(squares), 0.5 ** (1 / half_life), own)
    common = np.log(own.mean(axis=0))
    return (1 - _COMMON_SHARE) * np.log(own) + _COMMON_SHARE * common
