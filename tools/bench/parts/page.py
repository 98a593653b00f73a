"""How long the service's page takes on a large store, beside a plain listing of that store."""

import argparse
import os
import random
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import kernelcache as kc
from kernelcache.events.report import ReportedEvent, RunReport, Totals
from kernelcache.workflows.sharing import report_entries

ROUNDS = 5
TOKEN = secrets.token_hex()
EVENTS_IN_A_RUN = 100
VIEWS = {
    "overview": "/",
    "entries by size": "/?sort=size",
    "search": "/?q=float16+H100",
    "runs": "/?view=runs",
    "cold this week": "/?cold=1&since=7d",
    "one run": "/?run=0000000000000007",
    "one entry": "/?entry={entry}",
}


def kernel(number):
    """An entry with details of the size that Triton's have."""
    details = {
        "signature": f"x: *{random.choice(['fp16', 'fp32'])}, divisible by 16\nn: i32\nBLOCK: constexpr",
        "constexprs": f"BLOCK: {number}",
        "options": "\n".join(f"option_number_{each}: None" for each in range(24)),
        "source": "\n".join(f"    tmp{each} = tl.load(pointer + {number % 500}, mask)" for each in range(20)),
    }
    key = kc.Key({"triton key": str(number)}, random.choice(["sm_80", "sm_90"]), "triton 3.9.0")
    return kc.Entry(key, bytes(1000), name=f"kernel_{number % 500}", origin="triton", details=details)


def run(number, entries):
    events = tuple(
        ReportedEvent(entry.name, "triton", "hit" if at % 10 else "miss", "", 1.0, "a reason", entry.id, "sm_90", 0)
        for at, entry in enumerate(entries)
    )
    started, totals = time.time() - number * 500, Totals(90, 10, 0, 10.0, 90.0)
    return RunReport(f"{number:016x}", f"job {number % 20}", "host", started, 60.0, 0, totals, 0, {}, events)


def fill(folder, entry_count, run_count):
    random.seed(0)
    entries = [kernel(number) for number in range(entry_count)]
    with kc.Cache(folder, max_size="1TB") as cache:
        for entry in entries:
            cache.insert(entry)
        for number in range(run_count):
            cache.insert(report_entries.entry_for(run(number, random.sample(entries, EVENTS_IN_A_RUN))))


def seconds_for(url):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        answer.read()
    return time.perf_counter() - started


def measure(folder):
    command = [sys.executable, "-m", "kernelcache", "serve", "--dir", folder, "--port", "0"]
    env = os.environ | {"KERNELCACHE_SERVE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as service:
        try:
            base = re.search(r"http://\S+", service.stdout.readline())[0]
            seconds_for(f"{base}/healthz")
            first = seconds_for(base)
            listing = statistics.median(seconds_for(f"{base}/v2/entries") for _ in range(3))
            random.seed(0)
            entry_id = kernel(0).id
            figures = {"GET /v2/entries": [listing], "first view after the start": [first]}
            for name, path in VIEWS.items():
                url = base + path.format(entry=entry_id)
                figures[name] = [seconds_for(url) for _ in range(ROUNDS)]
        finally:
            service.terminate()
    for name, times in figures.items():
        median = statistics.median(times)
        print(f"{name:28} median {median:.3f} s ({median / listing:.2f} of the listing), slowest {max(times):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=20_000)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--keep", metavar="FOLDER", help="make the store here, or use the one that is here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or f"{scratch}/store"
        if not Path(folder).exists():
            fill(folder, options.entries, options.runs)
        measure(folder)


if __name__ == "__main__":
    main()
