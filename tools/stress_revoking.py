"""The part of stress.py that revokes builds while jobs run, and while nodes push and export what they hold.

Each build has bytes of its own. No job may get one that was known when a `revoke` began, if that ended before the job
started. Its remotes are its own and stay up, since a node that cannot ask goes by the last list that it saw.
"""

import os
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import kernelcache as kc
from tests import servers

KERNELS, NODES, JOBS_AT_ONCE, REVOKERS = 6, 3, 2, 2
KERNELCACHE = (sys.executable, "-m", "kernelcache")
JOB = f"""
import os, kernelcache as kc
cache = kc.Cache()
for number in range({KERNELS}):
    key = kc.Key({{"revocable": str(number)}}, "sm_90", "stress")
    print(number, cache.get_or_compile(key, lambda: os.urandom(8).hex().encode()).binary.decode())
"""


class Fleet:
    """Some nodes, a bundle and one remote."""

    def __init__(self, kind, folder, stack, s3):
        folder.mkdir(parents=True)
        server = s3 if kind == "s3" else stack.enter_context(servers.start_server(kind, folder / "server"))
        self.folder, self.url = folder, server.fresh_url()
        # The builds that jobs have printed, and those of them that have since been revoked.
        self.seen, self.revoked = set(), set()

    def start(self, node, *command):
        ours = {"KERNELCACHE_DIR": str(self.folder / node), "KERNELCACHE_REMOTE": self.url}
        ours |= {"KERNELCACHE_REMOTE_TIMEOUT": "60"}
        if (bundle := self.folder / "old.kcb").exists():
            ours["KERNELCACHE_BUNDLES"] = str(bundle)
        return subprocess.run(command, env=os.environ | ours, capture_output=True, text=True)


class Revoking:
    """Keeps jobs and revocations going from its start until `finish`."""

    def __init__(self, kinds, folder, stack, seed, s3):
        self._fleets = [Fleet(kind, folder / "revoking" / kind, stack, s3) for kind in kinds]
        self._is_over = False
        pool = stack.enter_context(ThreadPoolExecutor(JOBS_AT_ONCE + REVOKERS))
        stack.callback(setattr, self, "_is_over", True)
        steps = [run_job] * JOBS_AT_ONCE + [revoke_or_copy] * REVOKERS
        self._work = [pool.submit(self._repeat, step, random.Random(f"{seed} {at}")) for at, step in enumerate(steps)]

    def finish(self):
        """Revokes once more, runs a job on each node of that fleet, and returns the counts of all that happened."""
        self._is_over = True
        counts = sum((each.result() for each in self._work), Counter())
        fleet = max(self._fleets, key=lambda fleet: len(fleet.seen))
        revoke(fleet, 0, counts)
        for node in range(NODES):
            check_job(fleet, f"node-{node}", [], counts)
        return counts

    def _repeat(self, step, chance):
        counts = Counter()
        while not self._is_over:
            step(chance.choice(self._fleets), chance, counts)
        return counts


def run_job(fleet, chance, counts):
    node = chance.choice([f"node-{chance.randrange(NODES)}"] * 3 + [f"fresh-{chance.getrandbits(64):x}"])
    check_job(fleet, node, chance.choice([[], [*KERNELCACHE, "run", "--job", "revocable", "--"]]), counts)


def check_job(fleet, node, wrapper, counts):
    forbidden = fleet.revoked.copy()
    job = fleet.start(node, *wrapper, sys.executable, "-c", JOB)
    got = {tuple(line.split()) for line in job.stdout.splitlines()}
    fleet.seen |= got
    counts.update({"jobs": 1, "jobs after a revocation": bool(forbidden), "revoked builds used": len(got & forbidden)})
    note_failure(job, counts)


def revoke_or_copy(fleet, chance, counts):
    node = f"node-{chance.randrange(NODES)}"
    if not fleet.seen:
        run_job(fleet, chance, counts)
    elif chance.random() < 0.5:
        revoke(fleet, chance.randrange(KERNELS), counts)
    elif chance.random() < 0.7:
        note_failure(fleet.start(node, *KERNELCACHE, "push"), counts, "has just been removed")
    else:
        note_failure(fleet.start(node, *KERNELCACHE, "export", fleet.folder / "old.kcb"), counts, "no entries")


def revoke(fleet, number, counts):
    known = {build for build in fleet.seen.copy() if build[0] == str(number)}
    entry_id = kc.Key({"revocable": str(number)}, "sm_90", "stress").id
    command = fleet.start("owner", *KERNELCACHE, "revoke", entry_id)
    note_failure(command, counts)
    fleet.revoked |= known
    counts["revocations"] += 1


def note_failure(process, counts, unless=None):
    if process.returncode and not (unless and unless in process.stderr):
        counts["failed"] += 1
        print(f"{process.args[-2:]} ended with {process.returncode}:\n{process.stderr}", file=sys.stderr)
