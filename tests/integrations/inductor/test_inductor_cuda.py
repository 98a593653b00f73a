"""Inductor's CUDA path: a CUDA build of torch compiles, tunes and launches on the stand-in GPU."""

from pathlib import Path

import pytest

from tests.integrations.inductor.torch_nodes import LAYER
from tests.integrations.stand_in.cuda_nodes import CardNode, profile_of

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

JOB = f"""{LAYER}
torch.compile(layer)(*torch.ones(2, 1024, 1024, device="cuda"))

from torch._inductor.runtime.triton_heuristics import CachingAutotuner
kernels = [each for each in gc.get_objects() if type(each) is CachingAutotuner and len(each.launchers) == 1]
choices = {{each.inductor_meta["kernel_name"]: str(each.launchers[0].config) for each in kernels}}
pools = torch._inductor.async_compile.AsyncCompile.process_pool.cache_info().currsize
report(choices=choices, pools=pools, has_cutlass="cutlass" in sys.modules and torch.__version__.startswith("2.14."))
"""
# Torch 2.14 says how this class is pickled, for its compile workers.
IMPORT_CUTLASS = """
import copyreg, cutlass.operators.metadata as metadata
assert metadata.ScaledOperandConstraints in copyreg.dispatch_table or not torch.__version__.startswith("2.14.")
"""
NOTHING_BUILT = {"compiles": 0, "misses": 0, "bypassed": 0, "errors": 0}


def node_of(tmp_path, name, code=JOB, *files, variables=None, **options):
    node = CardNode(tmp_path / name, code, *files, remote=tmp_path / "remote", **options)
    node.environment |= variables or {}
    return node


def outcome_of(node):
    """Runs the job. Returns what it reported, with the number of its benchmarks."""
    (result,), report = node.run_with()
    return result | {"timings": report["timings"]}


def test_a_fresh_node_compiles_and_times_nothing_and_writes_nothing_to_the_first_nodes_folder(tmp_path):
    workers = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    first = node_of(tmp_path, "first", variables=workers, noise=1)
    cold = outcome_of(first)
    assert (cold["timings"] > 1, len(cold["choices"]) > 1, cold["pools"]) == (True, True, 1)

    # Its host does not matter to a graph that has no C++.
    host = {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}
    second = node_of(tmp_path, "second", JOB + IMPORT_CUTLASS, variables=host | workers, noise=2, strict=True)
    (cutlass := second.root / "job/cutlass/operators").mkdir(parents=True)
    (cutlass.parent / "__init__.py").touch()
    (cutlass / "metadata.py").write_text("class ScaledOperandConstraints: pass")
    # Nor is the first node's folder there, which the graph's kernels name.
    gone = first.root.rename(tmp_path / "gone")
    warm = outcome_of(second)
    assert warm.items() >= {"fxgraph_cache_hit": 1, "timings": 0, "choices": cold["choices"]}.items()
    assert (warm["pools"], warm["has_cutlass"]) == (0, False)
    assert {path.suffix for path in second.torch_files()} & {".cubin", ".ptx", ".llir"} == {".cubin", ".ptx"}
    assert second.stats().items() >= NOTHING_BUILT.items()
    assert not first.root.exists()

    # The last node has the graph but no tuning result, so it tunes after its hit.
    gone.rename(first.root)
    for path in first.root.glob("tmp/**/*.best_config"):
        path.unlink()
    before = first.torch_files()
    first.kernelcache("rm", "--remote", *[row["id"] for row in first.rows() if row["role"] == "tuning"])
    untuned = node_of(tmp_path, "untuned")
    assert outcome_of(untuned).items() >= {"fxgraph_cache_hit": 1, "timings": cold["timings"]}.items()
    assert first.torch_files() == before
    assert any(path.suffix == ".best_config" for path in untuned.torch_files())


def test_a_node_compiles_and_times_again_if_its_gpu_or_its_tools_differ_or_torchs_caches_are_off(tmp_path, monkeypatch):
    # Each node's script has its own name.
    monkeypatch.setenv("KERNELCACHE_JOB", "layer")
    timings = outcome_of(node_of(tmp_path, "first"))["timings"]
    assert timings > 1
    as_cold = {"fxgraph_cache_miss": 1, "timings": timings}

    other = node_of(tmp_path, "other", card=profile_of("H100")._replace(name="Model B"))
    assert outcome_of(other).items() >= as_cold.items()
    assert "Model B" in other.kernelcache("why", "--remote", "layer (forward)")

    smaller = node_of(tmp_path, "smaller", card=profile_of("H100")._replace(multiprocessors=86))
    assert smaller.report()["fxgraph_cache_miss"] == 1

    # Under these, a winner may need more registers or shared memory than there are.
    (options := tmp_path / "options").write_text("--opt-level=1")
    tools = [("DISABLE_LLVM_OPT", "1"), ("PTXAS_OPTIONS", "--opt-level=0"), ("PTXAS_OPTIONS", f"-optf {options}")]
    for number, (variable, value) in enumerate(tools):
        outcome = outcome_of(node_of(tmp_path, f"tools{number}", variables={variable: value}))
        assert (outcome.get("fxgraph_cache_hit"), outcome["timings"]) == (None, timings), (variable, value)

    disabled = node_of(tmp_path, "disabled", variables={"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"})
    assert outcome_of(disabled)["timings"] == timings
    # Triton builds that for its driver, whatever torch's settings.
    assert disabled.names() == ["cuda_utils"]


def test_a_graph_is_not_published_with_cubins_that_tritons_folder_had_already(tmp_path):
    node = node_of(tmp_path, "node")
    node.run(cached=False)
    node.environment["KERNELCACHE_ADAPTERS"] = "-triton"
    assert node.report()["fxgraph_cache_miss"] == 1
    assert "layer (forward)" not in node.names()


def test_a_graph_with_overridden_kernels_is_not_shared(tmp_path):
    overriding = node_of(tmp_path, "overriding", variables={"TRITON_KERNEL_OVERRIDE": "1"})
    assert overriding.report()["choices"]
    assert "layer (forward)" not in overriding.names()


def test_inductors_workers_hit_and_its_launcher_and_bundler_are_as_without_us(tmp_path):
    code, job = "import inductor_job; report(**inductor_job.build())", Path(__file__).with_name("inductor_job.py")
    alone, first, second = (
        node_of(tmp_path, name, code, job, strict=name == "second") for name in ("alone", "first", "second")
    )
    without = alone.report(cached=False)
    assert [first.report(), second.report()] == [without, without]
    kernels = [f"triton_{op}" for op in ("exp", "log", "sin", "sqrt")]
    assert [name for name in first.names() if name != "cuda_utils"] == kernels
    built = len(first.names())
    assert first.stats().items() >= {"compiles": built, "bypassed": 0, "errors": 0}.items()
    assert second.stats().items() >= (NOTHING_BUILT | {"remote_hits": built}).items()
    assert without["in the parent"] == [["StaticTritonCompileResult"]] * 2
    assert without["the parent finds what a worker built"]
    assert len(without["bundled"]) == 2


def test_a_compile_worker_finds_tuning_results_without_asking_cuda(tmp_path):
    code = f"""
from unittest import mock
from torch._inductor.async_compile import AsyncCompile
config.compile_threads = 2
torch.cuda.init()
# A worker that asked CUDA would hear of another card.
with mock.patch.dict(os.environ, _KERNELCACHE_STAND_IN_NAME=os.environ["WORKERS_CARD"]):
    AsyncCompile.warm_pool()
AsyncCompile.use_process_pool()
AsyncCompile.wait_pool_ready()
assert AsyncCompile.use_process_pool()
{JOB}"""
    first = node_of(tmp_path, "first", code, variables={"WORKERS_CARD": profile_of("H100").name})
    assert outcome_of(first)["timings"] > 1
    # The next node's workers must load the kernels, so it gets no graph.
    first.kernelcache("rm", "--remote", *[row["id"] for row in first.rows("--name", "layer*")])
    second = node_of(tmp_path, "second", code, variables={"WORKERS_CARD": "Model B"})
    assert outcome_of(second).items() >= {"fxgraph_cache_miss": 1, "timings": 0}.items()


def test_the_launch_configuration_of_a_users_kernel_that_may_wait_is_never_reused(tmp_path):
    code = """
    import triton, triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64, 128)], key=[])
    @triton.jit
    def fill(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1)

    @triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])
    @triton.jit
    def wait(x, BLOCK: tl.constexpr):
        while tl.load(x) == 0:
            pass
        tl.store(x + tl.arange(0, BLOCK), 2)

    @torch.compile
    def both(x):
        fill[(1,)](x)
        wait[(1,)](x)

    both(torch.zeros(128, device="cuda"))
    report()
    """
    node = node_of(tmp_path, "node", code)
    assert [outcome_of(node)["timings"] for _ in range(2)] == [3 + 2, 2]


def test_whether_to_pad_a_matrix_product_is_shared_for_one_model(tmp_path):
    code = """
    config.fx_graph_cache = False
    x = torch.ones(4095, 4095, dtype=torch.float16, device="cuda")
    torch.compile(lambda x, w: x @ w)(x, torch.ones_like(x))
    report()
    """
    cards = {"first": "H100", "second": "H100", "other": profile_of("H100")._replace(name="Model B")}
    timed = [outcome_of(node_of(tmp_path, name, code, card=card))["timings"] > 0 for name, card in cards.items()]
    assert timed == [True, False, True]
