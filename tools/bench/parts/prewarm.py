"""How much faster two cores prewarm than one: the example's kernels, for four GPUs, into an empty store."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/train_mlp.py"
TARGETS = "sm_80,sm_86,sm_90,sm_100"


def kernelcache(*arguments):
    """Seconds for the whole command, start-up included."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, "-m", "kernelcache", "--dir", store, *map(str, arguments)]
        started = time.perf_counter()
        subprocess.run(command, env=environment | {"CUDA_CACHE_DISABLE": "1"}, check=True, capture_output=True)
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        recording = f"{folder}/recording.kcb"
        kernelcache("run", "--record", recording, "--", sys.executable, EXAMPLE, "--steps", "1")
        prewarm = ("prewarm", "--target", TARGETS, "--from", recording, "-o", f"{folder}/out.kcb")
        one, two = zip(*[[kernelcache(*prewarm, "-j", jobs) for jobs in (1, 2)] for _ in range(rounds)])
    for label, times in (("-j 1", one), ("-j 2", two)):
        print(f"{label}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"speed-up: {statistics.median(one) / statistics.median(two):.2f}")


if __name__ == "__main__":
    main()
