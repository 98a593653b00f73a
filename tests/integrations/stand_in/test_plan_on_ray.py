"""A plan of real libraries on a real Ray cluster, one of whose workers is killed on the way."""

import json
import sys
from pathlib import Path

import pytest

from tests.integrations.launcher.projects import compiler
from tests.integrations.stand_in.cuda_nodes import CardNode, PrewarmNode
from tests.processes import TIMEOUT, wait_until
from tests.workflows.plans.plans import states, write_plan
from tests.workflows.plans.ray_cluster import RayCluster, ended

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

TORCH = """
report(shape=list(torch.compile(lambda x: x.sin() * 2)(torch.ones(64, device="cuda")).shape))
"""
TRITON = """
import os, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

@triton.jit
def double(pointer, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(pointer + offsets, tl.load(pointer + offsets) * 2)

source = ASTSource(double, {"pointer": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 128})
triton.compile(source, target=GPUTarget("cuda", int(os.environ["KERNELCACHE_TARGET"][3:]), 32))
"""
# The first of its cells names the node that it is on, and waits there to be killed.
NVCC = """
if [ -n "$VICTIM" ] && mkdir "$VICTIM" 2>/dev/null; then
  pid=$$
  until grep -qx raylet /proc/$pid/comm; do pid=$(awk '/^PPid/ {print $2}' /proc/$pid/status); done
  echo $pid $$ > "$VICTIM/draft" && mv "$VICTIM/draft" "$VICTIM/pids"
  sleep 600
fi
cd "$(dirname "$0")"
exec "$1" -m kernelcache.integrations.launcher "$2" -arch=$KERNELCACHE_TARGET -cubin scale.cu -o "$TMPDIR/scale.cubin"
"""
CARDS = {"A100": "sm_80", "H100": "sm_90"}


def test_fresh_nodes_compile_nothing_after_a_plan_on_a_cluster_that_lost_a_worker(tmp_path):
    texts = {"kernel.py": TRITON, "build.sh": NVCC, "scale.cu": "__global__ void scale(float *x) { *x *= 2; }"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    files, remote, victim = [tmp_path / name for name in texts], tmp_path / "remote", tmp_path / "victim"
    builder = PrewarmNode(tmp_path / "builder", TORCH, *files, remote=remote)

    def commands(node):
        folder = Path(node.script).parent
        return {
            "nvcc": ["sh", folder / "build.sh", sys.executable, compiler("nvcc")],
            "torch": node.command(),
            "triton": [sys.executable, folder / "kernel.py"],
        }

    env = {"VICTIM": victim, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    jobs = [{"name": name, "command": words, "env": env} for name, words in commands(builder).items()]
    plan = write_plan(Path(builder.script).parent, *jobs, targets=list(CARDS))
    # The workers know nothing of the remote.
    with RayCluster(tmp_path / "cluster", builder.environment | {"KERNELCACHE_REMOTE": ""}) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        driver = cluster.start_plan(plan, KERNELCACHE_REMOTE=remote)
        wait_until(lambda: (victim / "pids").exists() or driver.poll() is not None)
        raylet, command = (victim / "pids").read_text().split()
        cluster.run("sh", "-c", f"kill -9 {raylet}; while [ -e /proc/{command} ]; do sleep 0.1; done")
        results = json.loads(ended(driver, timeout=4 * TIMEOUT)[0])
    assert states(results) == {(each["name"], card): "built" for each in jobs for card in CARDS}
    assert [each["left_out"] for each in results["cells"]] == [[]] * 6

    for card, target in CARDS.items():
        for name in commands(builder):
            node = CardNode(tmp_path / f"{card}-{name}", TORCH, *files, card=card, remote=remote)
            node.environment["KERNELCACHE_TARGET"] = target
            # It fails at any miss or bypass, and if nothing hits.
            node.kernelcache("run", "--require-warm", "--job", name, "--", *commands(node)[name])

    # A rehearsal takes the graph, so that the cell counts as warm.
    check = "prewarm", "--plan", plan, "--check", "--shard", "3/6", "--json"
    assert states(json.loads(builder.kernelcache(*check))) == {("torch", "A100"): "warm"}
