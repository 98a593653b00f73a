"""Many fresh nodes start one job together, against one `kernelcache serve` on loopback.

The nodes are simulated (see simulated_node.py), and their requests are set beside those of one real `kernelcache run`.
The service has one core, and the nodes another. All start at one moment, and once all have their entries, all end at
another. A real run in strict mode starts in the thick of it, and a newcomer looks an entry up ten times a second.
A failure is a request that fails or that the real client would have given up on, a wrong byte, a warning of the real
run, or a final report or a hit that the service does not have in the end.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import kernelcache as kc
from kernelcache.compilers.machine_kind import gpu_targets, machine_kind
from kernelcache.entries.record import encode
from kernelcache.entries.run_entries import HEARTBEAT_PREFIX, REPORT_PREFIX
from kernelcache.settings.address import parse_address
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import open_remote

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from simulated_node import JOB, Client, Fleet, Node

from tests.servers import SECRET, Service

# Of each 500 entries: how many, and their least and most bytes. They stand for memos and small cubins, Triton's
# kernels, compiled graphs, and extensions.
SIZES = ((300, 2_000, 8_000), (150, 8_000, 60_000), (47, 60_000, 400_000), (3, 1_000_000, 2_000_000))
CORES = sorted(os.sched_getaffinity(0))
# It first waits for so many prefetched entries, as a job does that imports torch. It ends when its input does.
REAL_JOB = """
import glob, json, os, sys, time, kernelcache as kc
deadline, prefetched = time.monotonic() + 60, os.environ["KERNELCACHE_DIR"] + "/*/prefetched/" + "?" * 64 + "-*"
while len(glob.glob(prefetched)) < int(sys.argv[2]) and time.monotonic() < deadline:
    time.sleep(0.05)
cache = kc.Cache(strict=True)
for parts in json.load(open(sys.argv[1])):
    cache.get_or_compile(kc.Key(parts, "sm_90"), None)
print(flush=True)
sys.stdin.read()
"""


def records_for(count):
    """Makes the job's records. Their bytes are random, so none shrinks."""
    dice, kinds = random.Random(0), [(least, most) for share, least, most in SIZES for _ in range(share)]
    sizes = [kinds[round((number + 1) / count * len(kinds)) - 1] for number in range(count)]
    dice.shuffle(sizes)
    binaries = (dice.randbytes(int(least * (most / least) ** dice.random())) for least, most in sizes)
    return [
        encode(kc.Entry(kc.Key({"kernel": str(number)}, "sm_90"), binary, name=f"kernel_{number}", compile_seconds=1.0))
        for number, binary in enumerate(binaries)
    ]


class Bench:
    def __init__(self, service, folder, options):
        self.service, self.folder, self.options = service, folder, options
        self.records, self.machine = records_for(options.entries), machine_kind(gpu_targets())
        self.store = Store(choose_folder(str(service.store)))
        # A memo counts as no hit.
        self.memo = encode(kc.Entry(kc.Key({"of": "another job"}), bytes(5000), role="memo"))
        remote = open_remote(parse_address(service.url), 60)
        for record in (*self.records, self.memo):
            remote.upload(record, None)
        yesterday = time.time() - 86_400
        uses = [job_lists.Use(each.entry.id, len(each.data), yesterday) for each in self.records]
        job_lists.add_uses(remote, JOB, self.machine, uses, since=0)
        (folder / "keys.json").write_text(json.dumps([dict(each.entry.key.parts) for each in self.records]))

    def real_requests(self):
        """Counts the requests of a real run by their method, as the service saw them."""
        before = self._answered()
        with self._real_run("alone", waits_for=len(self.records)) as run:
            while run.poll() is None and not self.store.ids(HEARTBEAT_PREFIX):
                time.sleep(0.02)
            if trouble := trouble_of(run):
                raise SystemExit(trouble)
        # The first look at the metrics was a request too.
        return self._answered() - before - Counter(GET=1)

    async def simulated_requests(self):
        """Counts those of a simulated node that is alone too."""
        node, end = Node(fleet := self._fleet()), asyncio.Event()
        await node.start_job()
        await node.has_beaten.wait()
        end.set()
        await node.run_until(end)
        return fleet.requests

    async def under_load(self):
        """Runs the fleet, and returns the figures."""
        fleet, others, count = self._fleet(), self._fleet(), self.options.nodes
        nodes, end, spans, descriptors = [Node(fleet) for _ in range(count)], asyncio.Event(), [], [0]
        have_entries = asyncio.Barrier(count + 1)

        async def live(node):
            began = time.monotonic()
            await node.start_job()
            spans.append((began, time.monotonic()))
            running = asyncio.create_task(node.run_until(end))
            await have_entries.wait()
            await running

        async def look_on():
            while True:
                for _ in range(10):
                    newcomer, path = Client(others), f"/{self.memo.entry.id}"
                    await newcomer.ask("a newcomer's lookup", "GET", path, (200,))
                    newcomer.close()
                    await asyncio.sleep(0.1)
                descriptors.append(len(os.listdir(f"/proc/{self.service.process.pid}/fd")))

        reports, hits = len(self.store.ids(REPORT_PREFIX)), self._hits()
        # A collection would stop all nodes at once, and pass for the service's silence.
        gc.disable()
        started, cpu, own_cpu = time.monotonic(), self._cpu_seconds(), time.process_time()
        living, looking = asyncio.gather(*map(live, nodes)), asyncio.create_task(look_on())
        # Its imports take the nodes' core, which would slow their rush.
        await asyncio.sleep(count / 1000)
        with self._real_run("among them", waits_for=0) as run:
            await have_entries.wait()
            start_seconds, start_cpu = max(last for _, last in spans) - started, self._cpu_seconds() - cpu
            await asyncio.gather(asyncio.to_thread(run.stdout.readline), *(node.has_beaten.wait() for node in nodes))
            ending = time.monotonic()
            end.set()
            trouble, _ = await asyncio.gather(asyncio.to_thread(trouble_of, run), living)
            end_seconds = time.monotonic() - ending
            looking.cancel()
        failures = fleet.failures + others.failures + Counter([f"the real run: {trouble}"] if trouble else [])
        failures["a final report is not there"] = count + 1 - (len(self.store.ids(REPORT_PREFIX)) - reports)
        failures["a hit was not counted"] = (count + 1) * len(self.records) - (self._hits() - hits)
        status = Path(f"/proc/{self.service.process.pid}/status").read_text()
        return {
            "failures": +failures,
            "requests for each node": {method: total / count for method, total in fleet.requests.items()},
            "nodes fetching at once": max(sum(first <= at < last for first, last in spans) for at, _ in spans),
            "seconds until all had their entries": start_seconds,
            "seconds for all to end": end_seconds,
            "longest silences": sorted((fleet.longest_silences + others.longest_silences).items()),
            "requests that outwaited the timeout at a crowded service": fleet.waited_longer,
            "the service's CPU seconds until all had their entries": start_cpu,
            "the service's CPU seconds in all": self._cpu_seconds() - cpu,
            "the nodes' CPU seconds": time.process_time() - own_cpu,
            "the service's peak MB": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6,
            "the service's most descriptors": max(descriptors),
        }

    def bare_seconds(self):
        """Times the same bytes from memory over loopback, to one node after another, on the same two cores."""
        data, room = b"".join(each.data.read() for each in self.records), bytearray(1 << 20)

        def send():
            os.sched_setaffinity(0, CORES[:1])
            for _ in range(self.options.nodes):
                with listener.accept()[0] as connection:
                    connection.sendall(data)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            sender = multiprocessing.get_context("fork").Process(target=send, daemon=True)
            sender.start()
            started = time.monotonic()
            for _ in range(self.options.nodes):
                with socket.create_connection(listener.getsockname()) as connection:
                    while connection.recv_into(room):
                        pass
            sender.join()
            return time.monotonic() - started

    def _fleet(self):
        timeout, has_batches = self.options.timeout, not self.options.no_batches
        return Fleet(self.service.port, SECRET, timeout, self.machine, self.records, has_batches=has_batches)

    def _real_run(self, name, waits_for):
        settings = {"DIR": self.folder / name, "REMOTE": self.service.url, "REMOTE_TIMEOUT": self.options.timeout}
        environment = os.environ | {f"KERNELCACHE_{name}": str(value) for name, value in settings.items()}
        job = [sys.executable, "-c", REAL_JOB, self.folder / "keys.json", str(waits_for)]
        command = [sys.executable, "-m", "kernelcache", "run", "--job", JOB, "--", *job]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    def _metrics(self):
        return self.service.request("GET", "/metrics")[1].decode()

    def _answered(self):
        counts = Counter()
        for method, count in re.findall(r'http_requests_total\{method="(\w+)".* (\S+)', self._metrics()):
            counts[method] += int(float(count))
        return counts

    def _hits(self):
        return int(float(re.search(r"^kernelcache_disk_hits_total (\S+)", self._metrics(), re.MULTILINE)[1]))

    def _cpu_seconds(self):
        ticks = Path(f"/proc/{self.service.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def trouble_of(run):
    """Ends a real run. Returns all that it said if it failed or warned of the remote, or else ""."""
    said = run.communicate()[1]
    return said if run.returncode or "the remote" in said else ""


def measure(options, folder):
    with Service(folder / "service") as service:
        for thread in os.listdir(f"/proc/{service.process.pid}/task"):
            os.sched_setaffinity(int(thread), CORES[:1])
        os.sched_setaffinity(0, CORES[1:] or CORES)
        # Only now, so that the service has the limit that it would be given.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        bench = Bench(service, folder, options)
        figures = {"MB for each node": sum(len(each.data) for each in bench.records) / 1e6}
        figures["requests of a real run, alone"] = bench.real_requests()
        figures["requests of a simulated node, alone"] = asyncio.run(bench.simulated_requests())
        figures |= asyncio.run(bench.under_load())
        figures["seconds of the bare transfer"] = bench.bare_seconds()
        figures["failures"] += Counter(f"the service said: {line}" for line in service.log().splitlines()[1:])
        return figures


def shown(figure):
    if isinstance(figure, list):
        return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in figure)
    if isinstance(figure, dict):
        parts = ", ".join(f"{name} {count:g}" for name, count in sorted(figure.items()))
        return f"{sum(figure.values()):g}" + (f" ({parts})" if parts else "")
    return f"{round(figure, 2):,}"


def main():
    for name in [name for name in os.environ if name.startswith("KERNELCACHE_")]:
        del os.environ[name]
    os.environ["KERNELCACHE_CONFIG"] = "none"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--entries", type=int, default=500)
    parser.add_argument("--timeout", type=float, default=read_settings().remote_timeout, help="The nodes', in seconds.")
    parser.add_argument("--no-batches", action="store_true", help="Have simulated nodes fetch each entry alone.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kernelcache-bench-") as temporary:
        figures = measure(options, Path(temporary))
    if options.json:
        print(json.dumps(figures))
    else:
        print(f"{options.nodes:,} nodes, {options.entries} entries, a timeout of {options.timeout:g} s")
        for name, figure in figures.items():
            print(f"{name}: {shown(figure)}")
    sys.exit(bool(figures["failures"]))


if __name__ == "__main__":
    main()
