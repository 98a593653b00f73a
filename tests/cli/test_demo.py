import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT

WORKLOAD = [sys.executable, "-m", "kernelcache.cli.commands.demo_workload"]
TRITON_JOB = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(out):
    tl.store(out, 1.0)

triton.compile(triton.compiler.ASTSource(fill, {"out": "*fp32"}), target=GPUTarget("cuda", 90, 32))
import kernelcache
assert "/venv/" in kernelcache.__file__
"""


def counters(output):
    return {name: (int(cold), int(warm)) for name, cold, warm in re.findall(r"^(\w+) +(\d+) +(\d+)$", output, re.M)}


def test_the_demo_shows_cold_beside_warm_and_leaves_the_users_cache_alone(folder, cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = cli("demo")
    assert counters(output).items() >= {"compiles": (8, 0), "disk_hits": (0, 8)}.items()
    assert output.count("compile only") == 4
    assert "match NumPy's" in output
    assert "an empty cache and the same remote: 8 hits, 0 compiles" in output
    assert re.search(r"softmax missed for sm_90.*\n +array 0 \(x\) +float32\S+ \S+ -> float64", output)
    assert not folder.exists()


def test_the_demos_workload_says_what_to_install_when_there_is_no_c_compiler(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CC", "no-such-cc")
    assert "apt install gcc" in subprocess.check_output(WORKLOAD, text=True)


@pytest.mark.gpu
def test_the_demo_runs_on_a_gpu(cupy_on_gpu, cli):
    output = cli("demo")
    assert counters(output)["compiles"] == (4, 0)
    assert "The results on sm_" in output


@pytest.mark.slow
@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_the_launcher_and_an_adapter_run_when_installed_outside_the_checkout(tmp_path, source):
    def call(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    if source == "wheel":
        call(sys.executable, "-m", "build", "--installer", "uv", "--outdir", tmp_path / "dist", ROOT)
        call(sys.executable, "-m", "uv", "pip", "install", "--python", "venv", *(tmp_path / "dist").glob("*.whl"))
    else:
        requirement = f"""kernelcache[nvrtc13] @ git+{ROOT.as_uri().replace("file://", "file://localhost")}"""
        call(sys.executable, "-m", "pip", "--python", "venv", "install", "--quiet", "--no-compile", requirement)
    output = call("venv/bin/kernelcache", "demo")
    (tmp_path / "a.c").write_text("int f(void) { return 1; }")
    (tmp_path / "job.py").write_text(TRITON_JOB)
    # Triton is too large to install again. Its folder has no second kernelcache, since no .pth file is read there.
    env = ["env", f"PYTHONPATH={Path(importlib.util.find_spec('triton').origin).parents[1]}"]
    both = "venv/bin/kernelcache-cc gcc -c a.c && venv/bin/python job.py"
    for node in ("first", "second"):
        folders = [f"KERNELCACHE_DIR={node}", f"TRITON_HOME={tmp_path / node}", "KERNELCACHE_REMOTE=./remote"]
        call(*env, *folders, "venv/bin/kernelcache", "run", "--report", f"{node}.json", "--", "sh", "-c", both)
    events = json.loads((tmp_path / "second.json").read_text())["events"]
    assert [(each["origin"], each["tier"]) for each in events] == [("cc", "remote"), ("triton", "remote")]
    typed = list(tmp_path.glob("venv/lib/*/site-packages/kernelcache/py.typed"))
    shutil.rmtree(tmp_path / "venv")
    cold, warm = counters(output)["compiles"]
    assert typed
    assert warm == 0
    assert "needs CuPy" in output
    assert cold == 8 or (source == "wheel" and cold == 4 and "nvrtc13 extra" in output)
