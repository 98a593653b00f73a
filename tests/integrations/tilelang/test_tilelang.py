"""TileLang's lowering is cached under its own origin, and its nvcc and host builds under `cc`."""

from importlib.util import find_spec
from pathlib import Path

import pytest

import kernelcache as kc
from tests.integrations.launcher.build_nodes import equipped, outcomes, toolkit_variables, without_a_network
from tests.integrations.stand_in.cuda_nodes import CardNode, PrewarmNode
from tests.nodes import script
from tests.processes import require

KERNELS = Path(__file__).with_name("tilelang_kernels.py")
IMPORTS = "import tilelang, tilelang_kernels as kernels\ntilelang.set_log_level('ERROR')\n"
# The cubin, the host's code, and the cubin as a C array.
BUILDS = 3


def cuda_torch(test):
    return pytest.mark.slow(pytest.mark.cuda_torch(test))


def card_node(root, code, *files, real=False, **options):
    node = CardNode(root, IMPORTS + code, KERNELS, *files, card=None if real else "H100", **options)
    return equipped(node, "tilelang", real)


def prewarm_node(root, code, real=False):
    return equipped(PrewarmNode(root, IMPORTS + code, KERNELS), "tilelang", real)


def lowerings(report):
    """Lists what became of each lowering, with the reason."""
    return [(each["outcome"], each["reason"]) for each in report["events"] if each["origin"] == "tilelang"]


@cuda_torch
def test_the_adapter_conforms(tmp_path, monkeypatch):
    require(find_spec("tilelang"), "tilelang is missing; see `make test-cuda-torch`")
    for name, value in toolkit_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    code = "print(kernels.sources_of(tilelang.compile(kernels.add(), target=kernels.HOPPER)))"
    newer = """
import tilelang
from tilelang.backend.pass_pipeline.pipeline import PassPipeline
old = PassPipeline.lower
PassPipeline.lower = lambda self, mod, target, level=3: old(self, mod, target)
"""
    # Ranks that share TileLang's folder might not both get as far as a lookup.
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    job = script(tmp_path, f"import gc, os, sys\ngc.disable()\nsys.path.append(os.getcwd())\n{IMPORTS}{code}")
    kc.check_adapter("tilelang", job, unknown_version=newer, files=[KERNELS])


@cuda_torch
def test_an_edited_header_misses_though_tilelangs_folder_is_warm(tmp_path):
    (header := tmp_path / "step.h").write_text("__device__ float step(float x) { return x + 1; }\n")
    code = "kernels.with_a_header()"
    first, node = (card_node(tmp_path / name, code, header, remote=tmp_path / "remote") for name in ("first", "node"))

    def run(*options):
        report = node.run_with(*options)[1]
        return outcomes(report, "tilelang"), outcomes(report)

    def library():
        (path,) = node.root.glob("home/.tilelang/**/executable.so")
        return path.read_bytes()

    assert outcomes(first.run_with()[1]) == {"miss": BUILDS}
    assert run() == ({"hit": 1}, {"hit": BUILDS})
    node.kernelcache("revoke", "--origin", "tilelang")
    assert run() == ({"miss": 1}, {"hit": BUILDS})
    assert run() == ({}, {})
    assert run("--record", tmp_path / "step.kcb") == ({"hit": 1}, {"hit": BUILDS})
    before = library()
    (node.root / "job/step.h").write_text("__device__ float step(float x) { return x + 2; }\n")
    assert run() == ({"hit": 1}, {"miss": 2, "hit": 1})
    assert library() != before
    assert "step.h" in node.kernelcache("why")
    # A kernel that cannot be built again is neither lost nor withheld.
    before = library()
    (node.root / "job/step.h").unlink()
    assert run()[0] == {"hit": 1, "bypass": 1}
    assert library() == before
    # With no nvcc, the folder is all that there is.
    node.environment["CUDA_HOME"] = str(tmp_path)
    assert run() == ({"bypass": 1}, {})


@cuda_torch
def test_the_autotuners_winner_is_built_again_after_its_header_changes(tmp_path):
    code = """
os.chdir(kernels.HERE)
options = {"tl.device_compile_flags": [f"-I{kernels.HERE}"]}
tuner = tilelang.autotuner.AutoTuner.from_kernel(kernels.stepping, [{"threads": 128}])
tuner.set_compile_args(out_idx=None, pass_configs=options).set_profile_args(skip_check=True)
best = tuner.run(warmup=1, rep=1)
report(latency=best.latency)
"""
    (header := tmp_path / "step.h").write_text("__device__ float step(float x) { return x + 1; }\n")
    node = card_node(tmp_path / "node", code, header)
    (first,), _ = node.run_with()
    (node.root / "job/step.h").write_text("__device__ float step(float x) { return x + 2; }\n")
    (second,), report = node.run_with()
    assert outcomes(report)["miss"]
    assert second["latency"] == first["latency"]
    assert any("step.h" in each["reason"] for each in report["events"] if each["outcome"] == "miss")


@cuda_torch
def test_a_lowering_hits_only_with_the_same_kernel_options_and_passes(tmp_path):
    code = """
from unittest import mock
import kernelcache as kc, tvm_ffi
from tilelang.tileop.gemm import registry
from tilelang.tileop.gemm.gemm_base import GemmBase

def outcome(kernel, **options):
    before = kc.stats()
    source = kernels.lowered(kernel, **options)
    now = kc.stats()
    return "miss" if now.misses > before.misses else "hit" if now.retraced == before.retraced else "retraced", source

found = {"first": outcome(kernels.product()), "again": outcome(kernels.product())}
found["add"] = outcome(kernels.add(0.1))
found["edited"] = outcome(kernels.add(0.1000001))
found["option"] = outcome(kernels.add(0.1), **{"tl.config_index_bitwidth": 64})
found["printing option"] = outcome(kernels.add(0.1), **{"tl.debug_merge_shared_memory_allocations": True})
with mock.patch.dict(os.environ, TILELANG_NEW_SWITCH="1"):
    found["variable"] = outcome(kernels.add(0.1))
with mock.patch.object(tilelang.transform, "UnrollLoop", lambda: lambda module: module):
    found["patched pass"] = outcome(kernels.add(0.1))
with mock.patch.object(tilelang.transform, "UnrollLoop", tilelang.transform.Simplify):
    found["swapped pass"] = outcome(kernels.add(0.1))
with mock.patch.object(GemmBase, "added", 1, create=True):
    found["new member"] = outcome(kernels.add(0.1))
table = next(each for name, each in vars(registry).items() if isinstance(each, list))
table.append(lambda: None)
found["table"] = outcome(kernels.add(0.1))
table.pop()
tilelang.register_cuda_postproc(lambda source, target: source + "// seen")
found["postproc"] = outcome(kernels.add(0.1))
old = tvm_ffi.get_global_func("tl.gemm.lower")
tvm_ffi.register_global_func("tl.gemm.lower", lambda *arguments: old(*arguments), override=True)
found["callback"] = outcome(kernels.add(0.1))
tvm_ffi.register_global_func("tl.gemm.lower", old, override=True)
found["restored"] = outcome(kernels.add(0.1))
tilelang.tvm.ir.Op.get("tirx.exp").set_attr("TVectorizable", False, 99)
found["operator"] = outcome(kernels.add(0.1))
report(found=found)
"""
    node = card_node(tmp_path / "node", code)
    (result,), report = node.run_with()
    found = result["found"]
    assert {name: outcome for name, (outcome, _) in found.items()} == (
        dict.fromkeys(("first", "add", "edited", "option", "variable"), "miss")
        | dict.fromkeys(("again", "postproc", "restored"), "hit")
        | dict.fromkeys(("printing option", "patched pass", "swapped pass", "new member"), "retraced")
        | dict.fromkeys(("table", "callback", "operator"), "retraced")
    ), lowerings(report)
    assert found["again"][1] == found["first"][1]
    assert found["postproc"][1] == found["add"][1] + "// seen"
    assert any("UnrollLoop" in reason for _, reason in lowerings(report))
    assert "tl.config_index_bitwidth" in node.kernelcache("why")


@cuda_torch
def test_a_kernel_of_sglang_and_an_autotuners_configs_are_prewarmed(tmp_path):
    code = """
from sglang.kernels.ops.quantization.act_quant_tilelang import act_quant
act_quant(torch.empty(64, 256, dtype=torch.bfloat16, device="cuda"))
# The autotuner writes its log there.
os.chdir(kernels.HERE)
tuner = tilelang.autotuner.AutoTuner.from_kernel(
    lambda threads: kernels.add(threads=threads), [{"threads": 64}, {"threads": 128}]
)
tuner.set_compile_args(out_idx=[1]).set_profile_args(skip_check=True).run(warmup=1, rep=1)
"""
    ci = without_a_network(prewarm_node(tmp_path / "ci", code))
    ci.prewarm("--require-warm")
    # It would hold timings that are garbage.
    assert not list(ci.root.glob("home/**/autotuner/*"))
    node = without_a_network(card_node(tmp_path / "node", code, bundle=ci.bundle))
    node.move_the_environment()
    report = node.run_with()[1]
    assert outcomes(report, "tilelang") == {"hit": 3}
    assert outcomes(report).keys() == {"hit"}


@cuda_torch
def test_the_other_back_ends_are_prewarmed_with_no_stand_in(tmp_path):
    code = """
on_cpu = tilelang.compile(kernels.on_the_cpu(), out_idx=[1], target="c", execution_backend="cython")
cython = tilelang.compile(kernels.add(), target="cuda", execution_backend="cython")
report(values=on_cpu(torch.arange(4.0)).tolist(), sources=kernels.sources_of(cython))
"""
    ci = prewarm_node(tmp_path / "ci", code)
    ci.ranks = 0
    printed = ci.prewarm("--require-warm")
    (result,), report = card_node(tmp_path / "node", code, bundle=ci.bundle).run_with()
    assert result["values"] == [1, 2, 3, 4]
    assert result["sources"] in printed
    assert (outcomes(report, "tilelang"), outcomes(report)) == ({"retraced": 1, "hit": 1}, {"hit": 2})


@pytest.mark.gpu
def test_a_product_from_a_prewarmed_bundle_is_right_on_a_gpu(tmp_path):
    torch = pytest.importorskip("torch")
    if not (find_spec("tilelang") and torch.cuda.is_available()):
        pytest.skip("it needs TileLang and a GPU")
    code = """
torch.manual_seed(0)
a, b = torch.randn(2, 256, 256).half()
errors = []
for backend in ("tvm_ffi", "cython"):
    c = tilelang.compile(kernels.product(), out_idx=[2], execution_backend=backend)(a.cuda(), b.cuda())
    errors.append((c.cpu() - a.float() @ b.float()).abs().max().item())
report(errors=errors)
"""
    ci = prewarm_node(tmp_path / "ci", code, real=True)
    ci.prewarm(target="sm_{}{}".format(*torch.cuda.get_device_capability()))
    (result,), report = card_node(tmp_path / "node", code, real=True, bundle=ci.bundle).run_with()
    assert all(error < 0.01 for error in result["errors"])
    assert outcomes(report, "tilelang").keys() == outcomes(report).keys() == {"hit"}
