"""What a hit costs in a small store and in a large one, and what `ls` and `stats` read."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time

from rich.progress import track

import kernelcache as kc

ROUNDS, HITS = 30, 100
COMMAND = """
import sys, time
from kernelcache.cli.main import main
def bytes_read():
    return int(open("/proc/self/io").readline().split()[1])
records = []
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".kce") and records.append(args[0]))
before, started = bytes_read(), time.perf_counter()
main(sys.argv[1:], standalone_mode=False)
print(time.perf_counter() - started, bytes_read() - before, len(records), file=sys.stderr)
"""


def key(number):
    return kc.Key({"source": str(number)}, "sm_90", "benchmark")


def fill(folder, count, size):
    cache = kc.Cache(folder, max_size="1TB")
    for number in track(range(count), f"Storing {count:,} entries", transient=True, disable=not sys.stdout.isatty()):
        cache.insert(kc.Entry(key(number), random.randbytes(size), name=f"kernel_{number}"))


def hit_seconds(folder, count):
    """Distinct keys through a new Cache, so that none is a memory hit."""
    cache, keys = kc.Cache(folder), [key(number) for number in random.sample(range(count), HITS)]
    started = time.perf_counter()
    found = [cache.get(each) for each in keys]
    seconds = time.perf_counter() - started
    assert all(found)
    return seconds / HITS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--size", type=int, default=10_000, help="bytes in each binary")
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        stores = {small: HITS, large: options.entries}
        for folder, count in stores.items():
            fill(folder, count, options.size)
        rounds = [[hit_seconds(folder, count) for folder, count in stores.items()] for _ in range(ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds)]
        for count, median, times in zip(stores.values(), medians, zip(*rounds)):
            print(f"hit at {count:,} entries: {median * 1e6:.0f} us ({min(times) * 1e6:.0f} to {max(times) * 1e6:.0f})")
        print(f"ratio: {medians[1] / medians[0]:.2f}")
        print(f"binaries in the large store: {options.entries * options.size / 1e6:,.0f} MB")
        for command in ("ls", "stats --json"):
            done = subprocess.run(
                [sys.executable, "-c", COMMAND, "--dir", large, *command.split()],
                capture_output=True,
                text=True,
                check=True,
            )
            seconds, read, records = done.stderr.split()
            print(f"{command}: {float(seconds):.2f} s, {int(read) / 1e6:.1f} MB read, {records} records opened")


if __name__ == "__main__":
    main()
