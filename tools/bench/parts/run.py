"""What `kernelcache run` adds to a job that does nothing: medians of the whole commands, which take turns."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = [sys.executable, "-c", "pass"]


def seconds_of(command, environment):
    """Returns the wall time, and the CPU time with children."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, env=environment, stderr=subprocess.DEVNULL, check=True)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"wall": wall, "CPU": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    run = [Path(sys.executable).with_name("kernelcache"), "run"]
    commands = {"alone": JOB, "run": [*run, "--", *JOB], "run --job NAME": [*run, "--job", "a", "--", *JOB]}
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
        environment["KERNELCACHE_DIR"] = folder
        rounds = [
            {name: seconds_of(each, environment) for name, each in commands.items()} for _ in range(options.rounds)
        ]
    for clock in ("wall", "CPU"):
        for name in commands:
            median = statistics.median(each[name][clock] for each in rounds)
            ratio = statistics.median(each[name][clock] / each["alone"][clock] for each in rounds)
            print(f"{name}, {clock} time: {median * 1000:.1f} ms, {ratio:.2f} times `python -c pass`")


if __name__ == "__main__":
    main()
