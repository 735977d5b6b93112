"""``lam`` and ``alpha``, which have one value per entry, held without a d x d array."""

from dataclasses import dataclass

import numpy as np

from robhuber._runtime.arrays import Array


@dataclass(frozen=True)
class Level:
    """Entry ``(k, l)`` is ``base * unit[k] * unit[l]``, with ``base`` a float or a matrix."""

    base: float | Array
    unit: Array | None = None

    @property
    def is_infinite(self) -> bool:
        return bool(np.isinf(self.base).all())

    def least(self, columns: Array) -> float:
        """A lower bound on the values among these columns."""
        base = (
            self.base if isinstance(self.base, float) else self.base[np.ix_(columns, columns)].min()
        )
        return base if self.unit is None else base * self.unit[columns].min() ** 2

    def at(self, rows: Array, cols: Array) -> Array:
        if isinstance(self.base, float):
            values = np.empty(np.broadcast(rows, cols).shape)
            values.fill(self.base)
        else:
            values = self.base[rows, cols]
        if self.unit is not None:
            values *= self.unit[rows] * self.unit[cols]
        return values

    def tile(self, rows: Array, cols: Array) -> tuple[Array, Array]:
        """``(table, factors)``: row k of the tile is ``table[k] * factors[k]``.

        For a float base the table has a single row, which serves them all.
        """
        is_float = isinstance(self.base, float)
        table = Level(self.base).at(rows[:1, None] if is_float else rows[:, None], cols)
        if self.unit is None:
            return table, np.ones(rows.size)
        return table * self.unit[cols], self.unit[rows]
