"""The sizes of the work, and how a probe is run."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
UNITS = {"ms": 1e3, "µs": 1e6, "MB": 1e-6}
# Rows, columns, and calls in a batch.
HOT = (2, 8, 300)
LARGE = (4096, 1024)
GPU_LARGE = (16384, 4096)
# How many, and the bytes in each.
SMALL_ENTRIES = (500, 10_000)
SHAPES = 100_000


def run_probe(folder, store, words, variables=None):
    """Runs a probe in a new process, on the cache folder `store` under `folder`, and returns its figures."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith(("KERNELCACHE_", "CUPY_"))}
    # Where there is a driver, NVRTC has a cache of its own, which would make a cold start warm.
    environment |= {"BENCH_FOLDER": str(folder), "KERNELCACHE_DIR": f"{folder}/{store}", "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, HERE / "probes.py", *map(str, words)]
    done = subprocess.run(command, env=environment | (variables or {}), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
