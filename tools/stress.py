"""Readers, writers, pruning, clearing and random kills on one small store, for a bounded time.

Every kernel that a worker gets is checked: artifacts by their bytes, jitted functions by their results.
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback

import numpy as np
from click.testing import CliRunner

import kernelcache as kc
from kernelcache.cli.main import main as command_line

TALLIES = ("calls", "wrong", "failed")
ARTIFACTS = 300
LIMIT = "3MB"
UFUNCS = (np.negative, np.square, np.floor, np.sign)


def artifact(number):
    chance = random.Random(number)
    return kc.Key({"source": str(number)}, "sm_90", "stress"), chance.randbytes(chance.choice([200, 20_000, 300_000]))


def read(cache, chance):
    key, binary = artifact(chance.randrange(ARTIFACTS))
    found = cache.get(key)
    return found is None or found.binary == binary


def write(cache, chance):
    key, binary = artifact(chance.randrange(ARTIFACTS))
    return cache.get_or_compile(key, lambda: binary).binary == binary


def run_kernel(cache, chance):
    ufunc, x = chance.choice(UFUNCS), np.linspace(-3, 3, chance.randrange(2, 50))
    return np.array_equal(kc.jit(ufunc, cache=cache)(x), ufunc(x))


def look_after(cache, chance):
    commands = [["prune", "--max-size", "1MB"], ["verify"], ["ls"], ["stats"], ["clear", "--yes"]]
    result = CliRunner().invoke(command_line, chance.choices(commands, [4, 4, 2, 2, 1])[0], catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.output)
    return True


def work(seed, tallies, slot, deadline):
    chance = random.Random(seed)
    while time.monotonic() < deadline:
        action = chance.choices([read, write, run_kernel, look_after], [100, 100, 2, 1])[0]
        outcome = "calls"
        try:
            # A new Cache has nothing in memory, so each call goes to the store.
            if not action(kc.Cache(), chance):
                outcome = "wrong"
        except Exception:
            traceback.print_exc()
            outcome = "failed"
        tallies[slot * len(TALLIES) + TALLIES.index(outcome)] += 1


def stress(options):
    context, chance = multiprocessing.get_context("fork"), random.Random(options.seed)
    # Without a lock, which a killed worker could take with it. Each worker has its own slot.
    tallies = context.RawArray("q", options.workers * len(TALLIES))
    deadline = time.monotonic() + options.seconds

    def started(slot):
        worker = context.Process(target=work, args=(chance.random(), tallies, slot, deadline), daemon=True)
        worker.start()
        return worker

    workers = [started(slot) for slot in range(options.workers)]
    kills = crashes = 0
    while time.monotonic() < deadline - 0.5:
        time.sleep(chance.uniform(0, 0.3))
        slot = chance.randrange(options.workers)
        workers[slot].kill()
        workers[slot].join()
        crashes += workers[slot].exitcode not in (0, -signal.SIGKILL)
        workers[slot] = started(slot)
        kills += 1
    for worker in workers:
        worker.join(60)
        crashes += worker.exitcode != 0
    right, wrong, failed = (sum(tallies[at :: len(TALLIES)]) for at in range(len(TALLIES)))
    return right + wrong + failed, kills, wrong, failed + crashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kernelcache-stress-") as folder:
        for name in [name for name in os.environ if name.startswith("KERNELCACHE_")]:
            del os.environ[name]
        # The compilers' scratch folders go here too, as a killed worker cannot remove its own.
        tempfile.tempdir = folder
        os.environ |= {"KERNELCACHE_DIR": folder, "KERNELCACHE_MAX_SIZE": LIMIT, "KERNELCACHE_LOG": "error"}
        calls, kills, wrong, failed = stress(options)
        report, verdict = (CliRunner().invoke(command_line, [command]) for command in ("stats", "verify"))
    print(report.output + verdict.output)
    print(f"{calls:,} calls by {options.workers} workers, {kills} kills: {wrong} wrong kernels, {failed} failed calls")
    raise SystemExit(bool(wrong or failed or verdict.exit_code or not calls))


if __name__ == "__main__":
    main()
