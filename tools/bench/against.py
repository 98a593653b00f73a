"""The checkout beside an earlier commit. Less is better in every row, so a ratio over 1 is a loss.

A round is a pair of new processes, one for each version, each with a store of its own. A row's ratio is the median of
its pairs' ratios, and the middle half of those follows in brackets. If that is wide, raise --rounds.
Times are CPU time, unless the row says "wall time". Release 0.2.0 is 8e0745a, and 0.3.0 is e9173e2.
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from peers import NAMES
from runner import GPU_LARGE, HERE, HOT, LARGE, SHAPES, SMALL_ENTRIES, UNITS, is_installed, run_probe

ROOT = HERE.parent.parent
WORST_RATIO = 1.05
# Other work on the machine disturbs CPU time least. OpenBLAS's idle threads spin, which would count.
CPU_TIME = {"BENCH_CPU_TIME": "1", "OPENBLAS_NUM_THREADS": "1"}
# For waits, and for work that is done by other processes, by several threads or by a GPU.
WALL_TIME: dict[str, str] = {}


class Against:
    """Has the parts of `Bench`. Both versions are copied side by side, so that they differ only in their code."""

    def __init__(self, folder, rounds, commit):
        self.rounds, self.commit, self.ratios = rounds, commit, {}
        self.sides = new, old = Path(folder, "new"), Path(folder, "old")
        # Root imports more when the package is in a folder that is closed to others, as a temporary one is.
        os.chmod(folder, 0o755)
        archive = subprocess.run(["git", "archive", commit, "kernelcache"], cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"{commit} is not in this checkout's history; a shallow clone needs `git fetch --unshallow`")
        (old / "site").mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", old / "site"], input=archive.stdout, check=True)
        shutil.copytree(ROOT / "kernelcache", new / "site/kernelcache", ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=1)
        heading = "Times are CPU time, unless the row says otherwise"
        print(f"{heading:<58}{'checkout':>11}{commit[:10]:>11}  ratio (middle half of {rounds} pairs)")

    def start(self):
        for probe, title in (("cpu_start", "start on the CPU"), ("cuda_start", "start for CUDA")):
            self._row(f"Warm {title}", "ms", self._pairs(probe, "kernelcache"))
            self._row(f"Warm {title}, with no import counted", "ms", self._pairs(probe, "kernelcache", "early"))
            self._row(f"Cold {title}, wall time", "ms", self._pairs(probe, "kernelcache", store=None, mode=WALL_TIME))

    def imports(self):
        modes = {"": CPU_TIME, ", wall time": WALL_TIME}
        for suffix, mode in modes.items():
            self._row(f"Import and a first warm call{suffix}", "ms", self._pairs("imports", mode=mode), "kernelcache")

    def store(self):
        for suffix, mode in (("", CPU_TIME), (", wall time", WALL_TIME)):
            pairs = self._pairs("store_hits", *SMALL_ENTRIES, store="small", mode=mode)
            self._row(f"A hit on 10 kB in the local store{suffix}", "µs", pairs)

    def hot(self):
        self._each_kernel("Hot call, 16 elements", "µs", self._pairs("calls", "kernelcache", *HOT))

    def large(self):
        pairs = self._pairs("calls", "kernelcache", *LARGE, 1, mode=WALL_TIME)
        self._each_kernel("{} x {} on the CPU, wall time".format(*LARGE), "ms", pairs)

    def math(self):
        pairs = self._pairs("math_calls", *LARGE, mode=WALL_TIME)
        for name in pairs[0][0]:
            self._row(f"{name}, wall time", "ms", [[side[name] for side in pair] for pair in pairs], "kernelcache")

    def scale(self):
        for nodes in (1000, 10_000):
            pairs = self._pairs("planning", nodes)
            self._row(f"Tracing and planning {nodes:,} nodes", "ms", pairs)
            self._row(f"Tracing and planning {nodes:,} nodes, peak memory", "MB", pairs, "bytes")

    def shapes(self):
        """Takes one pair, as memory hardly varies, after a short run that compiles the kernel."""
        for side in self.sides:
            self._probe(side, ("shapes", 10))
        pair = [{"bytes": self._probe(side, ("shapes", SHAPES))["resident"][str(SHAPES)]} for side in self.sides]
        self._row(f"Resident after {SHAPES:,} shapes", "MB", [pair], "bytes")

    def gpu(self):
        if not (is_installed("cupy") and self._probe(self.sides[0], ("gpu", 64, 64))):
            print("On a GPU: not measured, as there is none")
            return
        pairs = self._pairs("gpu", *GPU_LARGE, mode=WALL_TIME)
        self._each_kernel("{} x {} on the GPU, wall time".format(*GPU_LARGE), "ms", pairs, " seconds")
        self._row("Hot call on the GPU, wall time", "µs", self._pairs("gpu", 64, 64, mode=WALL_TIME), "kernelcache")

    def sum_up(self):
        """Names the rows that have become worse."""
        worse = [title for title, ratio in self.ratios.items() if ratio > WORST_RATIO]
        limit = f"more than {WORST_RATIO - 1:.0%} worse than {self.commit}"
        print(f"{len(worse)} of {len(self.ratios)} rows are {limit}", *worse, sep="\n  ")

    def _probe(self, side, words, store="warm", mode=WALL_TIME):
        variables = {"PYTHONPATH": str(side / "site"), "BENCH_PACKAGE": str(side / "site/kernelcache")}
        return run_probe(side, store or f"cold-{os.urandom(4).hex()}", words, variables | mode)

    def _pairs(self, *words, store="warm", mode=CPU_TIME):
        """Returns both versions' figures for each round. With no store, each process has an empty one.

        The versions take turns to go first. A round that fills the caches comes before those that count.
        """
        pairs = []
        for number in range(1 + self.rounds):
            order = self.sides if number % 2 else self.sides[::-1]
            figures = {side: self._probe(side, words, store, mode) for side in order}
            pairs.append([figures[side] for side in self.sides])
        return pairs[1:]

    def _each_kernel(self, title, unit, pairs, suffix=""):
        for name in NAMES:
            self._row(f"{title}, {name}", unit, pairs, name + suffix)
        means = [
            [{"seconds": statistics.geometric_mean(run[name + suffix] for name in NAMES)} for run in pair]
            for pair in pairs
        ]
        self._row(f"{title}, geometric mean", unit, means)

    def _row(self, title, unit, pairs, figure="seconds"):
        """Prints each version's median, and the median of the pairs' ratios."""
        medians = [statistics.median(run[figure] for run in runs) * UNITS[unit] for runs in zip(*pairs)]
        ratios = sorted(new[figure] / old[figure] for new, old in pairs)
        self.ratios[title] = statistics.median(ratios)
        quarter = len(ratios) // 4
        cells = "".join(f"{median:>8.4g} {unit}" for median in medians)
        spread = f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}"
        print(f"{title:<58}{cells}  {self.ratios[title]:.2f} ({spread})", flush=True)
