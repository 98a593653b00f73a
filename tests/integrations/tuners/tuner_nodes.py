"""Nodes for the autotuners' jobs. They have only a loopback interface, as FlashInfer may download kernels."""

import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from tests.integrations.stand_in.cuda_nodes import CardNode, PrewarmNode
from tests.processes import only_loopback, require

HERE = Path(__file__).parent


def card_node(root, library, code, **options):
    """Makes a node whose job has all the names of `<library>_job.py`."""
    return _node(CardNode, root, library, code, **options)


def prewarm_node(root, library, code, **options):
    return _node(PrewarmNode, root, library, code, **options)


def _node(kind, root, library, code, **options):
    require(find_spec(library), f"it needs {library}")
    root.mkdir()
    code = f"from {library}_job import *\n{textwrap.dedent(code)}"
    node = kind(root / "node", code, HERE / f"{library}_job.py", HERE / "stopwatch.py", **options)
    node.environment["FLASHINFER_NO_DOWNLOAD"] = "1"
    # The jobs for a real card ask FlashInfer for no kernel.
    if library == "flashinfer" and options.get("card", "simulated"):
        command = shlex.join([*only_loopback(), sys.executable])
        (python := root / "python").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        python.chmod(0o755)
        node.python = str(python)
    return node


def check_adapter(root, library, code, unknown_version):
    """Runs the conformance check from within a node, whose card and namespace it then has."""
    node = card_node(root, library, code, noise=1)
    files = [str(path) for path in Path(node.script).parent.iterdir() if str(path) != node.script]
    check = f"kc.check_adapter({library!r}, {node.script!r}, unknown_version={unknown_version!r}, files={files})"
    subprocess.run([node.python, "-c", f"import kernelcache as kc; {check}"], env=node.environment, check=True)


def tunings(node, *options):
    return [row for row in node.rows(*options) if row["role"] == "tuning"]
