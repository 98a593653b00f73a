"""Jobs under torch.compile, Triton, CuPy, JAX and Warp: cold, with the library's own folder warm, and on a fresh node.

Every figure is from a new process. A fresh node has an empty HOME and TMPDIR, and the script at another path.
It runs in strict mode, so a miss fails it, and each run's results are checked against the others'. The warm rows take
turns, and each is a median. No GPU is used: Triton, CuPy and Warp compile for one, and launch nothing there.
"""

import argparse
import re
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from tests import servers  # noqa: E402
from tests.nodes import FreshNode  # noqa: E402

TORCH_JOBS = {
    "transformer": [ROOT / "examples/train_torch.py"],
    "llama": [ROOT / "tools/bench/jobs/train_llama.py", "--layers", "4"],
}
# Runs a script between Mega-Cache's two calls. Loading the artifacts is left off the clock.
MEGA_CACHE = """
import pathlib, runpy, sys, torch
artifacts, sys.argv = pathlib.Path(sys.argv[1]), sys.argv[2:]
if artifacts.exists():
    torch.compiler.load_cache_artifacts(artifacts.read_bytes())
runpy.run_path(sys.argv[0], run_name="__main__")
if not artifacts.exists():
    artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""
TORCHS_REMOTE_CACHES = ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")


class TorchBench:
    """Times the first training step and the whole command of two steps, also with PyTorch's own remote caches."""

    def __init__(self, folder, script, *arguments):
        self.folder, self.script, self.arguments = Path(folder), script, arguments
        self.losses = set()
        self.seconds, self.whole = {}, {}

    def node(self, *files, **options):
        return FreshNode(tempfile.mkdtemp(dir=self.folder), *files, self.script, **options)

    def step(self, row, node, *arguments, cached=False, command=None):
        """Runs the job, notes its first step's seconds under `row`, and checks that its losses are as ever."""
        words, started = (*arguments, *self.arguments, "--steps", "2"), time.perf_counter()
        output = (
            node.kernelcache(*command, node.python, node.script, *words) if command else node.run(*words, cached=cached)
        )
        self.whole.setdefault(row, []).append(time.perf_counter() - started)
        *losses, last = output.splitlines()
        self.losses.add(tuple(losses))
        assert len(self.losses) == 1, self.losses
        self.seconds.setdefault(row, []).append(float(re.search(r"[\d.]+", last)[0]))

    def cold(self, rounds):
        """Returns a node that has run the job alone, a remote and a bundle."""
        for number in range(rounds):
            remote = self.folder / f"remote {number}"
            alone, ours = self.node(), self.node(remote=remote)
            pair = [("Cold", alone, False), ("Cold, under kernelcache", ours, True)]
            for row, node, cached in reversed(pair) if number % 2 else pair:
                self.step(row, node, cached=cached)
        bundle = self.folder / "job.kcb"
        self.step("", self.node(remote=remote), command=("run", "--record", bundle, "--"))
        return alone, remote, bundle

    def warm(self, rounds, alone, remote, bundle):
        for _ in range(rounds):
            self.step("A warm Inductor folder", alone)
            self.step("Fresh node: kernelcache, folder remote", self.node(remote=remote, strict=True), cached=True)
            moved = self.node(strict=True)
            moved.move_the_environment()
            moved.environment["KERNELCACHE_BUNDLES"] = str(bundle)
            self.step("Fresh node: kernelcache, bundle, environment moved", moved, cached=True)

    def peers(self):
        """Each takes as long as a cold run, so it is run once after it has been filled."""
        (launcher := self.folder / "mega_cache.py").write_text(MEGA_CACHE)
        for row in ("", "Fresh node: Mega-Cache"):
            node = self.node(launcher)
            self.step(row, node, self.folder / "artifacts", node.root / "job" / self.script.name)
        with servers.Redis(Path(tempfile.mkdtemp(dir=self.folder))) as redis:
            for row in ("", "Fresh node: PyTorch's Redis cache"):
                node = self.node()
                node.environment |= {f"TORCHINDUCTOR_{name}_REMOTE_CACHE": "1" for name in TORCHS_REMOTE_CACHES}
                node.environment["TORCHINDUCTOR_REDIS_URL"] = redis.url
                self.step(row, node)

    def print(self):
        self.print_table("first step", self.seconds)
        self.print_table("command", self.whole)

    def print_table(self, title, times):
        cold, warm = (statistics.median(times[row]) for row in ("Cold", "A warm Inductor folder"))
        print(f"{self.script.name:<52}{title:>10}{'of cold':>9}{'of warm':>9}  each run")
        for row, each in times.items():
            if row:
                median, runs = statistics.median(each), " ".join(f"{seconds:.2f}" for seconds in each)
                print(f"{row:<52}{median:>8.2f} s{median / cold:>9.3f}{median / warm:>9.2f}  {runs}")
        pairs = zip(times["Cold, under kernelcache"], times["Cold"])
        print(f"Cold under kernelcache over cold, median of pairs: {statistics.median(a / b for a, b in pairs):.3f}\n")


class Rows:
    """Times one script in several settings, which take turns, and checks that it prints the same results in each."""

    def __init__(self, folder, script, *arguments, results, beside=()):
        self.beside = [ROOT / path for path in beside]
        self.folder, self.script, self.arguments = Path(tempfile.mkdtemp(dir=folder)), ROOT / script, arguments
        self.remote, self.bundle = self.folder / "remote", self.folder / "job.kcb"
        self.results_start_with, self.results = results, set()
        self.figures = {}

    def node(self, remote=None, strict=False, **variables):
        node = FreshNode(tempfile.mkdtemp(dir=self.folder), self.script, *self.beside, remote=remote, strict=strict)
        node.environment |= {name: str(value) for name, value in variables.items()}
        return node

    def run(self, row, node, *, cached):
        """Notes the times that the script prints, and those of the whole command, with `kernelcache run` in them."""
        started, used = time.perf_counter(), cpu_seconds()
        output = node.run(*self.arguments, cached=cached)
        figures = {"process": time.perf_counter() - started, "CPU": cpu_seconds() - used}
        printed = re.findall(r"^([a-z ]+): ([\d.]+) s$", output, re.MULTILINE)
        self.figures.setdefault(row, []).append(figures | {name: float(value) for name, value in printed})
        self.results.add(tuple(line for line in output.splitlines() if line.startswith(self.results_start_with)))
        assert len(self.results) == 1, self.results
        assert all(self.results)

    def cold(self, rounds):
        for number in range(rounds):
            ours = self.node(remote=tempfile.mkdtemp(dir=self.folder))
            pair = [("Cold", self.node(), False), ("Cold, under kernelcache", ours, True)]
            for row, node, cached in reversed(pair) if number % 2 else pair:
                self.run(row, node, cached=cached)
        node = self.node(remote=self.remote)
        node.kernelcache("run", "--record", self.bundle, "--", node.python, node.script, *self.arguments)

    def fresh_nodes(self):
        self.run("Fresh node: kernelcache, folder remote", self.node(remote=self.remote, strict=True), cached=True)
        with_bundle = self.node(strict=True, KERNELCACHE_BUNDLES=self.bundle)
        self.run("Fresh node: kernelcache, bundle", with_bundle, cached=True)

    def print(self, baseline):
        """Prints medians in milliseconds. In brackets is the median of each round's ratio to the row `baseline`."""
        names = list(self.figures["Cold"][0])
        print(f"{self.script.name + ', ms':<44}" + "".join(f"{name:>18}" for name in names))
        for row, runs in self.figures.items():
            cells = [cell(runs, self.figures[baseline], name) for name in names]
            print(f"{row:<44}" + "".join(f"{text:>18}" for text in cells))
        cells = [cell(self.figures["Cold, under kernelcache"], self.figures["Cold"], name) for name in names]
        print(f"{'Cold, under kernelcache, over cold':<44}" + "".join(f"{text:>18}" for text in cells), end="\n\n")


def cell(runs, baseline, name):
    if name not in runs[0]:
        return "-"
    median = f"{1000 * statistics.median(run[name] for run in runs):.1f}"
    ratios = [ours[name] / theirs[name] for ours, theirs in zip(runs, baseline) if name in theirs]
    return f"{median} ({statistics.median(ratios):.2f})" if ratios else median


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def bench_torch(folder, options, job):
    bench = TorchBench(folder, *job)
    bench.warm(options.rounds, *bench.cold(options.cold_rounds))
    if not options.no_peers:
        bench.peers()
    bench.print()


def bench_jax(folder, options):
    rows, own = Rows(folder, "examples/train_jax.py", results="step"), Path(folder, "own")
    rows.cold(options.cold_rounds)
    keep_all = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    warm = rows.node(JAX_COMPILATION_CACHE_DIR=own, **keep_all)
    warm.run(cached=False)
    for _ in range(options.rounds):
        rows.run("JAX's own warm folder", warm, cached=False)
        rows.fresh_nodes()
    if not options.no_peers:
        moved = rows.node(JAX_COMPILATION_CACHE_DIR=own.rename(own.with_name("moved")), **keep_all)
        rows.run("Fresh node: JAX's folder at another path", moved, cached=False)
    rows.print("JAX's own warm folder")


def bench_warp(folder, options):
    for script, argument, results in (("warp_example.py", "cpu", "heights"), ("warp_aot.py", "90", "cubin")):
        rows = Rows(folder, f"tests/integrations/warp/{script}", argument, results=results)
        rows.cold(options.cold_rounds)
        warm, stored = rows.node(), rows.node(remote=rows.remote)
        warm.run(argument, cached=False)
        stored.run(argument)
        for _ in range(options.rounds):
            rows.run("Warp's own warm folder", warm, cached=False)
            rows.fresh_nodes()
            stored.environment["WARP_CACHE_PATH"] = tempfile.mkdtemp(dir=folder)
            rows.run("kernelcache's local store, no Warp folder", stored, cached=True)
        rows.print("Warp's own warm folder")


def bench_compiles(folder, options, library, beside=()):
    rows = Rows(folder, f"tools/bench/jobs/compile_{library.lower()}.py", results="kernels", beside=beside)
    rows.cold(options.cold_rounds)
    warm = rows.node()
    warm.run(cached=False)
    for _ in range(options.rounds):
        rows.run(f"{library}'s own warm folder", warm, cached=False)
        rows.fresh_nodes()
    rows.print(f"{library}'s own warm folder")


JOBS = {name: partial(bench_torch, job=job) for name, job in TORCH_JOBS.items()}
JOBS |= {"jax": bench_jax, "warp": bench_warp, "triton": partial(bench_compiles, library="Triton")}
JOBS["cupy"] = partial(bench_compiles, library="CuPy", beside=["tools/cupy_modules.py"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append", help="all by default")
    parser.add_argument("--rounds", type=int, default=7, help="of the warm rows")
    parser.add_argument("--cold-rounds", type=int, default=3, help="pairs of cold runs")
    parser.add_argument("--no-peers", action="store_true", help="leave out the libraries' own ways to warm a node")
    options = parser.parse_args()
    for job in options.job or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            JOBS[job](folder, options)


if __name__ == "__main__":
    main()
