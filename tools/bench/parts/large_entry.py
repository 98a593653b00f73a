"""One large entry from node to node, at default settings over a narrow link: the time, and each side's extra memory.

Each node is a process with a store of its own. The servers are the tests' own, behind a proxy on loopback that limits
the bandwidth. A folder has no socket to limit, so there the nodes' reads and writes are slowed to the same rate.
Extra memory is the peak of resident memory over what the process had before, and includes importing the client.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import kernelcache as kc

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from tests import servers
from tests.proxy import Proxy

KEY = kc.Key({"source": "large"})
SMALL = [kc.Key({"source": str(number)}) for number in range(20)]


class Memory:
    """Measures how far a process's resident memory rises from now on."""

    def __init__(self, pid):
        self._status = Path(f"/proc/{pid}/status")
        # This sets the peak to the present value.
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._before = self._megabytes("VmRSS")

    def extra(self):
        return self._megabytes("VmHWM") - self._before

    def _megabytes(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", self._status.read_text())[1]) * 1024 / 1e6


def slow_the_folder(rate):
    from kernelcache.storage.remote import progress

    watched = progress.watched

    def slowed(chunks):
        due = time.monotonic()
        for chunk in chunks:
            due += len(chunk) / rate
            time.sleep(max(due - time.monotonic(), 0))
            yield chunk

    progress.watched = lambda chunks: watched(slowed(chunks))


def node(role, path, folder_rate):
    """Runs in a process of its own. The writer's time ends when its uploads do."""
    if float(folder_rate):
        slow_the_folder(float(folder_rate))
    memory, started = Memory(os.getpid()), time.perf_counter()
    with kc.Cache() as cache:
        with cache.claim(KEY) as claim:
            if role == "writer":
                claim.publish(Path(path))
            elif claim.entry:
                claim.entry.write_to(path)
        for key in SMALL:
            cache.get_or_compile(key, key.id.encode)
        hits = kc.stats().remote_hits
    print(json.dumps([time.perf_counter() - started, memory.extra(), hits, kc.stats().errors]))


def run_node(role, url, scratch, path, folder_rate):
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    env |= {"KERNELCACHE_REMOTE": url, "KERNELCACHE_DIR": f"{scratch}/{role}", "KERNELCACHE_CONFIG": "none"}
    command = [sys.executable, __file__, "--node", role, str(path), str(folder_rate)]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def transfer(kind, original, rate):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        server = stack.enter_context(servers.start_server(kind, f"{scratch}/server"))
        url, folder_rate = server.fresh_url(), rate if kind == "folder" else 0
        if kind != "folder":
            url = stack.enter_context(Proxy(server.port, bandwidth=rate)).url(url)
        in_server = Memory(server.process.pid) if kind == "service" else None
        copy = Path(scratch, "copy")
        wrote, writer_memory, _, writer_errors = run_node("writer", url, scratch, original, folder_rate)
        read, reader_memory, hits, reader_errors = run_node("reader", url, scratch, copy, folder_rate)
        is_same = copy.exists() and digest(copy) == digest(original)
        return [
            kind,
            *(f"{seconds:.1f} s" for seconds in (wrote, read)),
            *(f"{megabytes:.0f} MB" for megabytes in (writer_memory, reader_memory)),
            f"{in_server.extra():.0f} MB" if in_server else "",
            f"{hits} of {1 + len(SMALL)}" + ("" if is_same else ", NOT THE SAME BYTES"),
            str(writer_errors + reader_errors),
        ]


def crowd(readers, megabytes, rate):
    """Returns the service's extra memory while many clients fetch one entry."""
    with tempfile.TemporaryDirectory() as scratch, servers.Service(f"{scratch}/server") as server:
        kc.Cache(server.store, remote="").insert(kc.Entry(KEY, os.urandom(megabytes * 1_000_000)))
        with Proxy(server.port, bandwidth=rate) as proxy, ThreadPoolExecutor(readers) as pool:
            remote, memory = servers.connect(proxy.url(server.url)), Memory(server.process.pid)
            assert all(pool.map(lambda _: len(remote.get(KEY.id)) > megabytes * 1e6, range(readers)))
            return memory.extra()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--gigabits", type=float, default=1.0, help="The link's bandwidth, each second.")
    parser.add_argument("--node", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("kinds", nargs="*", default=["folder", "s3", "service"])
    options = parser.parse_args()
    if options.node:
        return node(*options.node)
    rate = options.gigabits * 1e9 / 8
    print("| Back end | Writer | Reader | Writer's memory | Reader's memory | Service's memory | Hits | Errors |")
    print("|---" * 8 + "|")
    with tempfile.NamedTemporaryFile() as original:
        # Bytes that do not compress, so that all of them cross the link.
        original.writelines(os.urandom(1_000_000) for _ in range(options.megabytes))
        original.flush()
        for kind in options.kinds:
            cells = [kind, reason] if (reason := servers.missing(kind)) else transfer(kind, original.name, rate)
            print(f"| {' | '.join(cells)} |", flush=True)
    if "service" in options.kinds:
        print()
        for megabytes in (7, 20):
            print(f"32 readers of one {megabytes} MB entry: the service takes {crowd(32, megabytes, rate):.0f} MB more")


if __name__ == "__main__":
    main()
