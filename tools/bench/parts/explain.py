"""What explaining a miss costs in a small store and in a large one, and what opening a large bundle costs."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile

import kernelcache as kc
from kernelcache.entries.record import encode
from kernelcache.settings.folder import choose_folder
from kernelcache.storage import bundle_table
from kernelcache.storage.bundle import write_bundle
from kernelcache.storage.local.opening import store_in
from kernelcache.workflows.explaining.stored import Explainer

ROUNDS, VARIANTS = 15, 20
OPEN = """
import sys, time
import kernelcache as kc
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
cache, key = kc.Cache(sys.argv[2], bundles=sys.argv[1]), kc.Key(*eval(sys.argv[3]))
before, started = peak(), time.process_time()
assert cache.get(key)
print(time.process_time() - started, (peak() - before) / 1000)
"""


def entry(number):
    parts = {
        "source": f"kernel {number // VARIANTS}",
        "options": f"-O3\n-DTILE={number % VARIANTS}",
        "dtype": "float32",
    }
    return kc.Entry(kc.Key(parts, "sm_90", "benchmark"), b"binary", name=f"kernel_{number // VARIANTS}")


def explain_seconds(folder, count):
    store = store_in(choose_folder(folder))
    row = next(store.rows(entry(count - 1).id))
    started = time.process_time()
    assert "TILE" in Explainer(store).explain(row).in_one_line()
    return time.process_time() - started


def compare_stores(counts, scratch):
    for count in counts:
        cache = kc.Cache(f"{scratch}/{count}")
        for number in range(count):
            cache.insert(entry(number))
    rounds = [[explain_seconds(f"{scratch}/{count}", count) for count in counts] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds)]
    for count, median in zip(counts, medians):
        print(f"a miss explained among {count:,} entries: {median * 1000:.1f} ms")
    print(f"ratio: {medians[1] / medians[0]:.2f}")


def compare_bundles(count, scratch):
    """The same bundle without its table is opened through its index, as a small one is."""
    paths = {"index": f"{scratch}/index.kcb", "table": f"{scratch}/table.kcb"}
    write_bundle(paths["table"], map(encode, sorted(map(entry, range(count)), key=lambda each: each.id)))
    with zipfile.ZipFile(paths["table"]) as source, zipfile.ZipFile(paths["index"], "w") as copy:
        for member in source.infolist():
            if member.filename != bundle_table.MEMBER:
                copy.writestr(member.filename, source.read(member))
    key, figures = entry(count // 2).key, {}
    for name, path in paths.items():
        command = [
            sys.executable,
            "-c",
            OPEN,
            path,
            f"{scratch}/empty",
            repr((dict(key.parts), key.target, key.toolchain)),
        ]
        runs = [map(float, subprocess.check_output(command).split()) for _ in range(3)]
        figures[name] = seconds, megabytes = [statistics.median(each) for each in zip(*runs)]
        print(f"the first hit in a bundle of {count:,}, by its {name}: {seconds * 1000:.0f} ms, {megabytes:.0f} MB")
    print(
        "ratios: {:.3f} of the time, {:.3f} of the memory".format(
            *(a / b for a, b in zip(figures["table"], figures["index"]))
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=20_000, help="in the large store")
    parser.add_argument("--bundled", type=int, default=100_000, help="entries in the bundle")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare_stores((200, options.entries), scratch)
        compare_bundles(options.bundled, scratch)


if __name__ == "__main__":
    main()
