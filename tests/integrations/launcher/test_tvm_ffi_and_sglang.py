"""The ninja builds of tvm-ffi and of SGLang's JIT go through kernelcache-cc."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import kernelcache as kc
from tests.integrations.launcher.build_nodes import equipped, outcomes, without_a_network
from tests.integrations.stand_in.cuda_nodes import CardNode, PrewarmNode
from tests.nodes import FreshNode, script
from tests.processes import require

# tvm-ffi imports torch if it can, which takes longer than these builds.
NO_TORCH = "import sys; sys.modules['torch'] = None\n"
HOST_JOB = f"""{NO_TORCH}
import os, pathlib, tvm_ffi.cpp
here = pathlib.Path(__file__).parent
source = '#include "step.h"\\nint add(int x) {{ return x + STEP + MORE; }}'
flags = [f"-DMORE={{os.environ.get('MORE', 0)}}"]
module = tvm_ffi.cpp.load_inline(
    "add", cpp_sources=source, functions="add", extra_cflags=flags, extra_include_paths=[str(here)]
)
print(module.add(10))
"""
CUDA_JOB = f"""{NO_TORCH}
import pathlib, tvm_ffi.cpp
print(tvm_ffi.cpp.build("k", cuda_files=[str(pathlib.Path(__file__).with_name("k.cu"))]).endswith(".so"))
"""
SGLANG_JOB = """
import sglang
from sglang.kernels.ops.elementwise.add_constant import add_constant
x = torch.arange(1000, dtype=torch.int32, device="cuda")
y = add_constant(x, 7)
report(sglang=sglang.__file__, is_right=torch.equal(y.cpu(), torch.arange(7, 1007, dtype=torch.int32)))
"""


def cuda_torch(test):
    return pytest.mark.slow(pytest.mark.cuda_torch(test))


@pytest.fixture
def header(tmp_path):
    require(find_spec("tvm_ffi"), "tvm_ffi is missing; see `make test-cuda-torch`")
    (path := tmp_path / "step.h").write_text("#define STEP 1\n")
    return path


@cuda_torch
def test_tvm_ffi_conforms(tmp_path, header):
    newer = (
        "import tvm_ffi.cpp.extension as e; old = e.build_ninja; e.build_ninja = lambda build_dir, j=1: old(build_dir)"
    )
    kc.check_adapter("cc", script(tmp_path, HOST_JOB), unknown_version=NO_TORCH + newer, files=[header])


@cuda_torch
def test_tvm_ffis_own_folder_is_kept_and_hides_nothing(tmp_path, header):
    job, remote = script(tmp_path, HOST_JOB), tmp_path / "remote"
    first, second = (equipped(FreshNode(tmp_path / name, job, header, remote=remote), "tvm_ffi") for name in "ab")

    def run(node):
        output, report = node.run_reported()
        return int(output), outcomes(report)

    assert first.run(cached=False) == "11\n"
    (library,) = first.root.glob("home/**/add.so")
    built = library.stat().st_mtime_ns
    assert run(first) == (11, {})
    first.kernelcache("run", "--record", bundle := tmp_path / "step.kcb", "--", first.python, first.script)
    assert "main.cpp" in first.kernelcache("ls", "--bundle", bundle)
    assert library.stat().st_mtime_ns == built

    assert run(second) == (11, {"hit": 1})
    assert run(second) == (11, {})
    # ninja knows of the header only from the hit's depfile.
    (second.root / "job/step.h").write_text("#define STEP 2\n")
    assert run(second) == (12, {"miss": 1})
    second.environment["MORE"] = "100"
    assert run(second) == (112, {"miss": 1})
    Path(second.script).write_text(HOST_JOB.replace("x + STEP", "x - STEP"))
    assert run(second) == (108, {"miss": 1})


@cuda_torch
def test_tvm_ffi_prewarms_for_each_target_with_no_gpu(tmp_path):
    (kernel := tmp_path / "k.cu").write_text("__global__ void k(int* x) { *x = 1; }")
    job, bundle = script(tmp_path, CUDA_JOB), tmp_path / "kernels.kcb"
    ci, node = (equipped(FreshNode(tmp_path / name, job, kernel), "tvm_ffi") for name in ("ci", "node"))
    ci.kernelcache("prewarm", "--target", "A100,H100", "--require-warm", "-o", bundle, "--", ci.python, ci.script)
    rows = json.loads(ci.kernelcache("ls", "--json", "--bundle", bundle))
    assert sorted(row["target"] for row in rows if row["role"] == "kernel") == ["sm_80", "sm_90"]
    (smi := node.root / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    smi.chmod(0o755)
    node.environment |= {"KERNELCACHE_BUNDLES": str(bundle), "PATH": f"{node.root}:{node.environment['PATH']}"}
    assert outcomes(node.run_reported()[1]) == {"hit": 1}


def install_sglang_in(node):
    """Gives a node its own copy of SGLang's kernels, and returns their folder."""
    installed, copy = Path(find_spec("sglang").origin).parent, node.root / "site-packages/sglang"
    shutil.copytree(installed / "kernels/jit", copy / "kernels/jit")
    for path in (*installed.iterdir(), *installed.glob("kernels/*")):
        if not (link := copy / path.relative_to(installed)).exists():
            link.symlink_to(path)
    node.environment["PYTHONPATH"] = f"{copy.parent}:{node.environment.get('PYTHONPATH', '')}".rstrip(":")
    return copy / "kernels/jit"


@cuda_torch
def test_a_kernel_of_sglang_is_prewarmed_and_hits_where_sglang_lies_elsewhere(tmp_path):
    ci = without_a_network(equipped(PrewarmNode(tmp_path / "ci", SGLANG_JOB), "sglang"))
    ci.prewarm("--require-warm")
    node = without_a_network(equipped(CardNode(tmp_path / "node", SGLANG_JOB, bundle=ci.bundle), "sglang"))
    kernels = install_sglang_in(node)
    (result,), report = node.run_with()
    assert result["sglang"].startswith(str(node.root))
    assert outcomes(report) == {"hit": 1}
    # SGLang keeps a build only if it has read its depfile.
    assert outcomes(node.run_with()[1]) == {}
    assert outcomes(node.run_with("--record", tmp_path / "step.kcb")[1]) == {"hit": 1}
    (library,) = node.root.glob("home/.cache/sglang/**/*.so")
    before = library.stat().st_ino
    node.kernelcache("revoke", *(each["id"] for each in report["events"]))
    assert [outcomes(node.run_with()[1]) for _ in range(2)] == [{"miss": 1}, {}]
    assert library.stat().st_ino != before
    with open(kernels / "include/sgl_kernel/utils.cuh", "a") as file:
        file.write("namespace sglang { inline int edited = 1; }\n")
    # Strict mode spares the compile.
    node.environment["KERNELCACHE_STRICT"] = "1"
    with pytest.raises(AssertionError, match="Failed to build JIT module"):
        node.run_with()
    assert "utils.cuh" in node.kernelcache("why", "add_constant_cuda.cu")


@pytest.mark.gpu
def test_a_cuda_kernel_of_tvm_ffi_from_a_prewarmed_bundle_runs_on_a_gpu(tmp_path):
    torch = pytest.importorskip("torch")
    if not (find_spec("tvm_ffi") and torch.cuda.is_available()):
        pytest.skip("it needs tvm_ffi and a GPU")
    code = """
    import tvm_ffi.cpp
    source = '''
    __global__ void twice(float* x) { x[threadIdx.x] *= 2; }
    void run(tvm::ffi::TensorView x) { twice<<<1, 64>>>(static_cast<float*>(x.data_ptr())); }
    '''
    x = torch.arange(64.0, device="cuda")
    tvm_ffi.cpp.load_inline("twice", cuda_sources=source, functions="run").run(x)
    report(values=x.tolist())
    """
    ci = equipped(PrewarmNode(tmp_path / "ci", code), "tvm_ffi", real=True)
    ci.prewarm(target="sm_{}{}".format(*torch.cuda.get_device_capability()))
    node = equipped(CardNode(tmp_path / "node", code, card=None, bundle=ci.bundle), "tvm_ffi", real=True)
    (result,), report = node.run_with()
    assert outcomes(report) == {"hit": 1}
    assert result["values"] == list(range(0, 128, 2))
