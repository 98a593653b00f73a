"""Every benchmark: `python tools/bench [PART...]`. The peers come with the `bench` extra.

With no part named it runs those of kc.jit. Every figure is from a new process, and the peers take turns.
Each result is checked against NumPy's. A figure is a median, with the least and the most in brackets.
A start is timed after the imports. Times move between runs, so compare only the figures of one run.
With --against, an earlier commit of kernelcache takes the peers' place.
"""

import argparse
import compileall
import importlib.metadata
import importlib.util
import os
import platform
import re
import statistics
import sys
import tempfile
from pathlib import Path

import scripts
from against import Against
from chart import draw
from peers import NAMES
from runner import GPU_LARGE, HOT, LARGE, SHAPES, SMALL_ENTRIES, UNITS, is_installed, run_probe

PACKAGES = {"JAX": "jax", "Numba": "numba", "CuPy": "cupy", "cuda.core": "cuda.core"}


class Bench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.panels = folder, rounds, []

    def probe(self, *words, store="warm"):
        return run_probe(self.folder, store, words)

    def in_turn(self, probe, peers, *words, rounds=None):
        """Each peer's figures, one for each round, after a round that fills the caches."""
        peers = [who for who in peers if who not in PACKAGES or is_installed(PACKAGES[who])]
        runs = [[self.probe(probe, who, *words) for who in peers] for _ in range(1 + (rounds or self.rounds))]
        return dict(zip(peers, zip(*runs[1:])))

    def compare(self, title, unit, samples, *, chart=False):
        """Prints one row. A ratio is the peer's median over ours."""
        bars = {
            who: [each * UNITS[unit] for each in (statistics.median(values), min(values), max(values))]
            for who, values in samples.items()
        }
        cells = [
            f"{who} {median:.3g} {unit} ({least:.3g} to {most:.3g})"
            + ("" if who == "kernelcache" else f", {median / bars['kernelcache'][0]:.3g}x")
            for who, (median, least, most) in bars.items()
        ]
        print(f"{title}: {'; '.join(cells)}", flush=True)
        if chart:
            self.panels.append((title, unit, bars))

    def start(self):
        cpu = picked(self.in_turn("cpu_start", ("kernelcache", "JAX", "Numba")), "seconds")
        self.compare("Warm start on the CPU, four kernels", "ms", cpu, chart=True)
        early = picked(self.in_turn("cpu_start", ("kernelcache", "JAX", "Numba"), "early"), "seconds")
        self.compare("The same, with what a first call imports already imported", "ms", early)
        cuda = picked(self.in_turn("cuda_start", ("kernelcache", "cuda.core", "CuPy")), "seconds")
        self.compare("Warm start for CUDA, four cubins", "ms", cuda, chart=True)
        for probe, warm in (("cpu_start", cpu), ("cuda_start", cuda)):
            cold = [
                self.probe(probe, "kernelcache", store=f"cold-{at}")["seconds"] for at in range(min(self.rounds, 3))
            ]
            self.compare(f"Our own {probe}", "ms", {"kernelcache": warm["kernelcache"], "cold": cold})

    def imports(self):
        runs = [self.probe("imports") for _ in range(1 + self.rounds)][1:]
        self.compare("Import and a first warm call", "ms", {who: [run[who] for run in runs] for who in runs[0]})

    def store(self):
        runs = [self.probe("store_hits", *SMALL_ENTRIES, store="small") for _ in range(1 + self.rounds)][1:]
        self.compare("A hit on 10 kB in the local store", "µs", picked({"kernelcache": runs}, "seconds"))

    def hot(self):
        runs = self.in_turn("calls", ("kernelcache", "Numba", "JAX", "NumPy"), *HOT)
        self._each_kernel("Hot call, 16 elements", "µs", runs)

    def large(self):
        runs = self.in_turn("calls", ("kernelcache", "JAX", "NumPy"), *LARGE, 1, rounds=min(self.rounds, 5))
        self._each_kernel("{} x {} on the CPU".format(*LARGE), "ms", runs)
        print(f"A copy of that array on one thread: {self.probe('memory_copy', *LARGE)['seconds'] * 1e3:.3g} ms")

    def math(self):
        for threads, variables in (("all cores", {}), ("one thread", {"OMP_NUM_THREADS": "1"})):
            rounds = range(min(self.rounds, 5))
            runs = [run_probe(self.folder, "warm", ("math_calls", *LARGE), variables) for _ in rounds]
            for name, both in runs[0].items():
                self.compare(f"{name}, {threads}", "ms", {who: [run[name][who] for run in runs] for who in both})

    def scale(self):
        runs = self.in_turn("planning", (1000, 10_000))
        seconds, size = (
            [statistics.median(each) for each in picked(runs, name).values()] for name in ("seconds", "bytes")
        )
        print(
            "Tracing and planning 10,000 nodes against 1,000: "
            f"{seconds[1] * 1e3:.0f} ms against {seconds[0] * 1e3:.1f} ms, {seconds[1] / seconds[0]:.1f}x; "
            f"{size[1] / 1e6:.1f} MB against {size[0] / 1e6:.2f} MB, {size[1] / size[0]:.1f}x"
        )

    def shapes(self):
        found = self.probe("shapes", SHAPES)
        sizes = ", ".join(f"{size / 1e6:.1f}" for size in found["resident"].values())
        print(f"100,000 shapes: {found['compiles']} new compiles; MB resident after each 10,000: {sizes}")

    def gpu(self):
        found = self.probe("gpu", *GPU_LARGE) if is_installed("cupy") else {}
        if not found:
            print("On a GPU: not measured, as there is none")
            return
        print(
            f"{found['card']}, share of a copy's bandwidth: " + ", ".join(f"{name} {found[name]:.0%}" for name in NAMES)
        )
        runs = [self.probe("gpu", 64, 64) for _ in range(self.rounds)]
        self.compare(
            "Hot call on the GPU", "µs", {who: [run[who] for run in runs] for who in ("kernelcache", "cupy.fuse")}
        )

    def _each_kernel(self, title, unit, runs):
        for name in NAMES:
            self.compare(f"{title}, {name}", unit, picked(runs, name))
        # Of the kernels' least, median and most. One stalled kernel would spoil the mean of a whole round.
        means = {
            who: [
                statistics.geometric_mean([pick([run[name] for run in each]) for name in NAMES])
                for pick in (min, statistics.median, max)
            ]
            for who, each in runs.items()
        }
        self.compare(f"{title}, geometric mean", unit, means, chart=True)


PARTS = ("start", "imports", "store", "hot", "large", "math", "scale", "shapes", "gpu")


def picked(runs, name):
    return {who: [run[name] for run in each] for who, each in runs.items()}


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    wanted = re.compile(r"numpy|jax|numba|cupy.*|cuda.core|nvidia.cuda.nvrtc.*")
    versions = sorted(
        f"{each.name} {each.version}" for each in importlib.metadata.distributions() if wanted.fullmatch(each.name)
    )
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    print(f"{machine}; Python {platform.python_version()}; {', '.join(versions)}")


def main():
    # As pip does for every package that it installs, but not for a checkout.
    compileall.compile_dir(Path(importlib.util.find_spec("kernelcache").origin).parent, quiet=1)
    scripts.become_if_named(sys.argv[1:])
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=scripts.described(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--rounds", type=int, default=21)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--chart", type=Path, help="draw the main figures into this SVG or PNG file")
    output.add_argument("--against", metavar="COMMIT", help="compare with this commit, in place of the peers")
    options = parser.parse_args()
    if not set(options.parts) <= set(PARTS) or options.rounds < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and there must be a round")
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        bench = Against(folder, options.rounds, options.against) if options.against else Bench(folder, options.rounds)
        for part in options.parts or PARTS:
            getattr(bench, part)()
    if options.against:
        bench.sum_up()
    if options.chart and bench.panels:
        draw(bench.panels, options.chart)


main()
