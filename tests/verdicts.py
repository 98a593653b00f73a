"""What `run --verify` found."""

import json
import subprocess

from tests.processes import TIMEOUT


def verdicts_in(report):
    """Returns how many entries were the same, different and not compared."""
    found = json.loads(report.read_text())["verify"]
    return [found[name] for name in ("same", "different", "not_compared")]


def verdicts_on(node, *arguments):
    """Verifies a fresh node's job. Returns the exit status and the counts."""
    report = node.root / "verified.json"
    run = node.python, "-m", "kernelcache", "run", "--verify", "--report", report, "--", node.python, node.script
    finished = subprocess.run([*run, *arguments], env=node.environment, capture_output=True, text=True, timeout=TIMEOUT)
    node.stderr = finished.stderr
    return finished.returncode, verdicts_in(report)
