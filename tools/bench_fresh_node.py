"""The first training step under torch.compile: cold, with a warm Inductor folder, and on a fresh node with each cache.

Every figure is from a new process. A fresh node has an empty HOME and TMPDIR, and the script at another path.
"""

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from tests import servers  # noqa: E402
from tests.nodes import FreshNode  # noqa: E402

JOBS = {"transformer": ROOT / "examples/train_torch.py", "llama": ROOT / "tools/train_llama.py"}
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


class Bench:
    def __init__(self, folder, script):
        self.folder, self.script = Path(folder), script
        self.losses = set()
        self.seconds = {}

    def node(self, *files, **options):
        return FreshNode(tempfile.mkdtemp(dir=self.folder), *files, self.script, **options)

    def step(self, row, node, *arguments, cached=False, command=None):
        """Runs the job, notes its first step's seconds under `row`, and checks that its losses are as ever."""
        words = (*arguments, "--steps", "2")
        output = (
            node.kernelcache(*command, node.python, node.script, *words) if command else node.run(*words, cached=cached)
        )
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
        cold, warm = (statistics.median(self.seconds[row]) for row in ("Cold", "A warm Inductor folder"))
        print(f"{self.script.name:<52}{'first step':>10}{'of cold':>9}{'of warm':>9}  each run")
        for row, each in self.seconds.items():
            if row:
                median, runs = statistics.median(each), " ".join(f"{seconds:.2f}" for seconds in each)
                print(f"{row:<52}{median:>8.2f} s{median / cold:>9.3f}{median / warm:>9.2f}  {runs}")
        pairs = zip(self.seconds["Cold, under kernelcache"], self.seconds["Cold"])
        print(f"Cold under kernelcache over cold, median of pairs: {statistics.median(a / b for a, b in pairs):.3f}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append", help="all by default")
    parser.add_argument("--rounds", type=int, default=7, help="of the warm rows")
    parser.add_argument("--cold-rounds", type=int, default=3, help="pairs of cold runs")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch's own caches")
    options = parser.parse_args()
    for job in options.job or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(folder, JOBS[job])
            bench.warm(options.rounds, *bench.cold(options.cold_rounds))
            if not options.no_peers:
                bench.peers()
            bench.print()


if __name__ == "__main__":
    main()
