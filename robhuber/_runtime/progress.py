"""Tell the caller how long work is going: through a callback, or a tqdm bar."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from numba.core import event

# The default bar stays away from work shorter than this many seconds.
_PATIENCE = 2.0
COMPILING = "compiling, on first use only"
_USUAL_COMPILING = 10.0  # seconds. What is left is not known, so the bar nears its end this fast.


class Progress(NamedTuple):
    """What a ``progress`` callback receives. ``done`` is fractional within a long step."""

    task: str
    done: float
    total: float


Reporter = Callable[[str, float, float], object]
ProgressOption = bool | Callable[[Progress], object] | None


def silent(task: str, done: float, total: float) -> None:
    """The reporter that reports nothing."""


@cache
def _guest_tqdm() -> Any:
    """A subclass of tqdm that leaves the host as it was."""
    from tqdm.auto import tqdm
    from tqdm.std import TqdmDefaultWriteLock

    class GuestTqdm(tqdm):
        monitor_interval = 0  # or a watcher thread would outlive the bar

    # The default adds a process lock to this one, which fixes multiprocessing's start method.
    GuestTqdm.set_lock(TqdmDefaultWriteLock.th_lock)
    return GuestTqdm


class _Bar:
    def __init__(self, forced: bool) -> None:
        self._forced = forced
        self._due = time.monotonic() + (0.0 if forced else _PATIENCE)
        self._bar: Any = None
        self._task = ""

    def __call__(self, task: str, done: float, total: float) -> None:
        if time.monotonic() < self._due:
            return
        if not self._forced and task != self._task and find_spec("tqdm") is None:
            if task == COMPILING:
                print(f"robhuber is {task}", file=sys.stderr)
                self._due = float("inf")
            self._task = task
            return
        if task != self._task:
            self.close()
            layout = "{l_bar}{bar}| {elapsed}"
            self._bar = _guest_tqdm()(
                desc=task, total=total, leave=False, bar_format=layout, miniters=0
            )
            self._task = task
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _CompileWatch(event.Listener):
    """Reports after each kernel that this thread compiles, once they have taken long together."""

    def __init__(self, report: Reporter) -> None:
        self._report, self._thread = report, threading.get_ident()
        self._starts: list[float] = []  # kernels compile the kernels that they call
        self._spent = 0.0

    def on_start(self, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self._starts.append(time.monotonic())

    def on_end(self, _: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        seconds = time.monotonic() - self._starts.pop()
        if not self._starts:
            self._spent += seconds
            if self._spent > _PATIENCE:
                self._report(COMPILING, -math.expm1(-self._spent / _USUAL_COMPILING), 1.0)


def _watching(report: Reporter) -> AbstractContextManager[Any]:
    return event.install_listener("numba:compile", _CompileWatch(report))


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(getattr(sys.stderr, "isatty", bool)())


@contextmanager
def reporting(progress: ProgressOption) -> Iterator[Reporter]:
    if callable(progress):

        def report(task: str, done: float, total: float) -> None:
            progress(Progress(task, done, total))

        with _watching(report):
            yield report
    elif progress not in (None, True, False):
        raise TypeError(f"progress must be None, True, False or a callable, got {progress!r}")
    elif progress or (progress is None and _is_interactive()):
        bar = _Bar(forced=bool(progress))
        try:
            with _watching(bar):
                yield bar
        finally:
            bar.close()
    else:
        yield silent
