"""The start of vLLM's engine, in CPU time: cold, and on a fresh node with a warm remote.

It needs vLLM. The model is a tiny two-layer Qwen3 with dummy weights, which vLLM compiles as it does by default, in
three pieces. FlashInfer's sampler is off. Cold is a fresh node without kernelcache.
Unless --real is given, each node has the bare stand-in for an H100, which launches nothing. "Graphs" is the time in
vLLM's compile of the pieces, with AOTAutograd and the passes. "Whole start" is that of all processes, with their
imports. The two rows take turns, and each is a median.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from tests.integrations.vllm.vllm_nodes import EngineNode, starts_in  # noqa: E402


def measure(folder, card, *, cached):
    """Returns the seconds of one fresh node's start, and the number of its misses."""
    node = EngineNode(tempfile.mkdtemp(dir=folder), card=card, remote=Path(folder, "remote"))
    before, misses = sum(os.times()[2:4]), None
    if cached:
        (start,), report = node.start()
        misses = sum(each["outcome"] in ("miss", "bypass") for each in report["events"])
    else:
        finished = subprocess.run(node.command(), env=node.environment, capture_output=True, text=True, check=True)
        (start,) = starts_in(finished.stdout)
    return {"graphs": start["seconds"], "whole start": sum(os.times()[2:4]) - before, "misses": misses}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="run the nodes on this machine's GPU")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    card, colds, freshes = None if options.real else "H100", [], []
    with tempfile.TemporaryDirectory() as folder:
        first = measure(folder, card, cached=True)
        for _ in range(options.rounds):
            colds.append(measure(folder, card, cached=False))
            freshes.append(measure(folder, card, cached=True))
    for part in ("graphs", "whole start"):
        cold, fresh = (statistics.median(each[part] for each in runs) for runs in (colds, freshes))
        print(
            f"{part}: cold {cold:.1f} s; the node that fills the remote {first[part]:.1f} s; "
            f"a fresh node {fresh:.1f} s, {fresh / cold:.2f} of cold"
        )
    print(f"misses: {first['misses']} on the first node, and {max(each['misses'] for each in freshes)} on a fresh one")


if __name__ == "__main__":
    main()
