"""A CUDA torch job's first step: cold, with torch's own folder warm, and on two kinds of fresh node.

One has the remote that a node with the card has filled, which holds tuning results as the warm folder does. The other
has a rehearsed bundle, and must still run the benchmarks.

It needs a CUDA build of torch, transformers and timm. Unless --real is given, each node has the bare stand-in for its
card, with random timings. So a figure is the host's work alone: on a card, the node with the bundle also spends time on
the benchmarks that are counted here. The warm rows take turns. A time is a median, and a ratio is the median of each
round's. Inductor is imported before the clock starts.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from kernelcache.support.gpu_profile import read_profile  # noqa: E402
from tests import nodes  # noqa: E402
from tests.integrations.stand_in import cuda_nodes  # noqa: E402

FILES = ROOT / "tools/bench/jobs/train_on_cuda.py", ROOT / "tests/integrations/stand_in/simulated_card.py"
MODELS = ("gemma2", "phi3", "t5", "bert", "convnext_atto")
nodes.TIMEOUT = 3600


def new_node(folder, profile=None, noise=1):
    node = nodes.FreshNode(tempfile.mkdtemp(dir=folder), *FILES)
    node.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if profile:
        node.environment |= cuda_nodes.simulated(profile, 1, node.root) | {cuda_nodes.NOISE: str(noise)}
    return node


def first_step(output):
    return float(re.search(r"first step: ([\d.]+) s", output)[1])


def rehearse(folder, model, profile):
    ci, started = new_node(folder), time.perf_counter()
    (target := ci.root / "card.json").write_text(json.dumps(profile._asdict()))
    bundle = ci.root / "kernels.kcb"
    output = ci.kernelcache("prewarm", "--target", target, "-o", bundle, "--", ci.python, ci.script, model)
    sizes = ", ".join(dict.fromkeys(re.findall(r"^(?:on the GPU|in memory): .*", output, re.MULTILINE)))
    counts = output.splitlines()[-1].split(". ")[0]
    print(f"{model}: rehearsed in {time.perf_counter() - started:.0f} s; {sizes}; {counts}")
    return bundle


def run_fresh(folder, model, profile, noise, variables):
    """Runs the job on a fresh node that has these variables. Returns its first step, and what it had to do."""
    node = new_node(folder, profile, noise)
    node.environment |= variables
    output, report = node.run_reported(model)
    missed = Counter(each["origin"] for each in report["events"] if each["outcome"] in ("miss", "bypass"))
    return first_step(output), (
        f"compiled {missed.total() - missed['inductor']} kernels and {missed['inductor']} graphs, "
        f"retraced {report['retraced']}, ran {report['timings']} benchmarks"
    )


def compare(folder, model, options):
    profile = read_profile(0) if options.real else cuda_nodes.profile_of(options.card)
    simulated, sources = None if options.real else profile, {}
    if options.only != "remote":
        sources["a rehearsed bundle"] = {"KERNELCACHE_BUNDLES": str(rehearse(folder, model, profile))}
    if not options.rounds:
        return
    alone = new_node(folder, simulated)
    print(f"{model}: cold {first_step(alone.run(model, cached=False)):.1f} s", flush=True)
    if options.only != "bundle":
        sources["a card's remote"] = remote = {"KERNELCACHE_REMOTE": os.path.join(folder, "remote")}
        print(f"  cold under kernelcache {run_fresh(folder, model, simulated, 1, remote)[0]:.1f} s", flush=True)
    warm, fresh = [], {source: [] for source in sources}
    for number in range(options.rounds):
        warm.append(first_step(alone.run(model, cached=False)))
        for source, variables in sources.items():
            fresh[source].append(run_fresh(folder, model, simulated, 2 + number, variables))
    print(f"  torch's warm folder {statistics.median(warm):.2f} s")
    for source, runs in fresh.items():
        seconds, work = zip(*runs)
        ratios = [ours / theirs for ours, theirs in zip(seconds, warm)]
        print(
            f"  from {source} {statistics.median(seconds):.2f} s, {statistics.median(ratios):.2f} of warm "
            f"({min(ratios):.2f} to {max(ratios):.2f}); {'; or '.join(dict.fromkeys(work))}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help=f"llama-7b, any of timm's, or by default {', '.join(MODELS)}")
    parser.add_argument("--card", default="H100")
    parser.add_argument("--real", action="store_true", help="run the nodes on this machine's GPU")
    parser.add_argument("--rounds", type=int, default=5, help="of the warm rows; with 0 it only rehearses")
    parser.add_argument("--only", choices=("remote", "bundle"), help="time one kind of fresh node")
    options = parser.parse_args()
    for model in options.model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            compare(folder, model, options)


if __name__ == "__main__":
    main()
