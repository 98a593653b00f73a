"""The workers of stress.py, and the process that starts, interrupts and kills them.

Every kernel that a worker gets is checked: artifacts by their bytes, jitted functions by their results.
"""

import functools
import json
import mmap
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback

import numpy as np
from click.testing import CliRunner

import kernelcache as kc
from kernelcache.cli.main import main as command_line
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote import circuit_breaker
from kernelcache.workflows.run.prefetch import Prefetch
from kernelcache.workflows.sharing.shared_runs import breakers_for

TALLIES = ("right", "wrong", "failed", "interrupted", "killed")
ARTIFACTS = 300
# A worker moves to another store and remote after this many calls.
SPELL = 500
EXIT_SECONDS = 120


class Tallies:
    """Counts in a file that all processes map. Each has its own slot, since a killed one could take a lock with it."""

    def __init__(self, path):
        with open(path, "r+b") as file:
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def add(self, slot, name):
        self._counts[slot * len(TALLIES) + TALLIES.index(name)] += 1

    def total(self, name):
        return sum(self._counts[TALLIES.index(name) :: len(TALLIES)])


@functools.cache
def artifact(number):
    chance = random.Random(number)
    (size,) = chance.choices([200, 20_000, 300_000], [12, 7, 1])
    return kc.Key({"source": str(number)}, "sm_90", "stress"), chance.randbytes(size)


class Worker:
    def __init__(self, plan, seed):
        self.plan, self.chance = plan, random.Random(seed)
        self.is_calling = False
        self.prefetch = None

    def work(self, tallies, slot):
        signal.signal(signal.SIGINT, self.interrupt)
        actions = [self.read, self.write, self.run_kernel, self.look_after]
        while not os.path.exists(self.plan["stop"]):
            self.move()
            for action in self.chance.choices(actions, [2500, 2500, 2, 1], k=SPELL):
                tallies.add(slot, self.outcome_of(action))
            if self.prefetch:
                self.prefetch.stop()
                self.prefetch.wait()

    def interrupt(self, *_):
        if self.is_calling:
            self.is_calling = False
            raise KeyboardInterrupt

    def outcome_of(self, action):
        try:
            self.is_calling = True
            try:
                is_right = action()
            finally:
                self.is_calling = False
        except KeyboardInterrupt:
            return "interrupted"
        except Exception:
            traceback.print_exc()
            return "failed"
        return "right" if is_right else "wrong"

    def move(self):
        """Becomes a job on any node, with any remote or none, and sometimes with a prefetch beside it."""
        os.environ["KERNELCACHE_DIR"] = self.chance.choice(self.plan["stores"])
        os.environ["KERNELCACHE_REMOTE"] = self.chance.choice(["", *self.plan["remotes"]])
        self.used, self.held, self.prefetch = {}, None, None
        if os.environ["KERNELCACHE_REMOTE"] and self.chance.random() < 0.1:
            settings, used = read_settings(), self.used
            store = store_in(choose_folder(settings.directory))
            (breaker,) = breakers_for(store.folder, settings)
            self.prefetch = Prefetch("stress", breaker, settings, store, lambda: list(used))
            self.prefetch.start()

    def pick(self):
        """As in a job, a few kernels are asked for far more often than the rest."""
        key, binary = artifact(int(ARTIFACTS * self.chance.random() ** 4))
        self.used[key.id] = True
        return key, binary

    def cache(self):
        """Returns a cache with nothing in memory, so that each call goes to the store."""
        if self.held:
            self.held._tiers.table.clear()
        else:
            self.held = kc.Cache()
        return self.held

    def read(self):
        key, binary = self.pick()
        found = self.cache().get(key)
        return found is None or found.binary == binary

    def write(self):
        key, binary = self.pick()
        return self.cache().get_or_compile(key, lambda: binary).binary == binary

    def run_kernel(self):
        ufunc = self.chance.choice([np.negative, np.square, np.floor, np.sign])
        x = np.linspace(-3, 3, self.chance.randrange(2, 50))
        return np.array_equal(kc.jit(ufunc, cache=self.cache())(x), ufunc(x))

    def look_after(self):
        commands = [["prune", "--max-size", "1MB"], ["verify", "--fix"], ["ls"], ["stats"], ["clear", "--yes"]]
        (command,) = self.chance.choices(commands, [4, 2, 1, 4, 1])
        result = CliRunner().invoke(command_line, command, catch_exceptions=False)
        if "Aborted!" in result.output:
            raise KeyboardInterrupt
        # `verify` exits with 1 when it has found what was damaged on purpose.
        if result.exit_code and not (command[0] == "verify" and "removed" in result.output):
            raise RuntimeError(result.output)
        return True


def supervise(plan):
    """Keeps the workers going until the stop file is there. The first is never killed, so that a hang would show."""
    context, chance, tallies = (
        multiprocessing.get_context("fork"),
        random.Random(plan["seed"]),
        Tallies(plan["tallies"]),
    )
    own_slot, *slots = range(plan["slots"])
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def started(slot):
        worker = context.Process(target=Worker(plan, chance.random()).work, args=(tallies, slot))
        worker.start()
        return worker

    def ended(worker, expected):
        if worker.exitcode not in expected:
            print(f"A worker ended with {worker.exitcode}", file=sys.stderr)
            tallies.add(own_slot, "failed")

    workers, parent = {slot: started(slot) for slot in slots}, os.getppid()
    while not os.path.exists(plan["stop"]) and os.getppid() == parent:
        time.sleep(chance.uniform(0, 0.3))
        slot = chance.choice(slots)
        if chance.random() < 0.05 and (slot != slots[0] or len(slots) == 1):
            workers[slot].kill()
            workers[slot].join()
            ended(workers[slot], (0, -signal.SIGKILL))
            tallies.add(own_slot, "killed")
            workers[slot] = started(slot)
        elif workers[slot].is_alive():
            os.kill(workers[slot].pid, signal.SIGINT)
    for worker in workers.values():
        worker.join(EXIT_SECONDS)
        ended(worker, (0,))
        worker.kill()


if __name__ == "__main__":
    # So that a worker sees a remote return many times in one run.
    circuit_breaker.BACK_OFF_SECONDS = 0.05
    supervise(json.loads(sys.argv[1]))
