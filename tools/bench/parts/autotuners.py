"""A first call that Helion or FlashInfer tunes: on the node that fills an empty remote, and then on a fresh node.

It needs a CUDA build of torch. Helion makes its quick search for a softmax on an H100, and FlashInfer tunes its
bfloat16 by FP4 product for three sizes on a B200. Unless --real is given, each node has the bare stand-in for its card.
All kernels are then compiled and none runs, so the accuracy check and FlashInfer's delay kernel are off, and a real
card would add the time of the benchmarks themselves. The clock starts after the imports, and counts the CPU time of the
job and its workers. A whole search of Helion's counts as one benchmark.
"""

import argparse
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from tests import nodes  # noqa: E402
from tests.integrations.stand_in import cuda_nodes  # noqa: E402

JOB = ROOT / "tools/bench/jobs/autotune.py"
CARDS = {"helion": "H100", "flashinfer": "B200"}


def measure(library, folder, noise, is_real):
    node = nodes.FreshNode(tempfile.mkdtemp(dir=folder), JOB, remote=Path(folder, "remote"))
    node.environment["FLASHINFER_NO_DOWNLOAD"] = "1"
    if not is_real:
        node.environment |= cuda_nodes.simulated(cuda_nodes.profile_of(CARDS[library]), 1, node.root)
        node.environment[cuda_nodes.NOISE] = str(noise)
    output, report = node.run_reported(library)
    return float(output.splitlines()[-1]), f"{report['timings']} benchmarks, {report['misses']} misses"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", action="append", choices=CARDS, help="by default both")
    parser.add_argument("--real", action="store_true", help="run the nodes on this machine's GPU")
    options = parser.parse_args()
    for library in options.library or CARDS:
        with tempfile.TemporaryDirectory() as folder:
            (cold, did), (fresh, does) = (measure(library, folder, noise, options.real) for noise in (1, 2))
        print(
            f"{library}: cold {cold:.2f} s, {did}; a fresh node {fresh:.2f} s, {does}; {fresh / cold:.2f} of cold",
            flush=True,
        )


if __name__ == "__main__":
    main()
