"""Kernels that we did not write: those of liger-kernel."""

from importlib.util import find_spec

import pytest

from tests.integrations.triton.triton_nodes import TritonNode
from tests.processes import require

pytestmark = pytest.mark.slow

KERNELS = 10
# The ranks are forked once the slow imports are done, and start together.
RANKS = """
import multiprocessing, liger_job

def rank(barrier, results):
    compiled = []
    triton.knobs.compilation.listener = lambda cache_hit, metadata, **_: cache_hit or compiled.append(metadata["hash"])
    barrier.wait()
    liger_job.step(DEVICE)
    results.put(compiled)

if __name__ == "__main__":
    context = multiprocessing.get_context("fork" if DEVICE == "cpu" else "spawn")
    barrier, results = context.Barrier(4), context.SimpleQueue()
    ranks = [context.Process(target=rank, args=(barrier, results)) for _ in range(4)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0] * 4
    print(json.dumps([key for _ in ranks for key in results.get()]))
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """The target, and code that sets DEVICE: to a real GPU, or to the CPU with the test's own driver behind Triton."""
    if request.param == "cpu":
        require(find_spec("liger_kernel"), "liger-kernel is missing; `make test-frameworks` installs it")
        return "sm_90", "DEVICE = 'cpu'\nfake_gpu.plug_in(90)\n"
    cupy = request.getfixturevalue("cupy_on_gpu")
    pytest.importorskip("liger_kernel")
    return f"sm_{cupy.cuda.Device().compute_capability}", "DEVICE = 'cuda'\n"


def test_prewarmed_with_no_gpu_they_all_hit_in_strict_mode(gpu, tmp_path):
    target, setup = gpu
    if len(target) > len("sm_90"):
        pytest.skip("liger asks torch.cuda whether the GPU is a Blackwell, and then launches with other options")
    builder, bundle = TritonNode(tmp_path / "builder", with_torch=True), tmp_path / "k.kcb"
    words = "prewarm", "--target", target, "-o", bundle, *builder.command("import liger_job\nliger_job.step('cpu')")
    said = builder.kernelcache(*words, CUDA_VISIBLE_DEVICES="").stdout
    assert f"{KERNELS} compiled, 0 already cached, 0 carried over, 0 left out, 0 failed" in said
    code = """
import liger_job
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
liger_job.step(DEVICE)
print(json.dumps(hits))
"""
    node = TritonNode(tmp_path / "fresh", with_torch=True, strict=True)
    assert node.job(setup + code, KERNELCACHE_BUNDLES=bundle) == [True] * KERNELS
    assert node.stats().items() >= {"bundle_hits": KERNELS, "bypassed": 0, "errors": 0}.items()


def test_four_racing_ranks_compile_each_once(gpu, tmp_path):
    node = TritonNode(tmp_path / "node", with_torch=True)
    compiled = node.job(gpu[1] + RANKS)
    assert len(compiled) == len(set(compiled)) == KERNELS
    assert node.stats().items() >= {"bypassed": 0, "errors": 0}.items()


def test_meta_tensors_name_the_same_kernels_as_real_ones(tmp_path):
    require(find_spec("liger_kernel"), "liger-kernel is missing; `make test-frameworks` installs it")
    code = """
    import torch
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction
    for device in ("meta", "cpu"):
        x = torch.ones(4, 64, device=device, requires_grad=True)
        LigerSiLUMulFunction.apply(x * 2, x * 3).sum().backward()
    """
    node = TritonNode(tmp_path / "node", with_torch=True)
    said = node.kernelcache("prewarm", "--target", "sm_80", *node.command(code), CUDA_VISIBLE_DEVICES="").stdout
    assert "2 compiled, 0 already cached" in said


def test_a_recording_of_them_is_rebuilt_for_another_gpu(tmp_path):
    require(find_spec("liger_kernel"), "liger-kernel is missing; `make test-frameworks` installs it")
    step = "import liger_job\nliger_job.step('cpu')"
    node = TritonNode(tmp_path / "node", with_torch=True)
    node.kernelcache("run", "--record", "r.kcb", *node.command(f"fake_gpu.plug_in(80)\n{step}"))
    node.kernelcache(
        "prewarm", "--target", "90", "--from", "r.kcb", "--import", "liger_kernel", "-o", tmp_path / "k.kcb"
    )
    fresh = TritonNode(tmp_path / "fresh", with_torch=True, strict=True)
    fresh.job(f"fake_gpu.plug_in(90)\n{step}", KERNELCACHE_BUNDLES=tmp_path / "k.kcb")
    assert fresh.stats().items() >= {"bundle_hits": KERNELS, "misses": 0, "bypassed": 0}.items()
