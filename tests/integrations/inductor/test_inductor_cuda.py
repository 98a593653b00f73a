"""Inductor's CUDA path, with real Triton compiles and only the device faked. Then the same on a GPU."""

from pathlib import Path

import pytest

from tests.integrations.inductor.torch_nodes import FAKES, LAYER, ForkedNode, TorchNode

pytestmark = pytest.mark.slow

JOB = f"""
import fake_torch_gpu
{LAYER}
fake_torch_gpu.plug_in(sys.argv[1])
torch.cuda.get_device_properties().multi_processor_count = int(os.environ.get("MULTIPROCESSORS", 100))
config.compile_threads = 1
config.force_disable_caches = "disabled" in sys.argv
compile = fake_torch_gpu.compile_for_the_gpu if "untuned" in sys.argv else fake_torch_gpu.compile_and_tune
choices = compile(layer, (1024, 1024), (1024, 1024))
report(choices=str(choices), timed=len(fake_torch_gpu.timed))
"""
NOTHING_BUILT = {"compiles": 0, "misses": 0, "bypassed": 0, "errors": 0}


def node_of(tmp_path, name, code=JOB, **options):
    return ForkedNode(tmp_path / name, code, *FAKES, remote=tmp_path / "remote", **options)


def test_a_fresh_node_compiles_and_times_nothing_unless_its_gpu_or_its_tools_differ(tmp_path):
    cold = node_of(tmp_path, "first").report("Model A")
    assert cold["timed"] > 1

    second = node_of(tmp_path, "second", strict=True)
    # Its host does not matter to a graph that has no C++.
    second.environment |= {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}
    # Nor is the first node's folder there, which the graph's kernels name.
    (tmp_path / "first").rename(tmp_path / "gone")
    warm = second.report("Model A")
    assert warm.items() >= {"fxgraph_cache_hit": 1, "timed": 0, "choices": cold["choices"]}.items()
    assert second.stats().items() >= NOTHING_BUILT.items()
    assert not (tmp_path / "first").exists()

    other = node_of(tmp_path, "other")
    assert other.report("Model B").items() >= {"fxgraph_cache_miss": 1, "timed": cold["timed"]}.items()
    assert "Model B" in other.kernelcache("why", "--remote", "layer (forward)")

    # The last is a smaller GPU of the same name.
    for variable, value in (("DISABLE_LLVM_OPT", "1"), ("PTXAS_OPTIONS", "--opt-level=0"), ("MULTIPROCESSORS", "86")):
        other = node_of(tmp_path, variable)
        other.environment[variable] = value
        assert (variable, other.report("Model A").get("fxgraph_cache_hit")) == (variable, None)

    disabled = node_of(tmp_path, "disabled")
    assert disabled.report("Model A", "disabled")["timed"] == cold["timed"]
    assert disabled.names() == []


def test_a_graph_that_is_tuned_after_its_hit_writes_nothing_to_the_first_nodes_folder(tmp_path):
    first = node_of(tmp_path, "first")
    first.run("Model A", "untuned")
    before = first.torch_files()
    second = node_of(tmp_path, "second")
    warm = second.report("Model A")
    assert (warm["fxgraph_cache_hit"], warm["timed"] > 1) == (1, True)
    assert first.torch_files() == before
    assert any(path.suffix == ".best_config" for path in second.torch_files())


def test_a_graph_is_not_published_with_cubins_that_tritons_folder_had_already(tmp_path):
    node = node_of(tmp_path, "node")
    node.run("Model A", cached=False)
    node.environment["KERNELCACHE_ADAPTERS"] = "-triton"
    assert node.report("Model A")["fxgraph_cache_miss"] == 1
    assert "layer (forward)" not in node.names()


def test_a_graph_with_overridden_kernels_is_not_shared(tmp_path):
    overriding = node_of(tmp_path, "overriding")
    overriding.environment["TRITON_KERNEL_OVERRIDE"] = "1"
    overriding.run("Model A")
    assert "layer (forward)" not in overriding.names()


def test_inductors_workers_hit_and_its_launcher_and_bundler_are_as_without_us(tmp_path):
    code, job = "import inductor_job; inductor_job.main()", Path(__file__).with_name("inductor_job.py")
    alone, first, second = (
        ForkedNode(tmp_path / name, code, job, remote=tmp_path / "remote", strict=name == "second")
        for name in ("alone", "first", "second")
    )
    without = alone.report(cached=False)
    assert [first.report(), second.report()] == [without, without]
    assert first.stats().items() >= {"compiles": 4, "bypassed": 0, "errors": 0}.items()
    assert second.stats().items() >= (NOTHING_BUILT | {"remote_hits": 4}).items()
    assert without["in the parent"] == [["StaticTritonCompileResult"]] * 2
    assert without["the parent finds what a worker built"]
    assert len(without["bundled"]) == 2


def test_timings_of_a_node_where_every_choice_failed_are_not_shared(tmp_path):
    code = """
    from torch._inductor.codecache import PersistentCache
    from torch._inductor.kernel.mm import aten_mm
    choice = type("Choice", (), {"hash_key": lambda self: aten_mm.hash_key()})()
    report(time=PersistentCache().lookup([choice], "mm", "inputs", lambda _: {choice: float(sys.argv[1])})[choice])
    """
    times = [node_of(tmp_path, measured, code).report(measured)["time"] for measured in ("inf", "1", "2")]
    assert times == [float("inf"), 1, 1]


def test_a_compile_worker_finds_tuning_results_without_asking_cuda(tmp_path):
    code = """
    import fake_torch_gpu
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.autotune_cache import AutotuneCache
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    from kernelcache.integrations.inductor import torch_state

    fake_torch_gpu.plug_in(sys.argv[1])
    assert torch_state.gpu_model() == sys.argv[1]
    config.compile_threads = 2
    cache = AutotuneCache.create({}, f"{cache_dir()}/ab/kernel.py", "configs")
    if "save" in sys.argv:
        cache.save(fake_torch_gpu.fake_gpu.triton.Config({"XBLOCK": 256}), 0)
    else:
        found = AsyncCompile.process_pool().submit(AutotuneCache._read, cache).result()
        # Under these, the winner may need more registers or shared memory than there are.
        others = []
        for name, value in (("PTXAS_OPTIONS", "--opt-level=0 -optf /more"), ("DISABLE_MMA_V3", "1")):
            os.environ[name] = value
            others.append(cache._read())
            del os.environ[name]
        report(found=found, others=others)
    """
    node_of(tmp_path, "first", code).run("Model A", "save")
    second = node_of(tmp_path, "second", code).report("Model A")
    assert (second["found"]["XBLOCK"], second["others"]) == (256, [None, None])


def test_the_launch_configuration_of_a_users_kernel_that_may_wait_is_never_reused(tmp_path):
    code = """
    import fake_torch_gpu
    from torch._inductor.codecache import write
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    fake_torch_gpu.plug_in("Model A")
    found = []
    for source in ("tl.store(x, 1)", "while tl.load(flag) == 0: pass"):
        cache = AutotuneCache.create({"grid_type": "FixedGrid"}, write(source, "py")[1], "configs")
        cache.save(fake_torch_gpu.fake_gpu.triton.Config({"BLOCK": 256}), 0)
        found.append(bool(cache._read()))
    report(found=found)
    """
    assert node_of(tmp_path, "node", code).report()["found"] == [True, False]


def test_whether_to_pad_a_matrix_product_is_shared_for_one_model(tmp_path):
    code = """
    import fake_torch_gpu
    from torch._inductor.fx_passes import pad_mm

    fake_torch_gpu.plug_in(sys.argv[1])
    if "save" in sys.argv:
        pad_mm.set_cached_should_pad("mm 1023", False)
    report(pads=pad_mm.get_cached_should_pad("mm 1023"))
    """
    node_of(tmp_path, "first", code).run("Model A", "save")
    answers = [node_of(tmp_path, model, code).report(model)["pads"] for model in ("Model A", "Model B")]
    assert answers == [False, None]


@pytest.mark.gpu
def test_on_a_gpu_a_fresh_node_compiles_and_times_nothing_under_max_autotune(cupy_on_gpu, tmp_path):
    pytest.importorskip("torch")
    code = f"""{LAYER}
torch.manual_seed(0)
x = torch.randn(512, 512, device="cuda")
report(total=torch.compile(layer, mode="max-autotune-no-cudagraphs")(x, x).sum().item())
"""
    cold = TorchNode(tmp_path / "first", code, remote=tmp_path / "remote").report()
    second = TorchNode(tmp_path / "second", code, remote=tmp_path / "remote", strict=True)
    warm = second.report()
    assert warm["total"] == pytest.approx(cold["total"])
    assert cold["select_algorithm_autotune"] > 0
    assert "select_algorithm_autotune" not in warm
    assert second.stats().items() >= NOTHING_BUILT.items()
