"""The part of stress.py that signals `kernelcache run` while its remote stops and returns.

Its nodes and remotes are its own, and nothing damages or evicts their entries, so that all of them must arrive.
"""

import os
import random
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from stress_job import kernel

from tests import servers
from tests.artifacts import unpacked
from tests.proxy import Proxy

AT_ONCE = 2
HUNG_SECONDS = 120
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
KERNELCACHE = (sys.executable, "-m", "kernelcache")


class Mount:
    """A folder that is reached by a link, which can be pointed at a file, as if its mount had broken."""

    def __init__(self, folder):
        self.direct, self.url = folder / "mounted", folder / "mount"
        self.direct.mkdir()
        self.recover()

    def kill(self):
        self._point_at(os.devnull)

    hang = kill

    def recover(self):
        self._point_at(self.direct)

    def _point_at(self, target):
        (link := self.url.with_name("link")).symlink_to(target)
        link.replace(self.url)


class Node:
    """A store, and a remote that can be stopped without losing what it has."""

    def __init__(self, kind, folder, stack, s3):
        folder.mkdir(parents=True)
        self.store, self.is_well = folder / "store", True
        if kind == "folder":
            self.switch = Mount(folder)
            self.direct, self.url = str(self.switch.direct), str(self.switch.url)
            return
        server = s3 if kind == "s3" else stack.enter_context(servers.start_server(kind, folder / "server"))
        self.direct = self.url = server.fresh_url()
        # The service is really stopped or killed. This Redis keeps nothing on disk, and S3 takes long to start.
        self.switch = server if kind == "service" else stack.enter_context(Proxy(server.port))
        if kind != "service":
            self.url = self.switch.url(self.direct)

    def stop_or_return(self, chance):
        (chance.choice([self.switch.hang, self.switch.kill]) if self.is_well else self.switch.recover)()
        self.is_well = not self.is_well

    def environment(self):
        ours = {"KERNELCACHE_DIR": str(self.store), "KERNELCACHE_REMOTE": self.url, "KERNELCACHE_MAX_SIZE": "10GB"}
        return os.environ | ours


class Runs:
    """Keeps runs going from its start until `finish`."""

    def __init__(self, kinds, folder, stack, seed, s3):
        self._nodes = [Node(kind, folder / "runs" / kind, stack, s3) for kind in kinds]
        self._is_over = False
        # What is ignored here, as in a shell's background job, would stay ignored in each run.
        for number in SIGNALS:
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        pool = stack.enter_context(ThreadPoolExecutor(AT_ONCE + 1))
        stack.callback(setattr, self, "_is_over", True)
        self._outages = pool.submit(self._cause_outages, random.Random(seed))
        self._runners = [pool.submit(self._keep_running, random.Random(f"{seed} {at}")) for at in range(AT_ONCE)]

    def finish(self):
        """Ends the outages, runs once more on each node, and returns the counts of all that happened."""
        self._is_over = True
        counts, compiled = Counter(outages=self._outages.result()), set()
        for runner in self._runners:
            its_counts, its_compiled = runner.result()
            counts += its_counts
            compiled |= its_compiled
        for node in self._nodes:
            if not node.is_well:
                node.switch.recover()
            patient = node.environment() | {"KERNELCACHE_REMOTE_TIMEOUT": "30"}
            last = subprocess.run([*KERNELCACHE, "run", "--", "true"], env=patient, capture_output=True, text=True)
            counts["failed"] += last.returncode != 0 or "owed" in last.stderr
            remote = servers.connect(node.direct)
            for key, binary in (kernel(name) for its_node, name in compiled if its_node is node):
                counts["compiled"] += 1
                if (data := remote.get(key.id)) is None:
                    counts["missing"] += 1
                else:
                    counts["wrong"] += unpacked(data, key.id).binary != binary
        return counts

    def _cause_outages(self, chance):
        outages = 0
        while not self._is_over:
            (node := chance.choice(self._nodes)).stop_or_return(chance)
            outages += not node.is_well
            time.sleep(chance.uniform(0, 2))
        return outages

    def _keep_running(self, chance):
        counts, compiled = Counter(), set()
        while not (self._is_over and counts):
            node = chance.choice(self._nodes)
            compiled |= {(node, name) for name in run_once(node, chance, counts)}
        return counts, compiled


def run_once(node, chance, counts):
    """Runs one job, ends it in some way, and counts how that went. Returns the names of what it compiled."""
    (ending,) = chance.choices(["returns", "exits", "dies", "saves"], [1, 1, 4, 4])
    number = signal.SIGKILL if ending == "dies" and chance.random() < 0.4 else chance.choice(SIGNALS)
    send = chance.choice([os.kill, os.killpg])
    job = [
        sys.executable,
        Path(__file__).with_name("stress_job.py"),
        f"{chance.getrandbits(64):x}",
        ending,
        str(+number),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    run = subprocess.Popen([*KERNELCACHE, "run", "--", *job], env=node.environment(), process_group=0, **pipes)
    counts["runs"] += 1
    # The job's handler is in place before its first line.
    select.select([run.stdout], [], [], HUNG_SECONDS)
    if ending in ("dies", "saves"):
        time.sleep(chance.uniform(0, 0.3))
        if chance.random() < 0.2:
            os.killpg(run.pid, signal.SIGSTOP)
            time.sleep(chance.uniform(0, 0.5))
            os.killpg(run.pid, signal.SIGCONT)
            counts["signals"] += 2
        send(run.pid, number)
        counts["signals"] += 1
    what = f"A job that {ending} ({number.name} by {send.__name__})"
    try:
        # The pipes stay open for as long as the job lives, even if `run` is gone.
        printed, summary = run.communicate(timeout=HUNG_SECONDS)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)
        printed, summary = run.communicate()
        counts["hung"] += 1
        print(f"{what} hung:\n{summary}", file=sys.stderr)
    lines = [line.split() for line in printed.splitlines()]
    counts["wrong"] += sum(line[0] == "wrong" for line in lines)
    counts["left owed"] += "still owed" in summary
    has_ended_well = run.returncode == (-number if ending == "dies" else 0) and "Traceback" not in summary
    if not has_ended_well or (ending == "saves" and ["caught", "1"] not in lines):
        counts["failed"] += 1
        print(f"{what} ended with {run.returncode}, after {lines[-1:]}:\n{summary}", file=sys.stderr)
    return [line[1] for line in lines if line[0] == "compiled"]
