"""Counts of the expensive operations. Unlike timings, they are free of noise."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_active: ContextVar[Counter[str] | None] = ContextVar("robhuber_counts", default=None)


def count(operation: str, times: int = 1) -> None:
    counts = _active.get()
    if counts is not None:
        counts[operation] += times


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Count this thread's work.

    The keys are ``entries`` (exact evaluations), ``cholesky``, ``eigh``, and ``linearised``
    (steps that reused an eigendecomposition).
    """
    counts: Counter[str] = Counter()
    token = _active.set(counts)
    try:
        yield counts
    finally:
        _active.reset(token)
