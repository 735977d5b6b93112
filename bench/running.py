"""Run benchmark files in a fresh process, and write tables."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
ONE_CORE = dict.fromkeys(("NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")


def run_benchmarks(arguments, folder=ROOT, env=None):
    """Whether all checks passed, and each finished benchmark's notes and best ``seconds``."""
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch) / "results.json"
        command = [sys.executable, "-m", "pytest", "-q", "--benchmark-quiet", *arguments]
        done = subprocess.run(
            [*command, f"--benchmark-json={saved}"], cwd=folder, env=os.environ | (env or {})
        )
        results = json.loads(saved.read_text() or "{}") if saved.exists() else {}
    return done.returncode == 0, {
        entry["name"]: entry["extra_info"] | {"seconds": entry["stats"]["min"]}
        for entry in results.get("benchmarks", [])
    }


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write_page(name, **parts):
    """Fill ``bench/templates/<name>`` and save it under ``docs/``."""
    template = (ROOT / "bench" / "templates" / name).read_text()
    (ROOT / "docs" / name).write_text(template.format(**parts))


def save_figure(figure, name):
    (ROOT / "docs" / "figures").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "figures" / name, dpi=90, metadata={"Software": None})
