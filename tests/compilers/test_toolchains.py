import os
import shutil
import sys

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.compilers.cc.levels import host_target
from kernelcache.compilers.nvrtc import toolchain
from kernelcache.compilers.targets import resolve_target
from tests.processes import run

X = np.arange(4.0)
HIDE_NVRTC = """
from kernelcache.compilers.nvrtc import toolchain
toolchain._WHEELS = {99: ("absent", "absent")}
"""


@pytest.mark.parametrize(
    ("typed", "target"),
    [("90", "sm_90"), (90, "sm_90"), ("9.0", "sm_90"), (" SM_90\r", "sm_90"), ("sm90", "sm_90"), ("9.0A", "sm_90a")]
    + [("10.0", "sm_100"), ("sm_120f", "sm_120f"), ("X86_64_v3", "x86-64-v3"), ("CPU", host_target())],
)
def test_targets_as_people_type_them(typed, target):
    assert resolve_target(typed) == target


@pytest.mark.parametrize("typed", ["", "9", "10", "sm_", "native", "sm_90 -G", "compute_90"])
def test_a_bad_target_is_named(typed):
    with pytest.raises(kc.ArgumentError, match=f"{typed!r} is not a target"):
        resolve_target(typed)


def test_a_missing_c_compiler_says_what_to_install(folder, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(kc.CompileError, match="no C compiler on PATH; install one"):
        kc.jit(np.negative)(X)
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(kc.CompileError, match="'no-such-cc', is not there"):
        kc.jit(np.negative)(X)


def test_a_machine_with_no_compiler_runs_what_is_cached(folder, monkeypatch, counted):
    kc.jit(np.negative)(X)
    monkeypatch.setenv("CC", "no-such-cc")
    assert (kc.jit(np.negative, cache=kc.Cache())(X) == -X).all()
    assert counted("compiles") == 1


def test_missing_nvrtc_and_cupy_say_what_to_install(folder):
    code = """
sys.modules["cupy"] = None
def message(target):
    try:
        kc.jit(np.negative).compile(np.ones(3), target=target)
    except kc.KernelCacheError as error:
        return f"{type(error).__name__}: {error}"
print(json.dumps([message("sm_90"), message("cuda")]))
"""
    (no_nvrtc, no_cupy), _ = run(HIDE_NVRTC + code)
    assert no_nvrtc.startswith("CompileError")
    assert "nvrtc13 extra" in no_nvrtc
    assert no_cupy.startswith("DeviceError")
    assert "cuda13 extra" in no_cupy


@pytest.mark.parametrize(("cupys", "found"), [(12, "12.9.86"), (13, "13.0.88"), (None, "13.0.88")])
def test_nvrtc_has_the_major_version_of_cupys_build(tmp_path, monkeypatch, cupys, found):
    for variable, version in (("CONDA_PREFIX", "12.9.86"), ("CUDA_HOME", "13.0.88")):
        (tmp_path / variable / "lib").mkdir(parents=True)
        (tmp_path / variable / f"lib/libnvrtc.so.{version}").touch()
        (tmp_path / variable / f"lib/libnvrtc.so.{version[:2]}").symlink_to(f"libnvrtc.so.{version}")
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(toolchain, "_distributions", lambda site: {})
    assert toolchain._locate.__wrapped__(cupys)[1] == found


def test_a_missing_gpu_says_what_to_install():
    code = """
    try:
        kc.jit(np.negative).compile(np.ones(3), target="cuda")
    except kc.DeviceError as error:
        print(json.dumps(str(error)))
    """
    assert "NVIDIA driver" in run(code, env={"CUDA_VISIBLE_DEVICES": ""})[0]


def test_a_replaced_c_compiler_is_asked_again_and_its_flags_are_in_the_key(folder, monkeypatch, tmp_path):
    def toolchain_with(command):
        monkeypatch.setenv("CC", command)
        return kc.jit(np.negative).compile(X).entries[0].toolchain

    wrapper = tmp_path / "my cc"
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("cc")} "$@"\n')
    wrapper.chmod(0o755)
    plain = toolchain_with("cc")
    assert toolchain_with(str(wrapper)) == plain != toolchain_with("cc -g")
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("cc")} -w -D__VERSION__=\\"99.1.2\\" "$@"\n')
    assert "99.1.2" in toolchain_with(str(wrapper))


def test_a_failing_c_compiler_gives_its_log(folder, monkeypatch):
    monkeypatch.setenv("CC", "cc -Wl,--no-such-option")
    with pytest.raises(kc.CompileError, match="no-such-option") as caught:
        kc.jit(np.negative)(X)
    assert "no-such-option" in caught.value.log
    assert len(kc.Cache()) == 0


@pytest.mark.parametrize("versioned", [True, False])
def test_a_toolkits_nvrtc_is_identified_from_its_files(folder, tmp_path, versioned):
    wheel = toolchain.find(None)
    name, libraries = os.path.basename(wheel.path), tmp_path / "cuda/lib64"
    shutil.copytree(
        os.path.dirname(wheel.path), libraries, ignore=lambda _, names: [n for n in names if "nvrtc" not in n]
    )
    if versioned:
        (libraries / name).rename(libraries / f"libnvrtc.so.{wheel.identity.split()[1]}")
        (libraries / name).symlink_to(f"libnvrtc.so.{wheel.identity.split()[1]}")
    code = """
    from kernelcache.compilers.nvrtc import toolchain
    toolchain._distributions = lambda site: {}
    (entry,) = kc.jit(np.negative).compile(np.ones(3), target="sm_90").entries
    print(json.dumps([entry.toolchain, "libnvrtc" in open("/proc/self/maps").read()]))
    """
    (identity, mapped), warm = (run(code, env={"CUDA_HOME": libraries.parent})[0] for _ in range(2))
    shutil.rmtree(libraries)
    assert mapped
    assert warm == [identity, False]
    assert (identity == wheel.identity) is versioned


@pytest.mark.skipif(sys.platform != "linux", reason="it is about /proc/self/fd")
def test_many_libraries_load_without_mixing_or_keeping_descriptors(folder):
    kc.jit(np.positive)(X)
    before = len(os.listdir("/proc/self/fd"))
    for ufunc in (np.negative, np.square, np.floor, np.sign):
        assert (kc.jit(ufunc)(X) == ufunc(X)).all()
    assert len(os.listdir("/proc/self/fd")) == before
