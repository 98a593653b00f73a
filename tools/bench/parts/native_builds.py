"""What tvm-ffi, SGLang's JIT and TileLang spend on building: cold, and on a fresh node with a remote.

    tvm-ffi            `load_inline` of one CUDA file, which sorts with CUB
    sglang             SGLang's activation and add_constant modules, through its `load_jit`
    tilelang           SGLang's sparse attention, act_quant and mhc_post, each up to the end of its first call
    tilelang-product   one matrix product, likewise

It needs the environment of `make test-cuda-torch`. Each node has the bare stand-in for an H100, and no network. A
figure is the CPU time of the job and its children, from the end of its imports. Cold is a fresh node without
kernelcache. One node fills the remote. Then cold and fresh nodes take turns, and each figure is a median.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from tests.integrations.launcher.build_nodes import equipped  # noqa: E402
from tests.integrations.stand_in import cuda_nodes  # noqa: E402
from tests.nodes import FreshNode  # noqa: E402
from tests.processes import only_loopback  # noqa: E402

FILES = ROOT / "tools/bench/jobs/build_natively.py", ROOT / "tests/integrations/tilelang/tilelang_kernels.py"
ROWS = ("tvm-ffi", "sglang", "tilelang", "tilelang-product")


def on_a_fresh_node(folder, row, *options, cached=True):
    """Returns the seconds of the imports and of the builds."""
    node = FreshNode(tempfile.mkdtemp(dir=folder), *FILES, remote=Path(folder, "remote"))
    node.environment |= cuda_nodes.simulated(cuda_nodes.profile_of("H100"), 1, node.root)
    equipped(node, "tvm_ffi")
    launcher = [sys.executable, "-m", "kernelcache", "run", *options, "--"] if cached else []
    command = [*only_loopback(), *launcher, sys.executable, node.script, row]
    finished = subprocess.run(command, env=node.environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return tuple(map(float, re.search(r"imports (\S+) builds (\S+)", finished.stdout).groups()))


def compare(folder, row, rounds):
    (_, first), colds, freshes = on_a_fresh_node(folder, row), [], []
    for _ in range(rounds):
        colds.append(on_a_fresh_node(folder, row, cached=False))
        freshes.append(on_a_fresh_node(folder, row, "--require-warm"))
    (imports, cold), (our_imports, fresh) = (map(statistics.median, zip(*runs)) for runs in (colds, freshes))
    print(
        f"{row}: cold {cold:.2f} s; the node that fills the remote {first:.2f} s; a fresh node {fresh:.2f} s, "
        f"{fresh / cold:.3f} of cold; imports {imports:.2f} s, and {our_imports:.2f} s under kernelcache",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--row", action="append", choices=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for row in options.row or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            compare(folder, row, options.rounds)


if __name__ == "__main__":
    main()
