"""FlashAttention-4's first forward and backward call, in CPU time: cold, and on a fresh node with a warm remote.

It needs a CUDA build of torch, and flash-attn-4. Attention is causal, in bfloat16, with heads of 128. Cold is a fresh
node without kernelcache. Unless --real is given, each node has the bare stand-in for its card, which launches nothing.
The clock starts after the imports, and counts all threads: tracing, the lowering or the lookup, and the host code's
build. The two rows take turns, and each is a median.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from tests import nodes  # noqa: E402
from tests.integrations.stand_in import cuda_nodes  # noqa: E402

JOB = ROOT / "tools/bench/jobs/flash_attention.py"


def new_node(folder, card):
    node = nodes.FreshNode(tempfile.mkdtemp(dir=folder), JOB, remote=Path(folder, "remote"))
    if card:
        node.environment |= cuda_nodes.simulated(cuda_nodes.profile_of(card), 1, node.root)
    return node


def seconds_in(output):
    forward, backward = map(float, output.splitlines()[-1].split())
    return {"forward": forward, "backward": backward, "both": forward + backward}


def compare(folder, card, rounds):
    first, colds, freshes = seconds_in(new_node(folder, card).run()), [], []
    for _ in range(rounds):
        colds.append(seconds_in(new_node(folder, card).run(cached=False)))
        output, report = new_node(folder, card).run_reported()
        assert {each["outcome"] for each in report["events"] if each["origin"] == "cute"} == {"hit"}
        freshes.append(seconds_in(output))
    for part, filling in first.items():
        cold, fresh = (statistics.median(each[part] for each in runs) for runs in (colds, freshes))
        print(
            f"{card or 'this GPU'}, {part}: cold {cold:.2f} s; the node that fills the remote {filling:.2f} s; "
            f"a fresh node {fresh:.2f} s, {fresh / cold:.2f} of cold",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", action="append", help="by default H100 and B200")
    parser.add_argument("--real", action="store_true", help="run the nodes on this machine's GPU")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for card in [None] if options.real else options.card or ["H100", "B200"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(folder, card, options.rounds)


if __name__ == "__main__":
    main()
