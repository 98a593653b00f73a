"""Prewarming Triton's kernels with no GPU: from a command under the stand-in driver, and from a recording."""

import dataclasses
from importlib.util import find_spec

import pytest

import kernelcache as kc
from kernelcache.entries.record import encode
from kernelcache.storage.bundle import Bundle, write_bundle
from tests.integrations.triton.triton_nodes import IS_TRITON_3_4, TritonNode
from tests.processes import require

pytestmark = pytest.mark.slow

HAS_TARGET_INFO = not IS_TRITON_3_4
needs_target_info = pytest.mark.skipif(not HAS_TARGET_INFO, reason="Triton 3.4 has no tl.target_info")
# The last config does not compile, and the timer needs a GPU.
TUNED = """
configs = [*BLOCKS, triton.Config({"BLOCK": 256})]
triton.autotune(configs, ["n"], cache_results=True)(fill)[(1,)](X, 32)
launch_mapped()
"""
COMPILE_FOR_90 = """
source = triton.compiler.ASTSource(generation, {"x": "*fp32"})
kernel = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
print(90 if "9.000000e+01" in kernel.asm["ttir"] else 80)
"""


@pytest.fixture
def node(tmp_path):
    """It has no GPU, also on a machine with one."""
    node = TritonNode(tmp_path / "node")
    node.environment["CUDA_VISIBLE_DEVICES"] = ""
    return node


def hits_in_strict_mode(root, bundle, code):
    node = TritonNode(root, strict=True)
    node.job(code, KERNELCACHE_BUNDLES=bundle)
    counts = node.stats()
    assert (counts["compiles"], counts["bypassed"], counts["errors"]) == (0, 0, 0)
    return counts["bundle_hits"]


def test_every_config_is_built_for_each_target_and_no_timing_is_stored(node, tmp_path, cli):
    bundle = tmp_path / "k.kcb"
    prewarm = "prewarm", "--target", "sm_80,sm_90,sm_90a", "-o", bundle, *node.command(TUNED)
    finished = node.kernelcache(*prewarm, TRITON_CACHE_AUTOTUNING=1)
    assert "8 compiled, 0 already cached, 0 carried over, 0 left out, 0 failed" in finished.stdout
    assert "launcher libraries, and the tuning results of fill, mapped" in finished.stdout
    assert finished.stderr.count("compute nothing") == 2
    assert not list(node.root.rglob("*.autotune.json"))
    assert {row["role"] for row in cli("ls", *node.store, "--json")} == {"kernel"}
    for arch in (80, 90):
        assert hits_in_strict_mode(tmp_path / f"sm_{arch}", bundle, f"fake_gpu.plug_in({arch})" + TUNED) == 4
    assert "0 compiled, 8 already cached" in node.kernelcache(*prewarm).stdout


def test_the_stand_in_is_used_only_by_prewarm_and_only_where_there_is_no_driver(node):
    assert "0 active drivers" in node.kernelcache("run", *node.command("scale[(1,)](X, 32, 64)"), status=1).stderr
    code = "fake_gpu.plug_in(90)\nscale[(1,)](X, 32, 64)\nprint('launched', fake_gpu.launched)"
    finished = node.kernelcache("prewarm", "--target", "sm_80,sm_90", *node.command(code))
    assert finished.stdout.count("launched [[64]]") == 1
    assert "stand-in" not in finished.stdout
    assert "Left out: scale for sm_80: importing its module runs code" in finished.stdout


def test_the_stand_in_times_nothing_and_owns_up_to_its_guess(node):
    code = """
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    own_timer = lambda launch, quantiles: triton.testing.do_bench(launch, quantiles=quantiles)
    triton.autotune(BLOCKS, ["n"], do_bench=own_timer)(fill)[(1,)](X, properties["multiprocessor_count"])
    triton.runtime.cache.get_cache_manager("ab").put("1.0", "other.autotune.json", binary=False)
    print(any(backend.driver.is_active() for backend in triton.backends.backends.values()))
    """
    finished = node.kernelcache("prewarm", "--target", "sm_90", *node.command(code))
    assert finished.stdout.startswith("False\n")
    assert "multiprocessors, which was guessed: 132 for sm_90" in finished.stdout
    assert "2 compiled, 0 already cached, 0 carried over" in finished.stdout
    assert not list(node.root.rglob("*.autotune.json"))
    timing = node.command("triton.testing.do_bench(lambda: None)")
    assert (
        "nothing can be timed without a GPU" in node.kernelcache("prewarm", "--target", "90", *timing, status=1).stderr
    )


@needs_target_info
@pytest.mark.parametrize("driver", ["", "fake_gpu.plug_in(80)"])
def test_a_build_whose_target_info_saw_another_gpu_is_stored_nowhere(node, driver):
    assert node.job(driver + COMPILE_FOR_90) == 80
    assert node.stats()["bypassed"] == 1
    assert not list(node.root.rglob("generation.*"))
    assert node.job("fake_gpu.plug_in(90)" + COMPILE_FOR_90) == 90
    assert node.stats()["compiles"] == 1


@needs_target_info
def test_the_stand_in_gives_target_info_its_own_target(node, tmp_path):
    bundle = tmp_path / "k.kcb"
    finished = node.kernelcache("prewarm", "--target", "80,90", "-o", bundle, *node.command(COMPILE_FOR_90))
    assert finished.stdout.startswith("80\n90\n")
    fresh = TritonNode(tmp_path / "fresh", strict=True)
    assert fresh.job("fake_gpu.plug_in(90)" + COMPILE_FOR_90, KERNELCACHE_BUNDLES=bundle) == 90


def record(tmp_path, code, **variables):
    node = TritonNode(tmp_path / "recorder")
    node.kernelcache("run", "--record", tmp_path / "r.kcb", *node.command("fake_gpu.plug_in(80)\n" + code), **variables)
    return tmp_path / "r.kcb"


def test_a_recording_is_rebuilt_for_other_gpus_and_hits_there(node, tmp_path):
    code = (
        "launch_mapped()\nscale[(1,)](X, 1, 64, num_stages=1, maxnreg=64)\n" + "generation[(1,)](X)" * HAS_TARGET_INFO
    )
    kernels = 3 + HAS_TARGET_INFO
    words = "--from", record(tmp_path, code), "--import", "triton_kernels", "-o", tmp_path / "k.kcb"
    said = node.kernelcache("prewarm", "--target", "sm_80,sm_90,sm_100", *words).stdout
    assert f"{2 * kernels} compiled, {kernels} already cached, 1 carried over, 0 left out, 0 failed" in said
    for arch in (90, 100):
        assert hits_in_strict_mode(tmp_path / f"sm_{arch}", words[-1], f"fake_gpu.plug_in({arch})\n{code}") == kernels


def test_a_rebuild_hits_though_tritons_digest_depends_on_what_the_job_hashed_first(node, tmp_path):
    code = "scaled.cache_key\nscale[(1,)](X, 32, 64)"
    words = "--from", record(tmp_path, code), "--import", "triton_kernels", "-o", tmp_path / "k.kcb"
    assert "not as recorded" not in node.kernelcache("prewarm", "--target", "sm_90", *words).stdout
    assert hits_in_strict_mode(tmp_path / "fresh", words[-1], f"fake_gpu.plug_in(90)\n{code}") == 1


def test_only_named_modules_are_imported_and_the_rest_are_listed_with_reasons(node, tmp_path):
    code = """
import enum

@triton.jit
def in_script(x):
    tl.store(x, 1.0)

def make():
    @triton.jit
    def inner(x):
        tl.store(x, 1.0)
    return inner

in_script[(1,)](X), make()[(1,)](X), scale[(1,)](X, 32, 64), total[(1,)](X, 64), fill[(1,)](X, 32, 64)
fill[(1,)](X, 32, 64, enum.IntEnum("Level", "ONE TWO").TWO)
"""
    words = "prewarm", "--target", "sm_90", "--from", record(tmp_path, code)
    node.command("open('imported', 'w')", imports="")
    node.edit("X = ", "open('imported kernels', 'w')\nX = ")
    assert "needs --import triton_kernels" in node.kernelcache(*words, status=1).stderr
    assert not list(node.folder.glob("imported*"))
    node.edit("def total(x,", "def total(y, x,")
    node.edit("def fill(", "def renamed(")
    said = node.kernelcache(*words, "--import", "triton_kernels,typo").stdout
    assert [path.name for path in node.folder.glob("imported*")] == ["imported kernels"]
    for line in (
        "in_script for sm_90: importing its module runs code, so that needs --import job",
        "inner for sm_90: make.<locals>.inner is defined inside a function",
        "total for sm_90: its parameters have changed",
        "fill for sm_90: triton_kernels has no Triton function fill",
        "fill for sm_90: a recipe cannot hold its argument of the type Level",
        "not as recorded: scale.",
        "No recorded Triton kernel is in the module typo",
        "1 compiled, 0 already cached, 0 carried over, 5 left out, 0 failed",
    ):
        assert line in said


def test_a_rebuild_has_the_recorded_switches_and_survives_bad_modules_and_recipes(node, tmp_path):
    code = "scale[(1,)](X, 32, 64)"
    bundle, output = record(tmp_path, code, TRITON_DISABLE_LINE_INFO=1), tmp_path / "k.kcb"

    def prewarm(status, source=bundle):
        words = "--target", "sm_90", "--from", source, "--import", "triton_kernels", "-o", output
        return node.kernelcache("prewarm", *words, status=status).stderr

    prewarm(0)
    launch = f"os.environ['TRITON_DISABLE_LINE_INFO'] = '1'\nfake_gpu.plug_in(90)\n{code}"
    assert hits_in_strict_mode(tmp_path / "fresh", output, launch) == 1

    (kernel,) = (record.entry for record in Bundle(bundle).records() if record.entry.recipe)
    recipe = kernel.recipe._replace(data=kernel.recipe.data | {"environment": {"LLVM_PASS_PLUGIN_PATH": "a.so"}})
    write_bundle(tmp_path / "plugin.kcb", [encode(dataclasses.replace(kernel, recipe=recipe))])
    assert "recorded with LLVM_PASS_PLUGIN_PATH=a.so; set that here too" in prewarm(1, tmp_path / "plugin.kcb")
    node.edit("X = ", "raise SystemExit('no')\nX = ")
    assert "triton_kernels cannot be imported (SystemExit: no)" in prewarm(1)
    node.edit("raise SystemExit('no')", "import os; os._exit(3)")
    assert "Failed: scale for sm_90: the process that was to build it ended with status 3" in prewarm(1)


@pytest.mark.parametrize("name", ["kernels.py", "my/kernels", "", "a..b"])
def test_imports_takes_names_of_modules(name, tmp_path):
    with pytest.raises(kc.ArgumentError, match="is not the name of a module"):
        kc.prewarm("sm_90", from_bundle=tmp_path / "r.kcb", imports=[name])


def test_inductor_does_not_take_the_stand_in_for_a_gpu(tmp_path):
    require(find_spec("torch"), "torch is missing; `make test-frameworks` installs it")
    code = """
    from torch._inductor.runtime import triton_helpers
    from torch.utils._triton import has_triton
    scale[(1,)](X, 32, 64)
    try:
        triton_helpers.set_driver_to_gpu()
    except RuntimeError as error:
        print(has_triton(), error)
    """
    node = TritonNode(tmp_path / "node", with_torch=True)
    finished = node.kernelcache("prewarm", "--target", "sm_90", *node.command(code), CUDA_VISIBLE_DEVICES="")
    assert finished.stdout.startswith("False Could not find an active GPU backend")
