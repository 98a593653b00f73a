"""Many jobs on a few small stores and on real remotes, while all that can go wrong does.

Workers read, write, prune and clear, and are interrupted and killed. Meanwhile the remotes stall, die and return, and
records are damaged in the stores and on the remotes. Beside them, jobs under `kernelcache run` get signals while their
remotes stop, and other jobs have their builds revoked. It fails on a wrong kernel, a call that raises, a worker or a
run that crashes or hangs, an entry that a run compiled and its remote never got, or a revoked build that is used.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from stress_workers import ARTIFACTS, TALLIES, Tallies, artifact

from kernelcache.errors import KernelCacheError

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from stress_revoking import Revoking  # noqa: E402
from stress_runs import Runs  # noqa: E402

from tests import servers  # noqa: E402
from tests.proxy import Proxy  # noqa: E402

STORES = 2
SETTINGS = {
    "KERNELCACHE_MAX_SIZE": "8MB",
    "KERNELCACHE_LOG": "error",
    "KERNELCACHE_REMOTE_TIMEOUT": "0.3",
    "KERNELCACHE_CONFIG": "none",
}
COUNTERS = ("disk_hits", "remote_hits", "misses", "uploads", "evictions", "errors")


class Remote:
    """A real server. Workers reach it through a proxy, which stalls or cuts their connections."""

    def __init__(self, kind, folder, stack):
        self.server = stack.enter_context(servers.start_server(kind, folder / kind))
        direct = self.server.fresh_url()
        self.client = servers.connect(direct)
        self.proxy = None if kind == "folder" else stack.enter_context(Proxy(self.server.port))
        self.url = self.proxy.url(direct) if self.proxy else direct
        self.is_well = True
        # A folder may be made to fail before its first upload.
        (folder / kind).mkdir(exist_ok=True)

    def fail_or_return(self, chance):
        """Returns the name of what it did."""
        if not self.is_well:
            self.is_well = True
            if self.proxy:
                self.proxy.recover()
            else:
                os.unlink(self.url)
            return "returns"
        self.is_well = False
        if not self.proxy:
            # Every access then fails, as on a broken mount. It comes back empty.
            with suppress(OSError):
                os.rename(self.url, f"{self.url}-{chance.getrandbits(64):x}")
            try:
                Path(self.url).touch(exist_ok=False)
            except FileExistsError:
                self.is_well = True
            return "deaths"
        name, fail = chance.choice([("stalls", self.proxy.hang), ("deaths", self.proxy.kill)])
        fail()
        return name

    def damage(self, chance):
        """Spoils a record, or files another entry's under its id. Returns whether it did."""
        entry_id, other_id = (artifact(chance.randrange(ARTIFACTS))[0].id for _ in range(2))
        with suppress(KernelCacheError):
            if data := self.client.get(entry_id):
                data = (chance.random() < 0.3 and self.client.get(other_id)) or spoilt(data, chance)
                return self.client.put(entry_id, data, replace=True)
        return False


def spoilt(data, chance):
    place = chance.randrange(len(data))
    return chance.choice([data[:place], data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :]])


def damage_a_file(stores, chance):
    """Spoils a record of a store, in place. Returns whether it did."""
    with suppress(OSError, IndexError, ValueError):
        shards = list(chance.choice(stores).glob("kc-v2/store/??"))
        path = chance.choice(list(chance.choice(shards).iterdir()))
        with open(path, "r+b") as file:
            data = spoilt(file.read(), chance)
            file.seek(0)
            file.write(data)
            file.truncate()
        return True
    return False


def start_workers(plan):
    command = [sys.executable, Path(__file__).with_name("stress_workers.py"), json.dumps(plan)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})


def kernelcache(*words, check=False):
    return subprocess.run([sys.executable, "-m", "kernelcache", *words], capture_output=True, text=True, check=check)


def stress(options, folder, stack):
    """Runs it all, prints what happened, and returns whether all was well."""
    chance, faults = random.Random(options.seed), Counter()
    remotes = [Remote(kind, folder, stack) for kind in options.remotes]
    stores = [folder / f"node-{number}" for number in range(STORES)]
    served = [remote.server.store for remote in remotes if isinstance(remote.server, servers.Service)]
    # The supervisor has a slot too.
    slots = options.workers + 1
    (folder / "tallies").write_bytes(bytes(8 * len(TALLIES) * slots))
    tallies, stop = Tallies(folder / "tallies"), folder / "stop"
    plan = {"stores": list(map(str, stores)), "remotes": [remote.url for remote in remotes], "seed": options.seed}
    plan |= {"tallies": str(folder / "tallies"), "stop": str(stop), "slots": slots}

    def calls():
        return sum(tallies.total(name) for name in ("right", "wrong", "failed"))

    s3 = next((remote.server for remote in remotes if isinstance(remote.server, servers.S3)), None)
    runs = Runs(options.remotes or ["folder"], folder, stack, options.seed, s3)
    revoking = Revoking(options.remotes or ["folder"], folder, stack, options.seed, s3)
    supervisor = start_workers(plan)
    try:
        deadline = time.monotonic() + options.seconds
        while calls() < options.calls if options.calls else time.monotonic() < deadline:
            if supervisor.poll() is not None:
                break
            time.sleep(chance.uniform(0, 0.2))
            faults["damaged in stores"] += damage_a_file(stores + served, chance)
            if remotes:
                remote = chance.choice(remotes)
                faults["damaged on remotes"] += remote.damage(chance)
                if chance.random() < (0.05 if remote.is_well else 0.3):
                    faults[remote.fail_or_return(chance)] += 1
    finally:
        stop.touch()
        crashes = supervisor.wait() != 0

    revoked, ran, counted, unsound = revoking.finish(), runs.finish(), Counter(), 0
    for store in stores:
        counts = json.loads(kernelcache("stats", "--json", "--dir", store, check=True).stdout)
        counted.update({name: counts[name] for name in COUNTERS})
        kernelcache("verify", "--fix", "--dir", store)
        unsound += kernelcache("verify", "--dir", store).returncode != 0
    faults.update(kills=tallies.total("killed"), interrupts=tallies.total("interrupted"))
    wrong, failed = tallies.total("wrong"), tallies.total("failed") + crashes
    for title, counts in (("Faults", faults), ("Counted by the stores", counted)):
        print(f"{title}: {', '.join(f'{count:,} {name}' for name, count in counts.items())}")
    print(f"Stores that `verify --fix` left unsound: {unsound}")
    print(
        f"{ran['runs']:,} runs ({ran['left owed']:,} left uploads owed), {ran['signals']:,} signals, "
        f"{ran['outages']:,} outages: {ran['wrong']} wrong, {ran['failed']} failed, {ran['hung']} hung, "
        f"{ran['compiled'] - ran['missing']:,} of {ran['compiled']:,} compiled entries in the remote"
    )
    print(
        f"{revoked['revocations']:,} revocations, and {revoked['jobs after a revocation']:,} jobs after one: "
        f"{revoked['revoked builds used']} revoked builds used, {revoked['failed']} failed"
    )
    print(f"{calls():,} calls: {wrong} wrong kernels, {failed} failed calls")
    bad_runs = sum(ran[name] for name in ("wrong", "failed", "hung", "missing"))
    bad_runs += revoked["revoked builds used"] + revoked["failed"]
    return calls() and ran["compiled"] and not (wrong or failed or unsound or bad_runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--calls", type=int, help="Run until this many calls are made, however long that takes.")
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--remotes", nargs="*", choices=servers.KINDS, default=["folder", "redis", "s3", "service"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kernelcache-stress-") as folder, ExitStack() as stack:
        for name in [name for name in os.environ if name.startswith(("KERNELCACHE_", "AWS_"))]:
            del os.environ[name]
        # The compilers' scratch folders go here too, as a killed worker cannot remove its own.
        os.environ |= SETTINGS | servers.AWS | {"TMPDIR": folder}
        is_well = stress(options, Path(folder), stack)
    raise SystemExit(not is_well)


if __name__ == "__main__":
    main()
