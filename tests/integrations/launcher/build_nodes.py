"""Nodes for libraries that run nvcc and ninja themselves."""

import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from tests.integrations.launcher.projects import compiler
from tests.processes import only_loopback, require


def toolkit_variables(root):
    """Returns the variables that name the CUDA toolkit of NVIDIA's wheels, with links in `root` that they lack."""
    toolkit = Path(compiler("nvcc")).parent.parent
    (links := Path(root, "links")).mkdir()
    (links / "libcudart.so").symlink_to(next(toolkit.glob("lib/libcudart.so.*")))
    # Neither the stand-in nor a driver has to be there for a link with -lcuda.
    subprocess.run(["cc", "-shared", "-o", links / "libcuda.so", "-x", "c", os.devnull], check=True)
    libraries = str(toolkit / "lib")
    return {"CUDA_HOME": str(toolkit), "LIBRARY_PATH": f"{links}:{libraries}", "LD_LIBRARY_PATH": libraries}


def equipped(node, library, real=False):
    """Gives a node nvcc and ninja. On a `real` GPU, the toolkit is the machine's."""
    require(find_spec(library), f"{library} is missing; see `make test-cuda-torch`")
    node.environment["PATH"] += f":{Path(sys.executable).parent}"
    if not real:
        node.environment |= toolkit_variables(node.root)
    return node


def without_a_network(node):
    """Runs a node's job in a network namespace of its own."""
    command = node.command
    node.command = lambda *arguments: [*only_loopback(), *command(*arguments)]
    return node


def outcomes(report, origin="cc"):
    """Counts the hits, misses and so on of one origin in a run's report."""
    assert not report["errors"], report
    assert not report["not_covered"], report["not_covered_because"]
    return dict(Counter(each["outcome"] for each in report["events"] if each["origin"] == origin))
