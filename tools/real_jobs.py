"""Checks that real torch.compile jobs are warm on a fresh node, give the same results, and pass `run --verify`.

    python tools/real_jobs.py [trainer] [ddp] [fsdp2] [generate]

It lists what is retraced in each, and why. `trainer` needs the package `accelerate`.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from tests import nodes  # noqa: E402

WAYS = ("trainer", "ddp", "fsdp2", "generate")
nodes.TIMEOUT = 1800


def run(folder, way, *options):
    """Runs the job on a fresh node, and returns its results and its report."""
    node = nodes.FreshNode(tempfile.mkdtemp(dir=folder), ROOT / "tools/bench/jobs/llama_ways.py", remote=folder / way)
    node.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    report = node.root / "report.json"
    output = node.kernelcache("run", "--report", report, *options, "--", node.python, node.script, way)
    return sorted(line for line in output.splitlines() if line.startswith("result")), json.loads(report.read_text())


def check(folder, way):
    cold, _ = run(folder, way)
    warm, report = run(folder, way, "--require-warm")
    verified, verification = run(folder, way, "--require-warm", "--verify")
    assert cold
    assert cold == warm == verified, (cold, warm, verified)
    outcomes, reasons = Counter(), Counter()
    for event in report["events"]:
        outcomes[event["outcome"]] += event["times"]
        reasons[event["reason"]] += event["times"] * (event["outcome"] == "retraced")
    verdicts = {name: verification["verify"][name] for name in ("same", "different", "not_compared")}
    print(f"{way}: {dict(outcomes)}; verified: {verdicts}; {'; '.join(cold)}", flush=True)
    for reason, count in (+reasons).items():
        print(f"  {count} retraced: {reason}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[1:] or WAYS:
            check(Path(scratch), each)
