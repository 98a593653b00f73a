"""demo."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import click

from kernelcache.cli import output
from kernelcache.support.units import format_seconds

_COUNTERS = ("compiles", "misses", "disk_hits", "memory_hits", "errors")


@click.command()
def demo() -> None:
    """Run a workload in two fresh processes, and show cold beside warm. It uses a temporary cache."""
    with tempfile.TemporaryDirectory(prefix="kernelcache-demo-") as folder:
        cold, warm = (_run(folder) for _ in output.progress(range(2), "Running cold, then warm"))
    rows = [
        (first["name"], first["target"], first["what"], *_compared(first["seconds"], second["seconds"]))
        for first, second in zip(cold["rows"], warm["rows"])
    ]
    if rows:
        totals = _compared(*(sum(row["seconds"] for row in run["rows"]) for run in (cold, warm)))
        header = ("FUNCTION", "TARGET", "TIMED", "COLD", "WARM", "SPEED-UP")
        output.table(header, [*rows, ("total", "", "", *totals)], right=(3, 4, 5))
        output.line()
        counts = [(name, str(cold["stats"][name]), str(warm["stats"][name])) for name in _COUNTERS]
        output.table(("COUNTER", "COLD", "WARM"), counts, right=(1, 2))
        output.line()
    output.lines("\n".join(cold["notes"]))
    sys.exit(0 if rows else 1)


def _compared(cold: float, warm: float) -> tuple[str, str, str]:
    return format_seconds(cold), format_seconds(warm), f"{cold / warm:.0f}x"


def _run(folder: str) -> Any:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    # NVRTC's own cache would make the cold run look better than it is.
    environment |= {"KERNELCACHE_DIR": folder, "KERNELCACHE_CONFIG": "none", "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-m", "kernelcache.cli.demo_workload"]
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if finished.returncode:
        raise click.ClickException(f"the demo's workload failed with status {finished.returncode}")
    return json.loads(finished.stdout.splitlines()[-1])
