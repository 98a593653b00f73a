"""A hit through each back end beside NVRTC's time for the same kernels, and what an outage costs a job.

Each node is a process with a store of its own. The servers are the tests' own, on loopback.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kernelcache as kc

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from tests import servers

UNARY = (np.exp, np.tanh, np.sqrt, np.log, np.negative, np.ceil, np.abs, np.square, np.floor, np.log1p)
BINARY = (np.add, np.multiply, np.subtract, np.maximum)
# It stops after its first hit, so that the server can be made to fail in mid-run.
OUTAGE_JOB = """
import sys, kernelcache as kc
cache, keys = kc.Cache(), [kc.Key({"outage": sys.argv[1] + str(number)}) for number in range(20)]
cache.get(keys[0])
print(flush=True); sys.stdin.readline()
assert all(cache.get_or_compile(key, lambda: key.id.encode()).binary == key.id.encode() for key in keys)
"""


def compiled(count):
    """Small fused kernels, elementwise and with a reduction. Larger ones would only widen the gap."""
    cache, rows = kc.Cache(disable=True), kc.Spec((64, 64), "float32")
    entries = []
    for first, second, join, reduces in itertools.islice(itertools.product(UNARY, UNARY, BINARY, (0, 1)), count + 1):

        def kernel(x, y, first=first, second=second, join=join, reduces=reduces):
            result = join(first(x), second(y))
            return result.sum(-1) if reduces else result

        entries += kc.jit(kernel, cache=cache).compile(rows, rows, target="sm_90").entries
    # The first paid for loading NVRTC.
    return entries[1:]


def fill(url, folder, entries):
    cache = kc.Cache(folder, remote=url)
    for entry in entries:
        cache.insert(entry)
    return kc.stats().errors


def node(url, folder, entries, turn, barrier, results):
    """Fetches every kernel into an empty store twice: while the others wait, and then with all of them."""

    def fetch_all(name):
        cache, seconds = kc.Cache(f"{folder}-{name}", remote=url), []
        for entry in entries:
            started = time.perf_counter()
            found = cache.get(entry.key)
            seconds.append(time.perf_counter() - started)
            wrong.append(found != entry)
        return seconds

    wrong = []
    barrier.wait()
    with turn:
        alone = fetch_all("alone")
    barrier.wait()
    results.put((alone, fetch_all("together"), sum(wrong) + kc.stats().errors))


def hits(url, scratch, entries, nodes):
    context = multiprocessing.get_context("spawn")
    with context.Pool(4, maxtasksperchild=1) as pool:
        shares = [(url, f"{scratch}/filler{at}", entries[at::4]) for at in range(4)]
        errors = sum(pool.starmap(fill, shares))
    shared = (context.Lock(), context.Barrier(nodes), results := context.Queue())
    workers = [context.Process(target=node, args=(url, f"{scratch}/{at}", entries, *shared)) for at in range(nodes)]
    for worker in workers:
        worker.start()
    alone, together, faults = zip(*(results.get() for _ in workers))
    for worker in workers:
        worker.join()
    return np.array(alone) * 1000, np.array(together) * 1000, errors + sum(faults)


def seconds_to_finish(server, scratch, outage):
    name = os.urandom(4).hex()
    env = os.environ | {"KERNELCACHE_DIR": f"{scratch}/{name}", "KERNELCACHE_REMOTE": server.fresh_url()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", OUTAGE_JOB, name], env=env, **pipes) as job:
        job.stdout.readline()
        outage()
        started = time.perf_counter()
        job.communicate(b"\n")
    seconds = time.perf_counter() - started
    assert job.returncode == 0
    server.recover()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=32)
    parser.add_argument("--kernels", type=int, default=200)
    parser.add_argument("kinds", nargs="*", default=servers.KINDS)
    options = parser.parse_args()
    entries = compiled(options.kernels)
    assert len({entry.id for entry in entries}) == options.kernels
    nvrtc = [entry.compile_seconds * 1000 for entry in entries]
    print(f"NVRTC: {statistics.median(nvrtc):.1f} ms a kernel ({min(nvrtc):.1f} to {max(nvrtc):.1f})\n")
    print(
        "| Back end | A hit | 99th percentile | Against NVRTC | A node's first | All at once | Errors | Killed | Hung |"
    )
    print("|---" * 9 + "|")
    for kind in options.kinds:
        if reason := servers.missing(kind):
            print(f"| {kind} | {reason} |")
            continue
        with tempfile.TemporaryDirectory() as scratch, servers.start_server(kind, f"{scratch}/server") as server:
            alone, together, errors = hits(server.fresh_url(), scratch, entries, options.nodes)
            later = ["", ""]
            if kind != "folder":
                healthy, hung, killed = (
                    seconds_to_finish(server, scratch, outage) for outage in (lambda: None, server.hang, server.kill)
                )
                later = [f"{seconds - healthy:+.2f} s" for seconds in (killed, hung)]
        hit = np.median(alone)
        cells = [kind, f"{hit:.2f} ms", f"{np.percentile(alone, 99):.1f} ms", f"{statistics.median(nvrtc) / hit:.0f}x"]
        cells += [f"{np.median(alone[:, 0]):.0f} ms", f"{np.median(together):.0f} ms", str(errors), *later]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
