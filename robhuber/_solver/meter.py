"""The progress of a solve."""

import math
from collections.abc import Callable

from robhuber._runtime.progress import Reporter

# A gap usually ends well under tol, as the certificate amplifies it. The scale allows for that.
_BEYOND_TOL = 100


class Meter:
    """Counts columns solved; within a block, by how far its gap has fallen toward tol."""

    def __init__(self, report: Reporter, total: int, tol: float, task: str = "fitting") -> None:
        self._report, self._total, self._task = report, total, task
        self._digits = math.log(min(tol, 0.1) / _BEYOND_TOL)
        self._done = self._size = 0
        self._share = 0.0

    def start(self, size: int) -> Callable[[float], None]:
        """Begin a block of this many columns. Returns what to call with each sweep's gap."""
        self._done, self._size, self._share = self._done + self._size, size, 0.0
        return self._on_sweep

    def _on_sweep(self, gap: float) -> None:
        # Work that brings no smaller gap still counts for a little, so that the bar never stands.
        crept = self._share + (1 - self._share) / 1000
        self._share = max(crept, min(math.log(gap + 1e-300) / self._digits, 0.99))
        self._report(self._task, self._done + self._share * self._size, self._total)

    def finish(self) -> None:
        self._report(self._task, self._total, self._total)
