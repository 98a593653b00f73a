"""A run names what compiled without the cache, and nothing that was merely imported."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.nodes import FreshNode, script

NO_ADAPTER = "there is no adapter for it"
TURNED_OFF = "KERNELCACHE_ADAPTERS leaves it out"
UNKNOWN = "; it was imported, and whether it compiled is unknown"
SOURCE = "import subprocess\nopen('a.c', 'w').write('int a;')\n"
# For each library: its import, a compile, and the reason that is then given.
LIBRARIES = {
    "numba": ("import numba", "assert numba.njit(lambda x: x + 1)(1) == 2", NO_ADAPTER),
    "cuda.core": (
        "from cuda.core import Program, ProgramOptions",
        "Program('__global__ void k() {}', 'c++', ProgramOptions(arch='sm_90')).compile('cubin')",
        "it is cached only where a program passes cache=ProgramCache()",
    ),
    "cupy": (
        # It would ask the GPU.
        "import cupy\ncupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda _: ('-arch=sm_90', 'cubin')",
        "cupy.cuda.compiler.compile_using_nvrtc('__global__ void k() {}', arch='90')",
        TURNED_OFF,
    ),
    "triton": (
        "import triton\n@triton.jit\ndef k(p):\n    triton.language.store(p, 1)",
        "source = triton.compiler.ASTSource(k, {'p': '*i32'})\n"
        "triton.compile(source, target=triton.backends.compiler.GPUTarget('cuda', 90, 32))",
        TURNED_OFF,
    ),
    "jax": ("import jax", "jax.jit(lambda x: x + 1)(1)", TURNED_OFF),
    "warp": (
        "import warp\n@warp.kernel\ndef k():\n    pass",
        "warp.launch(k, dim=1, device='cpu')",
        TURNED_OFF,
    ),
    "inductor": (
        "import torch._inductor.compile_fx",
        "torch.compile(lambda x: x @ x)(torch.ones(2, 2))",
        TURNED_OFF,
    ),
}


@pytest.fixture
def not_covered(tmp_path, monkeypatch):
    """Runs code in a folder that stays, and returns the reason for each name that the run gives as not covered."""
    monkeypatch.chdir(tmp_path)
    node = FreshNode(tmp_path / "node", script(tmp_path, ""))

    def run(code, **variables):
        Path(node.script).write_text(code)
        node.environment |= variables
        found = node.run_reported()[1]["not_covered_because"]
        assert all(f"not covered: {name}: " in node.stderr for name in found)
        return found

    return run


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_is_named_once_it_compiles(not_covered, library):
    imports, compiles, why = LIBRARIES[library]
    assert not_covered(imports, KERNELCACHE_ADAPTERS="none") == {}
    assert not_covered(f"{imports}\n{compiles}") == {library: why}


def test_a_version_whose_compiles_cannot_be_seen_is_named_as_such(not_covered, tmp_path):
    (tmp_path / "node/job/pyopencl.py").touch()
    assert not_covered("import pyopencl", KERNELCACHE_STRICT="1") == {"pyopencl": NO_ADAPTER + UNKNOWN}


def test_a_compiler_that_python_starts_is_named_with_its_caller(not_covered, tmp_path):
    (tmp_path / "node/job/mylib.py").write_text("import subprocess\nsubprocess.run('g++ -c a.c', shell=True)")
    code = f"{SOURCE}subprocess.run(['gcc', '-c', 'a.c'], check=True)\nimport mylib"
    assert list(not_covered(code)) == ["g++, run by mylib", "gcc, run by the script"]


def test_what_is_no_build_or_goes_through_the_cache_is_not_named(not_covered, tmp_path):
    launcher = Path(sys.executable).with_name("kernelcache-cc")
    (wrapper := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {launcher} gcc "$@"\n')
    wrapper.chmod(0o755)
    commands = [["gcc", "--version"], ["gcc", "-E", "a.c"], [str(launcher), "gcc", "-c", "a.c"], ["./cc", "-c", "a.c"]]
    code = f"{SOURCE}for each in {commands}: subprocess.run(each, check=True)\n"
    assert not_covered(f"{code}import kernelcache as kc, numpy\nkc.jit(lambda x: x + 1)(numpy.ones(2))") == {}


def test_a_bad_command_fails_as_it_does_alone(not_covered):
    code = """
import subprocess
for command, error in [([], IndexError), (None, TypeError), (["missing-gcc", "a.c"], FileNotFoundError)]:
    try:
        subprocess.run(command)
    except error:
        continue
    raise SystemExit(1)
"""
    assert not_covered(code) == {}


@pytest.mark.slow
def test_ninja_is_named_only_if_it_compiled_without_the_launcher(not_covered, tmp_path):
    ninja = shutil.which("ninja", path=Path(sys.executable).parent) or "ninja"
    (tmp_path / "build").mkdir()
    (tmp_path / "a.c").write_text("int a;")
    rules = "rule cc\n  command = {} gcc -c $in -o $out\nbuild a.o: cc ../a.c\n"
    code = f"import subprocess\nsubprocess.run([{ninja!r}, '-C', 'build'], check=True, capture_output=True)"
    (tmp_path / "build/build.ninja").write_text(rules.format(""))
    assert list(not_covered(code)) == ["ninja, run by the script"]
    assert not_covered(code) == {}
    (tmp_path / "build/build.ninja").write_text(rules.format(Path(sys.executable).with_name("kernelcache-cc")))
    assert not_covered(code) == {}
