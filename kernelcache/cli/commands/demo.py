"""demo."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import click

from kernelcache.cli.formatting import output
from kernelcache.support.units import counted, format_seconds

_COUNTERS = ("compiles", "misses", "disk_hits", "memory_hits", "errors")


@click.command()
def demo() -> None:
    """Show a cold start, a warm one, a second node and a miss.

    It uses a temporary cache, and a temporary folder as the remote.
    """
    with tempfile.TemporaryDirectory(prefix="kernelcache-demo-") as folder:
        nodes = output.progress(["first", "first", "second"], "Running cold, warm, and on a second node")
        cold, warm, second = (_run(folder, node) for node in nodes)
    rows = [
        (first["name"], first["target"], first["what"], *_compared(first["seconds"], again["seconds"]))
        for first, again in zip(cold["rows"], warm["rows"])
    ]
    if rows:
        totals = _compared(*(sum(row["seconds"] for row in run["rows"]) for run in (cold, warm)))
        header = ("FUNCTION", "TARGET", "TIMED", "COLD", "WARM", "SPEED-UP")
        output.table(header, [*rows, ("total", "", "", *totals)], right=(3, 4, 5))
        output.line()
        counts = [(name, str(cold["stats"][name]), str(warm["stats"][name])) for name in _COUNTERS]
        output.table(("COUNTER", "COLD", "WARM"), counts, right=(1, 2))
        output.line()
        _print_second_node(second)
    output.lines("\n".join(cold["notes"]))
    sys.exit(0 if rows else 1)


def _print_second_node(run: Any) -> None:
    hits, compiles = counted(run["stats"]["remote_hits"], "hit"), counted(run["stats"]["compiles"], "compile")
    seconds = format_seconds(sum(row["seconds"] for row in run["rows"]))
    output.line(f"A second node, with an empty cache and the same remote: {hits}, {compiles}, {seconds}.")
    if run["miss"]:
        output.line("There softmax is then given float64:")
        output.lines(run["miss"], indent="  ")
    output.line()


def _compared(cold: float, warm: float) -> tuple[str, str, str]:
    return format_seconds(cold), format_seconds(warm), f"{cold / warm:.0f}x"


def _run(folder: str, node: str) -> Any:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    # NVRTC's own cache would make the cold run look better than it is.
    environment |= {"CUDA_CACHE_DISABLE": "1", "KERNELCACHE_CONFIG": "none", "KERNELCACHE_REMOTE_TIMEOUT": "30"}
    environment |= {"KERNELCACHE_DIR": f"{folder}/{node}", "KERNELCACHE_REMOTE": f"{folder}/remote"}
    command = [
        sys.executable,
        "-m",
        "kernelcache.cli.commands.demo_workload",
        *(["--miss"] if node == "second" else []),
    ]
    # Its errors are shown afterwards, so that Ctrl-C shows no traceback.
    finished = subprocess.run(command, env=environment, capture_output=True, check=False)
    click.echo(finished.stderr.decode(errors="replace"), err=True, nl=False)
    if finished.returncode:
        raise click.ClickException(f"the demo's workload failed with status {finished.returncode}")
    return json.loads(finished.stdout.splitlines()[-1])
