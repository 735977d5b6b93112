"""Compile kernels, and make ``parallel=True`` safe inside other people's programs."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic, register_jitable

from robhuber._runtime.arrays import Array
from robhuber._runtime.cache import cache_on_disk

# Sums may be reordered, which SIMD needs. NaN and inf keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
_OPTIONS = {"fastmath": _FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}
# Right after a BLAS call its threads still spin, and a parallel launch can lose a whole time
# slice to them. Work shorter than this many seconds therefore stays on one thread.
SHORT_WORK = 0.006
_SLAB_CELLS = 2**18  # 2 MB
_PASS_SECONDS = 1.5e-9  # for each cell that a plain pass reads, and writes to new memory
# Linux sets this flag, PF_FORKNOEXEC, on a process that still runs its parent's program.
_FORKED_WITHOUT_EXEC = 0x40

# Held during a parallel launch: Numba's workqueue layer aborts on two at once.
_pool_lock = threading.Lock()
_imported_in = os.getpid()
_pool_owner: int | None = None  # the last process known to have started Numba's threads itself


def kernel(
    function: Callable[..., Any], parallel: bool = False, allocates: bool = True
) -> Callable[..., Any]:
    """Compile ``function`` on its first call, and cache it on disk where that is possible.

    A kernel called from Python returns scalars only: boxing an array while Ctrl-C is pending
    raises SystemError. Kernels that call each other share a file, which keys the cache.
    """
    compiled = numba.njit(function, parallel=parallel, nogil=True, _nrt=allocates, **_OPTIONS)
    cache_on_disk(compiled, function)
    return compiled


def bare_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that allocates nothing, and so can skip the atomic count kept on each array view."""
    return kernel(function, allocates=False)


def inner_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `bare_kernel` that only kernels call. Without an entry from Python it compiles sooner."""
    return register_jitable(**_OPTIONS, _nrt=False)(function)


def lane_count(seconds: float) -> int:
    """How many lanes should share a job that takes one thread about this long.

    Asking Numba for its thread count starts its pool, after which the host's own parallel
    kernels die in any forked child. So it is asked last, when a launch is about to follow.
    """
    global _pool_owner
    if seconds < SHORT_WORK or numba.config.NUMBA_NUM_THREADS == 1:
        return 1
    if _pool_owner != os.getpid():
        if not _pool_has_started():
            _start_pool()
        elif _is_forked():  # the pool may be the parent's, and GNU OpenMP would kill us
            return 1
        _pool_owner = os.getpid()
    return int(numba.get_num_threads())


def _pool_has_started() -> bool:
    try:
        numba.threading_layer()
    except ValueError:
        return False
    return True


def _start_pool() -> None:
    start_method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if start_method is None:  # Numba has just fixed it, and the host could not set it later
        multiprocessing.set_start_method(None, force=True)


def _is_forked() -> bool:
    """Whether this process began as a copy of another. A spawned worker did not."""
    if os.getpid() != _imported_in:
        return True
    # The fork may have come before our import. Only Linux has a layer that is unsafe then.
    with suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        flags = int(after_name.split()[6])
        return bool(flags & _FORKED_WITHOUT_EXEC)
    return False


_one_lane: Any = None  # each `ParallelKernel` copies the loop below, with its own kernel here


def _every_lane(lanes: int, args: tuple) -> None:
    for lane in numba.prange(lanes):
        _one_lane(np.int64(lane), lanes, *args)


class ParallelKernel:
    """Runs ``function(lane, lanes, *args)`` for each lane, in parallel when that is safe.

    The function is a `bare_kernel`, and takes no tuples: Numba cannot hand those to its threads.
    A call on one lane compiles nothing else.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._one_lane = bare_kernel(function)
        # The loop takes the function's file and name, since those key the cache.
        code = _every_lane.__code__.replace(co_filename=function.__code__.co_filename)
        loop = FunctionType(code, globals() | {"_one_lane": self._one_lane})
        loop.__qualname__ = f"{function.__qualname__}_in_parallel"
        self._every_lane = kernel(loop, parallel=True)

    def __call__(self, lanes: int, *args: Any) -> None:
        # The lanes may have been counted long ago, by the parent of a forked process.
        if lanes == 1 or lane_count(np.inf) == 1 or not _pool_lock.acquire(blocking=False):
            for lane in range(lanes):
                self._one_lane(lane, lanes, *args)
            return
        try:
            self._every_lane(lanes, args)
        finally:
            _pool_lock.release()


def _interpreted_ticket(counter: Array) -> int:
    counter[0] += 1
    return counter[0] - 1


@intrinsic
def _compiled_ticket(typing_context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw(
            "add", address, context.get_constant(counter.dtype, 1), "monotonic"
        )

    return counter.dtype(counter), generate


# In a kernel: add 1 to ``counter[0]``, and return what it was. No two lanes get the same number.
next_ticket = _interpreted_ticket if numba.config.DISABLE_JIT else _compiled_ticket


def in_slabs(
    work: Callable[[slice], object], count: int, length: int, cell_seconds: float = _PASS_SECONDS
) -> None:
    """Call ``work`` on slices of ``count`` rows of this ``length``, several at a time.

    The lanes are Python's threads, so a pass can mix NumPy with kernels, and compiles nothing
    more. The slices do not depend on the lanes, and each stays in cache.
    """
    step = max(_SLAB_CELLS // length, 1)
    slabs = [slice(first, min(first + step, count)) for first in range(0, count, step)]
    lanes = lane_count(cell_seconds * count * length) if len(slabs) > 1 else 1
    if lanes == 1:
        list(map(work, slabs))
        return
    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(work, slabs))
