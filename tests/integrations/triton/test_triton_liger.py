"""Kernels that we did not write: those of liger-kernel."""

import json
from importlib.util import find_spec

import pytest

from tests.integrations.triton.triton_nodes import TritonNode
from tests.processes import require

pytestmark = pytest.mark.slow

KERNELS = 10
# The meta tensors name kernels that the step has already, so they add none.
ON_CPU_AND_META = """
import liger_job, torch
liger_job.step("cpu")
x = torch.ones(liger_job.ROWS, 256, dtype=torch.bfloat16, device="meta", requires_grad=True)
liger_job.LigerSiLUMulFunction.apply(x * 2, x * 3).sum().backward()
"""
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


def prewarm_and_hit(tmp_path, target, setup):
    """Prewarms them with no GPU, and runs them in strict mode after code that sets DEVICE. Returns the builder."""
    builder, bundle = TritonNode(tmp_path / "builder", with_torch=True), tmp_path / "k.kcb"
    words = "prewarm", "--target", target, "-o", bundle, *builder.command(ON_CPU_AND_META)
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
    return builder


def race(node, setup, *options):
    """Runs four ranks, which must compile each kernel once."""
    compiled = json.loads(node.kernelcache("run", *options, *node.command(setup + RANKS)).stdout)
    assert len(compiled) == len(set(compiled)) == KERNELS
    assert node.stats().items() >= {"bypassed": 0, "errors": 0}.items()


def test_a_prewarm_a_launch_and_a_rebuild_of_racing_ranks_recording_all_have_the_same_keys(tmp_path):
    require(find_spec("liger_kernel"), "liger-kernel is missing; `make test-frameworks` installs it")
    builder = prewarm_and_hit(tmp_path, "sm_90", "DEVICE = 'cpu'\nfake_gpu.plug_in(90)\n")
    recorder, recording = TritonNode(tmp_path / "recorder", with_torch=True), tmp_path / "r.kcb"
    race(recorder, "DEVICE = 'cpu'\nfake_gpu.plug_in(80)\n", "--record", recording)
    said = builder.kernelcache("prewarm", "--target", "90", "--from", recording, "--import", "liger_kernel").stdout
    assert f"0 compiled, {KERNELS} already cached" in said
    assert "0 left out, 0 failed" in said


@pytest.mark.gpu
def test_prewarmed_with_no_gpu_they_all_hit_on_a_gpu(cupy_on_gpu, tmp_path):
    pytest.importorskip("liger_kernel")
    target = f"sm_{cupy_on_gpu.cuda.Device().compute_capability}"
    if len(target) > len("sm_90"):
        pytest.skip("liger asks torch.cuda whether the GPU is a Blackwell, and then launches with other options")
    prewarm_and_hit(tmp_path, target, "DEVICE = 'cuda'\n")


@pytest.mark.gpu
def test_four_racing_ranks_compile_each_once_on_a_gpu(cupy_on_gpu, tmp_path):
    pytest.importorskip("liger_kernel")
    race(TritonNode(tmp_path / "node", with_torch=True), "DEVICE = 'cuda'\n")
