import dataclasses
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cupy
import pytest
from cupy.cuda import compiler

import kernelcache as kc
from kernelcache.headers import installed
from tests.artifacts import entries_in, write_bundle
from tests.compilers.projects import KERNEL, TEMPLATE, defines, write
from tests.nodes import script
from tests.processes import ROOT, run
from tools import cupy_modules
from tools.cupy_modules import compile_module, compile_source

pytestmark = pytest.mark.interpreter

UFUNC = 'extern "C" __global__ void cupy_add__float32(CArray<float, 1, 1, 1> a) { a[0] = a[0] + a[1]; }'
CHILD = """
    import cupy, cupy_modules
    cupy_modules.replace_the_gpu()
    def everything():
        chosen = [each for name, each in cupy_modules.raw_modules().items() if name == "_bspline.D_BOOR_MODULE"]
        modules = map(cupy_modules.compile_module, chosen)
        return [*modules, cupy_modules.compile_source(sys.argv[1], headers=True)]
"""


@pytest.fixture(autouse=True)
def own_path(folder, tmp_path, monkeypatch):
    """CuPy's compile path with no GPU. Afterwards CuPy is as it was."""
    for name, value in cupy_modules.stand_ins().items():
        monkeypatch.setattr(compiler, name, value)
    monkeypatch.setattr(compiler, "_compile_module_with_cache", compiler._compile_module_with_cache)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", compiler._DiskKernelCacheBackend())


def test_the_adapter_conforms(tmp_path):
    job = f"""
import cupy_modules
cupy_modules.replace_the_gpu()
module = cupy_modules.compile_source({TEMPLATE!r}, name_expressions=("scale<int>",))
print(module.cubin.rstrip(bytes(1)), module.mapping)
"""
    newer = "import cupy; cupy.__version__ = '15.0.0'"
    kc.check_adapter("cupy", script(tmp_path, job), unknown_version=newer, files=[ROOT / "tools/cupy_modules.py"])


@pytest.mark.parametrize("name", ["_bspline.D_BOOR_MODULE", "_interpolate.PPOLY_MODULE"])
def test_a_real_module_equals_cupys_own_byte_for_byte(name, counted, cli):
    module = cupy_modules.raw_modules()[name]
    theirs = compile_module(module)
    assert kc.install_cupy()
    ours = compile_module(module)
    assert (ours.cubin, ours.mapping) == (theirs.cubin + b"\0", theirs.mapping)
    assert (counted("compiles"), counted("bypassed")) == (1, 0)
    assert cli("ls", "--json")[0]["name"] in module.code


def test_a_kernel_with_cupys_headers_has_a_readable_name_and_a_full_recipe(cli):
    theirs = compile_source(UFUNC, headers=True)
    kc.install_cupy()
    assert compile_source(UFUNC, headers=True).cubin == theirs.cubin + b"\0"
    assert [(row["name"], row["target"]) for row in cli("ls", "--json")] == [("cupy_add__float32", "sm_90")]
    assert cli("verify", "--recompile", "--json")["not_rebuilt"] == {}


def test_a_changed_user_header_is_not_served_stale_and_the_working_directory_is_not_searched(tmp_path, monkeypatch):
    kc.install_cupy()
    monkeypatch.chdir(tmp_path)
    write("v.h", "#error CuPy would not look here\n")
    cubins = []
    for value in (1, 2, 1):
        write("inc/v.h", defines(value))
        cubins.append(compile_source(f'#include "v.h"\n{KERNEL}', ["-Iinc"], headers=True).cubin)
    assert cubins[0] == cubins[2] != cubins[1]
    assert len(kc.Cache()) == 2


def test_a_header_behind_a_computed_include_is_cached_and_not_served_stale(tmp_path, counted):
    kc.install_cupy()
    cubins = []
    for value in (1, 2, 1):
        header = write(tmp_path / "v.h", defines(value))
        cubins.append(compile_source(f"#include NAME\n{KERNEL}", [f'-DNAME="{header}"']).cubin)
    assert cubins[0] == cubins[2] != cubins[1]
    assert (counted("compiles"), counted("bypassed")) == (2, 0)


def test_if_the_driver_refuses_our_build_cupy_makes_its_own(monkeypatch, counted):
    class Picky(cupy_modules.Loaded):
        def load(self, cubin):
            super().load(b"" if len(cubin) % 2 == 0 else cubin)

    monkeypatch.setattr(compiler.function, "Module", Picky)
    kc.install_cupy()
    assert compile_source(TEMPLATE).cubin
    assert (counted("compiles"), counted("bypassed")) == (1, 1)


def test_errors_and_the_log_stream_are_cupys(counted):
    kc.install_cupy()
    with pytest.raises(compiler.CompileException, match="VALUE") as caught:
        compile_source(KERNEL)
    cold, warm = io.StringIO(), io.StringIO()
    for stream in (cold, warm):
        compile_source("__global__ void k() { int unused; }", log_stream=stream)
    assert caught.value.source == KERNEL
    assert not isinstance(caught.value.__context__, kc.CompileError)
    assert counted("bypassed") == 0
    assert cold.getvalue().count('"unused"') == 1
    assert warm.getvalue() == ""


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [({"backend": "nvcc"}, {}), ({"jitify": True}, {}), ({"options": ("-rdc=true",)}, {}), ({"to_ltoir": True}, {})]
    + [
        ({"options": ("-arch=sm_80",)}, {}),
        ({"options": ("-I/usr/include/",)}, {}),
        ({}, {"CUPY_CACHE_IN_MEMORY": "1"}),
        ({}, {"CUPY_CUDA_COMPILE_WITH_DEBUG": "1"}),
    ],
)
def test_what_is_not_handled_reaches_cupy_untouched(monkeypatch, counted, arguments, variables):
    kc.install_cupy()
    seen = []
    monkeypatch.setattr(
        compiler, "_compile_with_cache_cuda", lambda *args, **more: seen.append((args, more)) or "CuPy's"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for seam in (compiler._compile_module_with_cache, compiler._compile_module_with_cache.__wrapped__):
        assert seam(TEMPLATE, **arguments) == "CuPy's"
    assert seen[0] == seen[1]
    assert (counted("bypassed"), counted("misses")) == (1, 0)


@pytest.mark.parametrize("way", ["-I", "an absolute name"])
def test_what_is_left_to_cupy_sees_an_edited_header(tmp_path, monkeypatch, counted, way):
    kc.install_cupy()
    monkeypatch.setattr(compiler, "_use_ptx", True)
    cubins = []
    for value in (1, 2):
        header = write(tmp_path / "v.h", defines(value))
        name, options = ("v.h", [f"-I{tmp_path}"]) if way == "-I" else (header, [])
        cubins.append(compile_source(f'#include "{name}"\n{KERNEL}', options).cubin)
    assert cubins[0] != cubins[1]
    assert counted("bypassed") == 2


def test_what_is_left_to_cupy_keeps_its_folder_if_it_reads_only_installed_headers(monkeypatch):
    kc.install_cupy()
    monkeypatch.setattr(compiler, "_use_ptx", True)
    first = compile_source(UFUNC, headers=True)
    monkeypatch.setattr(compiler, "_compile_using_nvrtc_no_warning", None)
    assert compile_source(UFUNC, headers=True).cubin == first.cubin


def test_verify_names_a_wrong_cubin(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tools"), str(ROOT)]))
    code = f"import cupy_modules as m; m.replace_the_gpu(); m.compile_source({UFUNC!r}, headers=True)"
    job = "--", sys.executable, "-c", code
    kc.install_cupy()
    compile_source(UFUNC, headers=True)
    cli("export", tmp_path / "r.kcb")
    other = compile_source(UFUNC.replace("+", "*"), headers=True).cubin
    entries = entries_in(tmp_path / "r.kcb")
    wrong = [
        dataclasses.replace(each, binary=other) if each.origin == "cupy" and each.role == "kernel" else each
        for each in entries
    ]
    write_bundle(tmp_path / "wrong.kcb", wrong)
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(tmp_path / "wrong.kcb"))
    assert "differs: cupy_add__float32" in cli("run", "--dir", tmp_path / "empty", "--verify", *job, status=1)


def test_a_cubin_that_the_driver_refuses_is_rebuilt(tmp_path, cli, counted):
    kc.install_cupy()
    good = compile_source(TEMPLATE, name_expressions=("scale<int>",))
    cli("export", tmp_path / "good.kcb")
    (stored,) = (each for each in entries_in(tmp_path / "good.kcb") if each.role == "kernel")
    kc.Cache().insert(dataclasses.replace(stored, binary=b"not a cubin"), replace=True)
    kc.install_cupy(cache=kc.Cache())
    assert compile_source(TEMPLATE, name_expressions=("scale<int>",)).cubin == good.cubin
    assert counted("compiles") == 2
    assert not hasattr(compiler._compile_module_with_cache.__wrapped__, "__wrapped__")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(compiler, "_compile_module_with_cache", lambda source, options, novel: None)]
    + [(compiler, "_compile_with_cache_cuda", lambda: ("-ftz=true", "--use_fast_math"))],
)
def test_a_seam_that_is_not_recognised_is_left_alone(monkeypatch, caplog, owner, name, value):
    monkeypatch.setattr("kernelcache.support.log._warned", {})
    monkeypatch.setattr(owner, name, value)
    before = compiler._compile_module_with_cache
    assert not kc.install_cupy()
    assert compiler._compile_module_with_cache is before
    assert "not recognised" in caplog.text


def test_if_the_adapter_fails_cupy_compiles_by_itself(monkeypatch, caplog, counted):
    theirs = compile_source(TEMPLATE)
    kc.install_cupy()
    monkeypatch.setattr("kernelcache.integrations.cupy.snapshot", None)
    assert [compile_source(TEMPLATE).cubin for _ in range(2)] == [theirs.cubin] * 2
    assert len(caplog.records) == 1
    assert "KERNELCACHE_ADAPTERS=-cupy" in caplog.text
    assert counted("bypassed") == 2


def test_the_setting_that_turns_it_off_is_obeyed(monkeypatch):
    monkeypatch.setenv("KERNELCACHE_ADAPTERS", "-cupy")
    before = compiler._compile_module_with_cache
    assert not kc.install_cupy()
    assert compiler._compile_module_with_cache is before


def test_a_process_in_an_environment_at_another_path_hits_without_nvrtc(tmp_path):
    site, headers = tmp_path / "other site", Path(next(installed.installed_trees("cuda")).root)
    shutil.copytree(Path(cupy.__file__).parent, site / "cupy")
    shutil.copytree(headers, site / "nvidia/cu13/include")
    code = """
    kc.install_cupy()
    if sys.argv[2:]:
        import cuda.pathfinder
        cuda.pathfinder.find_nvidia_header_directory = lambda _: sys.argv[2]
    count = len(everything())
    hits = kc.stats().disk_hits / count
    print(json.dumps([cupy.__file__, hits, "libnvrtc" in open("/proc/self/maps").read()]))
    """
    cold, _ = run(CHILD + code, UFUNC, env={"PYTHONPATH": ROOT / "tools"})
    warm, _ = run(
        CHILD + code, UFUNC, site / "nvidia/cu13/include", env={"PYTHONPATH": f"{ROOT}/tools{os.pathsep}{site}"}
    )
    shutil.rmtree(site)
    assert cold[1:] == [0, True]
    assert warm == [str(site / "cupy/__init__.py"), 1, False]


@pytest.mark.slow
@pytest.mark.install
def test_cupy_13_6_has_the_same_seam(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "-t", tmp_path / "site"]
    subprocess.run([*install, "cupy-cuda13x==13.6.0", "fastrlock"], check=True)
    code = """
    import ctypes
    from kernelcache.compilers.nvrtc import toolchain
    from kernelcache.headers.installed import installed_trees
    # CuPy 13 finds NVRTC and the headers only in a toolkit.
    ctypes.CDLL(toolchain.find(None).path)
    os.environ["CUDA_PATH"] = os.path.dirname(next(installed_trees("cuda")).root)
    os.environ["NVCC"] = "absent"
    """
    compare = """
    theirs = everything()
    assert kc.install_cupy()
    # With CuPy 13's headers a cubin holds the name of CuPy's temporary file, so only the code can be equal.
    import io
    from elftools.elf.elffile import ELFFile
    def code(module):
        sections = ELFFile(io.BytesIO(module.cubin + bytes(1))).iter_sections()
        return [each.data() for each in sections if each.name.startswith(".text.")], module.mapping
    same = [code(a) == code(b) and bool(code(a)[0]) for a, b in zip(theirs, everything())]
    print(json.dumps([cupy.__version__, same, kc.stats().compiles, kc.stats().bypassed]))
    """
    result, _ = run(code + CHILD + compare, UFUNC, env={"PYTHONPATH": f"{ROOT}/tools{os.pathsep}{tmp_path}/site"})
    shutil.rmtree(tmp_path / "site")
    assert result == ["13.6.0", [True] * 2, 2, 0]


@pytest.mark.slow
@pytest.mark.install
def test_cupy_14_3_adds_its_include_folders_below_the_seam(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "-t", tmp_path / "site"]
    wheels = ["cupy-cuda12x==14.3.0", "cuda-bindings==12.*", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"]
    subprocess.run([*install, *wheels], check=True)
    compare = """
    theirs = everything()
    assert kc.install_cupy()
    same = [(a.cubin + bytes(1), a.mapping) == (b.cubin, b.mapping) for a, b in zip(theirs, everything())]
    print(json.dumps([cupy.__version__, same, kc.stats().compiles, kc.stats().bypassed]))
    """
    # Otherwise CuPy takes the NVRTC 13 that is installed for the other tests.
    code = f"\n    import ctypes; ctypes.CDLL('{tmp_path}/site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12')"
    result, _ = run(code + CHILD + compare, UFUNC, env={"PYTHONPATH": f"{ROOT}/tools{os.pathsep}{tmp_path}/site"})
    shutil.rmtree(tmp_path / "site")
    assert result == ["14.3.0", [True] * 2, 2, 0]
