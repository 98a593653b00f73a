"""CuTe's real headers through compile_cuda, and computed includes with an NVRTC that lists no headers."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.compilers.projects import KERNEL, defines, write
from tests.nodes import FreshNode
from tests.processes import run

pytestmark = [pytest.mark.slow, pytest.mark.install]

JOB = '''
import json, sys
import kernelcache as kc

source = """
#include <cute/layout.hpp>
extern "C" __global__ void fill(float* p) {
    auto layout = cute::make_layout(cute::make_shape(cute::Int<4>{}, cute::Int<8>{}));
    p[layout(threadIdx.x, 1)] = 2;
}"""
folders = [f"-I{sys.argv[1]}/{name}" for name in ("cutlass", "cuda", "cuda/cccl")]
entry = kc.compile_cuda(source, options=[*folders, "-std=c++17", "-default-device"], target=sys.argv[2])
print(json.dumps([entry.id, "libnvrtc" in open("/proc/self/maps").read()]))
'''


def install(folder, *wheels):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([*pip, *wheels], check=True)


def test_a_cute_kernel_hits_on_a_fresh_node_rebuilds_without_its_headers_and_sees_an_edit(tmp_path):
    # CUTLASS 4.2 declares templates that later versions of CCCL declare otherwise.
    install(tmp_path / "site", "nvidia-cutlass==4.2.0.0", "nvidia-cuda-cccl==13.0.85")
    here, there, script = tmp_path / "here", tmp_path / "at another päth", write(tmp_path / "job.py", JOB)
    shutil.move(tmp_path / "site/cutlass_library/source/include", here / "cutlass")
    shutil.move(tmp_path / "site/nvidia/cu13/include", here / "cuda")
    first = FreshNode(tmp_path / "first", script, remote=tmp_path / "remote")
    entry_id, mapped = json.loads(first.run(here, "sm_90"))
    assert mapped
    assert json.loads(first.run(here, "sm_90")) == [entry_id, False]
    first.kernelcache("export", tmp_path / "cute.kcb", "--name", "fill")

    shutil.move(here, there)
    builder = FreshNode(tmp_path / "builder", script, remote=tmp_path / "remote")
    builder.kernelcache("prewarm", "--target", "sm_80", "--from", tmp_path / "cute.kcb")
    fresh = FreshNode(tmp_path / "fresh", script, remote=tmp_path / "remote", strict=True)
    assert json.loads(fresh.run(there, "sm_90")) == [entry_id, False]
    assert not json.loads(fresh.run(there, "sm_80"))[1]

    # Only `#include CUDA_STD_HEADER(tuple)` reaches it.
    (header,) = [each for each in there.rglob("*") if each.match("cuda/std/tuple")]
    write(header, header.read_text() + "// edited\n")
    assert json.loads(first.run(there, "sm_90"))[0] != entry_id
    (difference,) = json.loads(first.kernelcache("why", "fill", "--json"))[0]["differences"]
    assert difference["part"].endswith("cuda/std/tuple")
    assert first.stats()["bypassed"] == 0
    shutil.rmtree(there), shutil.rmtree(tmp_path / "site")


def test_nvrtc_12_8_is_keyed_on_whole_include_folders(folder, tmp_path):
    install(tmp_path / "site", "nvidia-cuda-nvrtc-cu12==12.8.93")
    code = """
    from kernelcache.compilers.nvrtc import toolchain
    toolchain.cupy_major = lambda: 12
    entry = kc.compile_cuda(sys.argv[1], options="-Iinc", target="sm_90")
    print(json.dumps([entry.toolchain, kc.stats().compiles, kc.stats().bypassed]))
    """
    source, results = f"#define NAME(stem) <stem.h>\n#include NAME(v)\n{KERNEL}", []
    for value in (1, 2, 1):
        write(tmp_path / "inc/v.h", defines(value))
        results.append(run(code, source, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"})[0])
    assert results == [["nvrtc 12.8.93", compiles, 0] for compiles in (1, 1, 0)]
    shutil.rmtree(tmp_path / "site")
