import time
import timeit
from pathlib import Path

import numpy as np
import pytest

try:
    from robhuber._runtime.counters import counting
except ModuleNotFoundError:  # the guard also runs these benchmarks on 0.1, whose modules lie flat
    from robhuber.counters import counting


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="folder with the real data")


@pytest.fixture
def data_file(request):
    def find(name):
        folder = request.config.getoption("--data")
        if folder is None or not (folder / name).exists():
            pytest.skip(f"needs {name} in the folder given by --data")
        return folder / name

    return find


def _warm_up(call):
    """Run once, after the other side's threads have gone to sleep; say how many rounds to time."""
    time.sleep(0.1)
    start = time.perf_counter()
    call()
    return int(np.clip(1.0 / (seconds := time.perf_counter() - start), 1 + 2 * (seconds < 3), 300))


@pytest.fixture
def measure(benchmark):
    """Benchmark a call, with its counts of work and, in the same run, a baseline's best time.

    Work that ``is_long`` runs once: it takes so long that warming up would not show.
    """

    def run(call, baseline=None, /, is_long=False, **notes):
        with counting() as counts:
            rounds = 1 if is_long else _warm_up(call)
        result = benchmark.pedantic(call, rounds=rounds)
        benchmark.extra_info.update(notes, counts=dict(counts))
        if baseline is not None:
            times = timeit.repeat(baseline, number=1, repeat=_warm_up(baseline))
            benchmark.extra_info["baseline"] = min(times)
        return result

    return run
