"""Warnings, attributed to the caller's line whichever public function it called."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_muted: ContextVar[tuple[type[Warning], ...]] = ContextVar("robhuber_muted", default=())


class ConvergenceWarning(UserWarning):
    """The matrix is positive definite, but its certificate is above ``tol``."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if issubclass(category, _muted.get()):
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("robhuber."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def muted(*categories: type[Warning]) -> Iterator[None]:
    """Drop our own warnings of these kinds. Unlike a filter, this reaches no other thread."""
    token = _muted.set((*_muted.get(), *categories))
    try:
        yield
    finally:
        _muted.reset(token)
