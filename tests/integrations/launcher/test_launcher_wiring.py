"""`kernelcache run` puts kernelcache-cc in front of the compilers that libraries run."""

import os
import sys
from pathlib import Path

import pytest

from tests.integrations.inductor.torch_nodes import TorchNode
from tests.integrations.launcher.projects import Project, compiler, script
from tests.nodes import FreshNode
from tests.processes import ROOT

pytestmark = pytest.mark.slow

EXTENSION = """
import ctypes
from torch.utils.cpp_extension import load_inline
source = 'extern "C" int answer() { return 42; }'
path = load_inline("small", source, no_implicit_headers=True, is_python_module=False)
report(answer=ctypes.CDLL(path).answer())
"""
KERNEL = 'extern "C" __global__ void k(int* x) { *x = 1; }'
RUN = (sys.executable, "-m", "kernelcache", "run", "--")


def torch_node(tmp_path, name, code=EXTENSION, **options):
    node = TorchNode(tmp_path / name, code, remote=tmp_path / "remote", **options)
    # ninja lies there.
    node.environment["PATH"] = f"{node.root}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return node


def test_a_torch_extension_hits_on_a_fresh_node_even_where_ccache_is_installed(tmp_path):
    assert torch_node(tmp_path, "first").report()["answer"] == 42
    second = torch_node(tmp_path, "second", strict=True)
    second.move_the_environment()
    script(second.root / "bin/ccache", 'exec "$@"')
    assert second.report()["answer"] == 42
    assert second.stats().items() >= {"remote_hits": 1, "misses": 0, "bypassed": 0}.items()


def test_an_extension_that_is_built_already_and_the_users_own_launcher_are_left_alone(tmp_path):
    code = """
import inspect, pathlib
from torch.utils import cpp_extension
import kernelcache

def launched(folder, **variables):
    os.environ.update(variables)
    os.makedirs(folder, exist_ok=True)
    names = inspect.signature(cpp_extension._write_ninja_file).parameters
    given = dict(path=f"{folder}/build.ninja", sources=["k.cu"], objects=["k.o"], with_cuda=True)
    cpp_extension._write_ninja_file(**dict.fromkeys(names) | given)
    rules = [line for line in open(given["path"]) if line.startswith("  command = ") and "-c $in" in line]
    return ["kernelcache" in rule for rule in rules]

os.chdir(os.environ["TMPDIR"])
cpp_extension.CUDA_HOME = "/cuda"
launched("built"), pathlib.Path("built/.ninja_log").touch()
kernelcache.install()
report(
    built=launched("built"),
    new=launched("new"),
    own_nvcc=launched("new", PYTORCH_NVCC="sccache /cuda/bin/nvcc"),
    own_cxx=launched("new", CXX="cached-g++"),
)
"""
    found = torch_node(tmp_path, "node", code).report(cached=False)
    assert (found["built"], found["new"]) == ([False, False], [True, True])
    assert (found["own_nvcc"], found["own_cxx"]) == ([True, False], [False, False])


def test_the_commands_of_deepgemm_and_flashinfer_hit_on_a_fresh_node(tmp_path):
    # As each library writes them. Neither installs without gigabytes of CUDA.
    commands = """
    $DG_JIT_NVCC_COMPILER --version | grep -q release &&
    $DG_JIT_NVCC_COMPILER "$PWD/k.cu" -cubin -o "$PWD/k.cubin" -std=c++20 --diag-suppress=39,161 -I"$PWD" \\
      --ptxas-options=--register-usage-level=10 --gpu-architecture=sm_90a --compiler-options=-fPIC,-O3,-Wno-abi -O3 &&
    $FLASHINFER_NVCC_LAUNCHER $CUDA_HOME/bin/nvcc --generate-dependencies-with-compile -MF k.o.d --threads=1 \\
      -Xfatbin=-compress-all -static-global-template-stub=false -use_fast_math -c k.cu -o k.o
    """
    variables = {"CUDA_HOME": Path(compiler("nvcc")).parent.parent, "KERNELCACHE_REMOTE": tmp_path / "remote"}
    for name, summary in (("first", "0 hits, 2 misses"), ("second", "2 hits, 0 misses")):
        project = Project(tmp_path / name, {"k.cu": KERNEL}, **variables)
        project.run(*RUN, "sh", "-c", commands)
        assert summary in project.stderr

    show = ("sh", "-c", 'echo "$DG_JIT_NVCC_COMPILER,$FLASHINFER_NVCC_LAUNCHER"')
    assert project.run(*RUN, *show, DG_JIT_NVCC_COMPILER="own", FLASHINFER_NVCC_LAUNCHER="ccache") == "own,ccache\n"
    assert project.run(*RUN, *show, KERNELCACHE_ADAPTERS="-cc") == ",\n"
    assert project.run(*RUN, *show, DJ_JIT_NVCC_COMPILER="own").startswith(",")
    assert project.run(*RUN, "sh", "-c", "DJ_JIT_NVCC_COMPILER=echo $DG_JIT_NVCC_COMPILER own") == "own\n"


def test_no_compiler_variable_is_set_until_there_is_a_compiler(tmp_path):
    code = """
import os, sys
print(os.environ.get("DG_JIT_NVCC_COMPILER"), os.environ.get("FLASHINFER_NVCC_LAUNCHER"))
os.environ["CUDA_HOME"] = sys.argv[1]
import deep_gemm
print(os.path.basename(os.environ["DG_JIT_NVCC_COMPILER"]))
"""
    toolkit = Path(compiler("nvcc")).parent.parent
    project = Project(tmp_path / "node", {"job.py": code, "deep_gemm.py": ""}, CUDA_HOME=tmp_path)
    job = (*RUN, sys.executable, "job.py", toolkit)
    assert project.run(*job) == "None None\ndeep_gemm_nvcc\n"
    assert project.run(*RUN, "env", f"CUDA_HOME={tmp_path}", *job, CUDA_HOME=toolkit).startswith("None ")


def test_cupys_nvcc_back_end_hits_with_the_environment_at_another_path(tmp_path):
    (tmp_path / "job.py").write_text(f"""
import cupy, cupy_modules, hashlib
cupy_modules.replace_the_gpu()
print(hashlib.sha256(cupy_modules.compile_source({KERNEL!r}, backend="nvcc").cubin).hexdigest())
""")
    files, printed = (tmp_path / "job.py", ROOT / "tools/cupy_modules.py"), []
    for name in ("first", "second"):
        node = FreshNode(tmp_path / name, *files, remote=tmp_path / "remote", strict=name == "second")
        node.environment["NVCC"] = compiler("nvcc")
        if name == "second":
            node.move_the_environment()
        printed.append(node.run())
    assert printed[0] == printed[1]
    assert node.stats().items() >= {"remote_hits": 2, "misses": 0, "bypassed": 0}.items()


@pytest.mark.gpu
def test_a_cuda_extension_from_another_node_runs_on_a_gpu(cupy_on_gpu, tmp_path):
    extensions = pytest.importorskip("torch.utils.cpp_extension")
    if not extensions.CUDA_HOME:
        pytest.skip("torch finds no CUDA toolkit")
    code = """
    import ctypes
    from torch.utils.cpp_extension import load_inline
    source = '__global__ void k(int* x) { *x = 7; } extern "C" void fill(int* x) { k<<<1, 1>>>(x); }'
    path = load_inline("fill", "", source, no_implicit_headers=True, is_python_module=False)
    x = torch.zeros(1, dtype=torch.int32, device="cuda")
    ctypes.CDLL(path).fill(ctypes.c_void_p(x.data_ptr()))
    report(value=x.item())
    """
    torch_node(tmp_path, "first", code).run()
    assert torch_node(tmp_path, "second", code, strict=True).report()["value"] == 7
