import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.compilers.targets import resolve_targets
from kernelcache.storage.bundle import Bundle
from tests.artifacts import entries_in, entry, write_bundle
from tests.compilers.projects import KERNEL, defines, value_of, write
from tests.processes import PRELUDE, ROOT, run


@pytest.fixture(autouse=True)
def _place(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def script(code):
    return [sys.executable, "-c", PRELUDE + code]


def record(path, command):
    done = subprocess.run(
        [sys.executable, "-m", "kernelcache", "run", "--record", path, "--", *command], capture_output=True
    )
    return done.returncode, done.stderr.decode()


def held(path):
    return sorted((row.name, row.target) for row in Bundle(path).rows())


@pytest.mark.parametrize(
    ("typed", "targets"),
    [("8.0;9.0a", "sm_80 sm_90a"), ("7.5 8.6+PTX", "sm_75 sm_86"), (["SM_80, 90,", 80], "sm_80 sm_90")]
    + [('"Hopper;Ampere"\r', "sm_90 sm_80 sm_86"), (90, "sm_90")],
)
def test_targets_as_torch_lists_them(typed, targets):
    assert resolve_targets(typed) == targets.split()


def test_hits_and_children_are_noted_and_a_second_prewarm_compiles_nothing(cli):
    kc.jit(np.negative)(np.ones(3)), kc.jit(np.floor)(np.ones(3))
    command = script(
        "kc.jit(np.negative)(np.ones(5)); os.fork() or (kc.jit(np.exp)(np.ones(2)), os._exit(0)); os.wait()"
    )
    assert "4 compiled, 0 already cached" in cli("prewarm", "--target", "8.0;9.0", "-o", "a.kcb", "--", *command)
    assert held("a.kcb") == [(name, target) for name in ("exp", "negative") for target in ("sm_80", "sm_90")]
    report = kc.prewarm(["sm_80", "sm_90"], command, output=Path("b.kcb"), jobs=1)
    assert (report.compiled, report.cached) == (0, 4)
    assert Path("a.kcb").read_bytes() == Path("b.kcb").read_bytes()


def test_a_manifest_needs_no_gpu_and_no_store(monkeypatch):
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    monkeypatch.setenv("KERNELCACHE_DISABLE", "1")
    manifest = """
assert kc.compile_cuda("__global__ void raw() {}").target == "sm_86"
assert kc.jit(np.exp).compile(kc.Spec(4, "float32"), target="cuda").target == "sm_86"
kc.jit(np.sqrt).compile(kc.Spec(4, "float32"))
assert kc.jit(np.floor, device="cuda:3")(np.array([1.5])) == 1
"""
    kc.prewarm("cpu,8.6", script(manifest), output="a.kcb")
    assert [name for name, target in held("a.kcb") if target == "sm_86"] == ["exp", "floor", "raw", "sqrt"]
    assert [name for name, target in held("a.kcb") if target != "sm_86"] == ["exp", "floor", "sqrt"]


def test_a_recording_rebuilds_for_another_gpu_without_its_sources_and_then_hits(cli, tmp_path):
    def write_project():
        write("src/k.cu", f'#include "outer.h"\n{KERNEL}'), write("inc/deep/v.h", defines(3))
        write("inc/outer.h", '#include <cuda_fp16.h>\n#include "deep/v.h"\n')

    write_project()
    program = "import pathlib; kc.compile_cuda(pathlib.Path('src/k.cu'), options=['-Iinc'], target=sys.argv[1])\n"
    status, summary = record("run.kcb", [*script(program), "sm_90"])
    assert (status, summary.splitlines()[-1]) == (0, "kernelcache: 0 hits, 1 miss, 0.0 ms saved, 1 entry recorded")
    shutil.rmtree("src"), shutil.rmtree("inc")
    cli("prewarm", "--dir", "ci", "--target", "sm_100", "--from", "run.kcb", "-o", "new.kcb")
    assert [(value_of(each), each.target) for each in entries_in("new.kcb")] == [(3, "sm_100")]
    write_project()
    env = {"KERNELCACHE_DIR": "empty", "KERNELCACHE_BUNDLES": "new.kcb", "KERNELCACHE_STRICT": 1}
    assert run(program + "print(kc.stats().bundle_hits)", "sm_100", env=env) == (1, "")


def test_cupys_own_kernels_are_recorded_and_rebuilt(cli, monkeypatch):
    job = """import cupy_modules
cupy_modules.replace_the_gpu()
cupy_modules.compile_source("__global__ void k() {}", headers=True)
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"))
    record("run.kcb", [sys.executable, "-c", job])
    output = cli("prewarm", "--dir", "ci", "--target", "90,100", "--from", "run.kcb", "-o", "run.kcb")
    assert output.startswith("1 compiled, 1 already cached")
    assert len(held("run.kcb")) == 2


def test_a_bundle_moves_to_this_compiler_and_these_headers(cli):
    ours = kc.compile_cuda("#include <cuda_fp16.h>", target="sm_90", cache=kc.Cache(disable=True))
    older = kc.Key({**ours.key.parts, "installed headers cuda": "xxh3:older"}, "sm_90", "nvrtc 13.0.88")
    recipe = ours.recipe._replace(data=ours.recipe.data | {"trees": {"cuda": "xxh3:older"}})
    write_bundle("old.kcb", [dataclasses.replace(ours, key=older, recipe=recipe)])
    assert "cuda headers here are not the recorded" in cli(
        "prewarm", "--target", "90", "--from", "old.kcb", "-o", "new.kcb"
    )
    assert entries_in("new.kcb") == [ours]


def test_entries_with_no_recipe_are_carried_where_they_fit(cli):
    given = [entry("fits", target="sm_80"), entry("other", target="sm_90"), entry("launcher", target="")]
    write_bundle("in.kcb", given)
    output = cli("prewarm", "--target", "8.0,8.6", "--from", "in.kcb", "-o", "out.kcb")
    assert "Left out: other for sm_90" in output
    assert "2 carried over, 2 left out, 0 failed" in output
    assert held("out.kcb") == [("fits", "sm_80"), ("launcher", "")]
    assert "Left out: fits for sm_86" in output
    cli("prewarm", "--target", "8.0", "--from", "in.kcb", "-o", "in.kcb")
    assert len(held("in.kcb")) == 3


def test_it_carries_on_past_a_failure_and_then_fails(cli):
    picky = "#if __CUDA_ARCH__ < 900\\n#error too old\\n#endif\\n__global__ void picky() {}"
    command = script(f"kc.compile_cuda('{picky}'); kc.jit(np.exp)(np.ones(3))")
    output = cli("prewarm", "--target", "90,80", "-o", "a.kcb", "--", *command, status=1)
    assert "Failed: picky for sm_80" in output
    assert "too old" in output
    assert "1 failed" in output
    assert held("a.kcb") == [("exp", "sm_80"), ("exp", "sm_90"), ("picky", "sm_90")]
    before = Path("a.kcb").read_bytes()
    with pytest.raises(kc.PrewarmError, match="left as it was") as caught:
        kc.prewarm("75", from_bundle="a.kcb", output="a.kcb")
    assert (caught.value.report.compiled, len(caught.value.report.failed)) == (1, 1)
    assert Path("a.kcb").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [("--target 90 -- true", 1, "nothing to build"), ("--target 90 -- false", 1, "false exited with 1")]
    + [("--target 90 -- no-such-command", 1, "cannot be run"), ("--target 90", 2, "either a command or")]
    + [
        ("--target 90 --from a.kcb -- true", 2, "either a command or"),
        ("--target 9x -- touch ran", 2, "'9x' is not a target"),
    ]
    + [("--target , -- true", 2, "no target"), ("--target 90 -o absent/a.kcb -- touch ran", 1, "folder is missing")],
)
def test_what_goes_wrong_is_named_and_writes_nothing(cli, arguments, status, message):
    assert message in cli("prewarm", "-o", "out.kcb", *arguments.split(), status=status)
    assert os.listdir() == []


def test_bypassed_compiles_are_pointed_out():
    code = "kc.compile_cuda('__device__ char t[] = __TIME__;'); kc.compile_cuda('')"
    report = kc.prewarm("90", script(code))
    assert "1 compile bypassed the cache" in report.warnings[0]
    assert ["__TIME__" in cause for _, _, cause in report.left_out] == [True]


def test_a_kernel_that_is_there_for_one_gpu_of_four_is_left_out_for_three(cli):
    write_bundle("in.kcb", [entry("fixed", target="sm_80")])
    words = ["prewarm", "--target", "A100,A10,L4,H100", "--from", "in.kcb", "-o", "out.kcb"]
    assert "1 carried over, 3 left out" in cli(*words)
    assert "--require-warm fails: 3 left out" in cli(*words, "--require-warm", status=1)
    assert "0 left out" in cli("prewarm", "--target", "A100", "--from", "in.kcb", "--require-warm")


def test_every_recording_is_read(cli):
    write_bundle("a.kcb", [entry("a")]), write_bundle("b.kcb", [entry("b")])
    cli("prewarm", "--target", "90", "--from", "a.kcb", "--from", "b.kcb", "-o", "out.kcb")
    assert held("out.kcb") == [("a", "sm_90"), ("b", "sm_90")]


def test_the_advice_of_a_strict_miss_keeps_the_bundles_other_targets(cli):
    for target in ("sm_80", "sm_90"):
        kc.compile_cuda("__global__ void k() {}", target=target)
    cli("export", "ci.kcb")
    node = kc.Cache("node", bundles="ci.kcb", strict=True)
    with pytest.raises(kc.CacheMissError) as missed:
        kc.compile_cuda("__global__ void k() {}", target="sm_86", cache=node)
    cli(*re.search(r"`kernelcache (prewarm .*?)`", str(missed.value))[1].split())
    assert [target for _, target in held("ci.kcb")] == ["sm_80", "sm_86", "sm_90"]


def test_only_a_whole_run_replaces_a_recording():
    def names(code):
        _, summary = record("run.kcb", script(code))
        return [name for name, _ in held("run.kcb")], "may be missing" in summary

    use = "kc.jit(np.{})(np.ones(2)); "
    assert names(use.format("exp")) == names("pass") == (["exp"], False)
    assert names(use.format("log") + "sys.exit(3)") == (["exp", "log"], True)
    assert names(use.format("log")) == (["log"], False)


def test_a_file_that_is_not_a_bundle_is_not_overwritten(cli):
    write("train.py", "precious"), kc.Cache().insert(entry("a"))
    assert "not a bundle" in cli("export", "train.py", status=1)
    assert record("train.py", ["true"])[0] == 1
    assert "file name is missing" in cli("prewarm", "--target", "90", "-o", "--", "true", status=2)
    cli("export", "kernels"), cli("export", "kernels")
    assert Path("train.py").read_text() == "precious"


def test_the_cpu_plans_what_a_chosen_gpu_will_need(simulator):
    setup = "f, x = kc.jit(lambda x: np.exp(x.T.reshape(-1)), device='cuda'), np.ones((8, 6), order='F')"
    kc.prewarm("90", script(f"{setup}; f(x)"), output="a.kcb")
    cache = kc.Cache("empty", bundles="a.kcb", strict=True)
    jitted = kc.jit(lambda x: np.exp(x.T.reshape(-1)), device="cuda", cache=cache)
    assert jitted(np.ones((8, 6), order="F")).shape == (48,)
    assert len(simulator.launches) == len(held("a.kcb")) == 2


def test_a_bundle_for_90a_serves_an_sm_90_device(simulator, counted):
    kc.prewarm("9.0a", script("kc.jit(np.negative)(np.ones(3)); kc.compile_cuda('')"), output="a.kcb")
    cache = kc.Cache("empty", bundles="a.kcb", strict=True)
    assert simulator.to_host(kc.jit(np.negative, cache=cache)(simulator.to_device(np.ones(3)))).sum() == -3
    assert kc.load(kc.compile_cuda("", cache=cache))
    assert kc.jit(np.negative, cache=cache).compile(np.ones(3), target="cuda")
    with pytest.raises(kc.CacheMissError, match="target  sm_90a -> sm_80"):
        kc.jit(np.negative, cache=cache)(simulator.to_device(np.ones(3), 2))


@pytest.mark.slow
@pytest.mark.install
def test_the_ci_recipe_gives_every_kernel_to_an_environment_with_no_nvrtc(tmp_path):
    workflow = (ROOT / "examples/deploy/github-prewarm.yml").read_text()
    dockerfile = (ROOT / "examples/deploy/Dockerfile").read_text()

    def machine(name):
        """A folder with the project in it, a new environment, and an empty store."""
        (tmp_path / name / "vendor").mkdir(parents=True)
        (tmp_path / name / "vendor/kernelcache").symlink_to(ROOT)
        shutil.copy(ROOT / "examples/train_mlp.py", tmp_path / name / "train.py")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / name / "venv"], check=True)
        # uv takes pip's arguments, and a tenth of its time.
        (venv / "bin/pip").write_text(f'#!/bin/sh\nexec {sys.executable} -m uv pip "$@" --python {venv}\n')
        (venv / "bin/pip").chmod(0o755)
        path = f"{tmp_path / name}/venv/bin{os.pathsep}{os.environ['PATH']}"
        return tmp_path / name, os.environ | {"PATH": path, "KERNELCACHE_DIR": str(tmp_path / name / "store")}

    def shell(command, place, env):
        return subprocess.run(
            command, shell=True, cwd=place, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    runner, env = machine("runner")
    for command in re.findall(r"- run: (.*)", workflow):
        shell(command, runner, env)
    image, env = machine("image")
    shutil.copy(runner / "kernels.kcb", image)
    for instruction, text in re.findall(r"^(ENV|RUN) (.*)", dockerfile, re.MULTILINE):
        if instruction == "ENV":
            env.update([text.replace("/app", str(image)).split("=")])
        else:
            # Without its extra, this environment has no NVRTC at all.
            output = shell(text.replace("[cuda13]", ""), image, env)
    del env["KERNELCACHE_TOOLCHAIN"]
    assert (
        output == shell(text, image, env) == f"{len(held(image / 'kernels.kcb')) // 2} kernels for sm_90; compiles: 0\n"
    )
    assert not list(image.glob("venv/lib/*/site-packages/nvidia"))
    shutil.rmtree(runner / "venv"), shutil.rmtree(image / "venv")
