"""The guard, end to end, on a copy of the project with a change planted in it."""

import shutil
import subprocess
import sys

import pytest

from bench.running import ROOT

FLAT_LAYOUT = "964ad13"  # release 0.1

# Appended to the package, so that the tests depend on no line of its source.
WRAPPER = """
_estimate = estimate
def estimate(X, lam, **options):
    {}
    return _estimate(X, lam, **options)
"""
NEW_CALL = """
@pytest.mark.parametrize("case", ["mcp-usual"])
def test_new(benchmark, measure, case):
    benchmark.extra_info["answer"] = measure(robhuber.new_call)
"""


@pytest.fixture
def project(tmp_path):
    for folder in ("robhuber", "bench"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=lambda *_: ["__pycache__"])
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "base"]):
        subprocess.run([*git, *step], check=True)
    return tmp_path


def append(path, text):
    path.write_text(path.read_text() + text)


def guard(folder, *arguments):
    command = [sys.executable, "-m", "bench.guard", "-k", "mcp and usual", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "planted, verdict",
    [
        ("__import__('time').sleep(0.02)", "| slower |"),
        ("lam *= 1.1", "different answer"),
        ("_estimate(X, lam, **options)", "more entries"),
    ],
)
def test_a_planted_fault_fails(project, planted, verdict):
    append(project / "robhuber" / "__init__.py", WRAPPER.format(planted))
    done = guard(project)
    assert verdict in done.stdout
    assert done.returncode == 1


def test_a_call_that_the_revision_lacks_is_new(project):
    append(project / "robhuber" / "__init__.py", "def new_call(): return 1.0\n")
    append(project / "bench" / "test_calls.py", NEW_CALL)
    done = guard(project, "--absolute", "0.01")
    assert "1 compared, 1 new, 0 with faults" in done.stdout
    assert done.returncode == 0


def test_the_flat_layout_is_timed():
    if subprocess.run(["git", "cat-file", "-e", FLAT_LAYOUT], cwd=ROOT).returncode:
        pytest.skip("needs the project's history")
    assert "1 compared, 0 new" in guard(ROOT, FLAT_LAYOUT).stdout
