"""Penalties. The solver sees one only as the ramp that its slope, the entry's weight, follows."""

import math
from dataclasses import dataclass
from typing import ClassVar

Ramp = tuple[float, float]


@dataclass(frozen=True)
class Penalty:
    """Base of the penalties whose slope is ``lam`` up to ``start * lam``, then falls to 0."""

    @property
    def ramp(self) -> Ramp:
        """``(start, end)``, in units of ``lam``: between the two the slope falls in a line."""
        raise NotImplementedError

    @property
    def concavity(self) -> float:
        """How fast the slope falls. A loss with more curvature keeps the objective convex."""
        start, end = self.ramp
        if math.isinf(start):
            return 0.0
        return 1 / (end - start) if end > start else math.inf


@dataclass(frozen=True)
class L1(Penalty):
    """The lasso penalty: slope ``lam`` everywhere."""

    @property
    def ramp(self) -> Ramp:
        return math.inf, math.inf


@dataclass(frozen=True)
class _Concave(Penalty):
    a: float
    _lower_limit: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        if not self._lower_limit < self.a < math.inf:
            raise ValueError(
                f"{type(self).__name__}: a must be finite and above {self._lower_limit:g}, "
                f"got {self.a}"
            )


@dataclass(frozen=True)
class SCAD(_Concave):
    """Slope ``min(lam, max(a lam - x, 0) / (a - 1))`` (Fan and Li, 2001), with ``a > 1``."""

    a: float = 3.7
    _lower_limit: ClassVar[float] = 1.0

    @property
    def ramp(self) -> Ramp:
        return 1.0, float(self.a)


@dataclass(frozen=True)
class MCP(_Concave):
    """Slope ``max(lam - x / a, 0)`` (Zhang, 2010), with ``a > 0``."""

    a: float = 3.0

    @property
    def ramp(self) -> Ramp:
        return 0.0, float(self.a)


@dataclass(frozen=True)
class CappedL1(_Concave):
    """Slope ``lam`` below ``a lam`` and 0 from there on, with ``a > 0``."""

    a: float = 3.0

    @property
    def ramp(self) -> Ramp:
        return float(self.a), float(self.a)


BY_NAME = {"scad": SCAD(), "mcp": MCP(), "capped_l1": CappedL1(), "l1": L1()}


def as_penalty(penalty: str | Penalty) -> Penalty:
    if isinstance(penalty, Penalty):
        return penalty
    if not isinstance(penalty, str) or penalty not in BY_NAME:
        raise ValueError(
            f"penalty must be one of {', '.join(map(repr, BY_NAME))}, or an object such as "
            f"robhuber.SCAD(a); got {penalty!r}"
        )
    return BY_NAME[penalty]
