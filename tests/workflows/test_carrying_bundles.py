"""The recipes of docs/guides/carrying-bundles.md, run as they are written on fresh nodes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kernelcache.entries.signing import new_key_pair
from tests import servers
from tests.artifacts import entries_in
from tests.nodes import FreshNode
from tests.processes import ROOT, TIMEOUT, require

PAGE = (ROOT / "docs/guides/carrying-bundles.md").read_text()
JOB = """
import os, kernelcache as kc
for name in os.environ["NAMES"].split():
    kc.compile_cuda(f"__global__ void {name}() {{}}", name=name, target="sm_90")
print("compiled", kc.stats().compiles)
"""

pytestmark = pytest.mark.slow


class Registry(servers.Server):
    def __init__(self, folder):
        (self.port,) = servers.free_ports(1)
        super().__init__(["crane", "registry", "serve", "--address", f"127.0.0.1:{self.port}"], folder)
        self._wait(self._ready)


@pytest.fixture
def fresh_node(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    return lambda name: FreshNode(tmp_path / name, tmp_path / "train.py")


def shell(node, script, **variables):
    """Runs a script in the job's folder, and returns the number of compiles that it printed last."""
    variables["PATH"] = f"{Path(sys.executable).parent}:{node.environment['PATH']}"
    options = {"cwd": node.root / "job", "capture_output": True, "text": True, "timeout": TIMEOUT}
    finished = subprocess.run(["bash", "-ec", script], env=node.environment | variables, **options)
    assert finished.returncode == 0, finished.stderr
    return int(re.findall(r"compiled (\d+)", finished.stdout)[-1])


def test_githubs_cache_carries_what_the_last_run_used(fresh_node):
    workflow = (ROOT / "examples/deploy/github-cache.yml").read_text()
    *_, cache_step, job_step = yaml.safe_load(workflow)["jobs"]["train"]["steps"]
    saved = {}

    def run_workflow(run_id, names):
        """Does as `actions/cache` does: restores the latest key with the prefix, and saves only under a new key."""
        values = {"runner.arch": "X64", "github.run_id": str(run_id), "github.run_attempt": "1"}
        inputs = {
            name: re.sub(r"\${{ (\S+) }}", lambda m: values[m[1]], text) for name, text in cache_step["with"].items()
        }
        node = fresh_node(f"runner-{run_id}")
        path = node.root / "job" / inputs["path"]
        if earlier := [data for key, data in saved.items() if key.startswith(inputs["restore-keys"])]:
            path.write_bytes(earlier[-1])
        compiles = shell(node, job_step["run"], NAMES=names)
        saved.setdefault(inputs["key"], path.read_bytes())
        return compiles, sorted(each.name for each in entries_in(path) if each.role == "kernel")

    assert run_workflow(1, "a b") == (2, ["a", "b"])
    assert run_workflow(2, "b c") == (1, ["b", "c"])
    assert run_workflow(3, "b c") == (0, ["b", "c"])


def test_a_registry_carries_a_signed_bundle_to_a_strict_node(fresh_node, tmp_path):
    require(shutil.which("oras") and shutil.which("crane"), "oras or crane is not installed; see CONTRIBUTING.md")
    build, start = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    private, public = new_key_pair()
    with Registry(tmp_path / "registry") as registry:
        # ORAS speaks plain HTTP to this name alone.
        both = {"REGISTRY": f"localhost:{registry.port}", "TAG": "v1", "NAMES": "a b"}
        assert shell(fresh_node("ci"), build, KERNELCACHE_PRIVATE_KEY=private, **both) == 2
        on_node = {"KERNELS": str(tmp_path / "volume"), "KERNELCACHE_TRUSTED_KEYS": public, "KERNELCACHE_STRICT": "1"}
        assert shell(fresh_node("node"), start, **on_node, **both) == 0
