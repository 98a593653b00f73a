"""A fresh node gets its kernels from a distant remote, with and without prefetch.

The servers are the tests' own, behind a loopback proxy that adds the distance and counts requests and bytes. A time is
that of the whole `kernelcache run`, from its start to its exit. The kernels are real cubins of NVRTC's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench_remote import compiled

import kernelcache as kc

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from tests import servers
from tests.proxy import Proxy

# It looks each kernel up in turn, as a job does. In strict mode a miss ends it.
JOB = """
import json, sys, kernelcache as kc
cache = kc.Cache(strict=True)
for key in json.load(open(sys.argv[1])):
    cache.get_or_compile(kc.Key(*key), None)
"""


def run_node(folder, url, job, keys):
    """Returns the seconds that a run took."""
    environment = os.environ | {"KERNELCACHE_DIR": str(folder), "KERNELCACHE_REMOTE": url}
    command = [sys.executable, "-m", "kernelcache", "run", "--job", job, "--", sys.executable, "-c", JOB, keys]
    started = time.perf_counter()
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    return time.perf_counter() - started


def measure(kind, folder, entries, keys, delay):
    with servers.start_server(kind, folder / "server") as server, Proxy(server.port, delay=delay) as proxy:
        url = server.fresh_url()
        with kc.Cache(folder / "builder", remote=url, remote_timeout=60) as builder:
            for entry in entries:
                builder.insert(entry)
        rows = []
        # The first run of a job has no list, and leaves one. The last has all that it needs in its own store.
        for title, node in (("no prefetch", "first"), ("prefetch", "second"), ("warm store", "second")):
            proxy.reset_counts()
            seconds = run_node(folder / node, proxy.url(url), "bench", keys)
            rows.append(seconds)
            traffic = (
                f"{proxy.requests:9,} {proxy.connections:12,} {proxy.received / 1e3:9,.0f} {proxy.sent / 1e3:7,.0f}"
            )
            print(f"{kind:8} {title:12} {seconds:8.2f} {seconds / rows[0]:6.3f} {traffic}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=500)
    parser.add_argument("--delay", type=float, default=0.15, help="Seconds added to each round trip.")
    parser.add_argument("--remotes", nargs="+", choices=["redis", "s3", "service"], default=["redis", "s3", "service"])
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("KERNELCACHE_", "AWS_"))]:
        del os.environ[name]
    os.environ |= servers.AWS | {"KERNELCACHE_CONFIG": "none"}
    entries = {entry.id: entry for entry in compiled(options.kernels)}.values()
    with tempfile.TemporaryDirectory(prefix="kernelcache-bench-") as temporary:
        keys = Path(temporary, "keys.json")
        keys.write_text(json.dumps([(dict(each.key.parts), each.key.target, each.toolchain) for each in entries]))
        print(f"{len(entries)} kernels, {options.delay * 1000:g} ms added to each round trip")
        print("remote   node          seconds  ratio  requests  connections   kB down   kB up")
        for kind in options.remotes:
            measure(kind, Path(temporary, kind), entries, keys, options.delay)


if __name__ == "__main__":
    main()
