"""A revoked build does not run from inside a graph, or from the folders of the libraries that need a CUDA torch."""

import pytest

from tests.integrations.launcher.build_nodes import equipped, without_a_network
from tests.integrations.revoking import ids_of, missed, poison, revoke
from tests.integrations.stand_in.cuda_nodes import CardNode

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

GRAPH = """
from pathlib import Path
from torch._inductor.async_compile import AsyncCompile
if os.environ.get("WORKERS"):
    config.compile_threads = 2
    AsyncCompile.use_process_pool()
    AsyncCompile.wait_pool_ready()
    assert AsyncCompile.use_process_pool()
def wave(x):
    return x.sin()
torch.compile(wave)(torch.ones(8, device="cuda"))
(cubin,) = Path(os.environ["TMPDIR"]).glob("torchinductor_*/triton/**/*.cubin")
report(is_wrong=b"WRONG" in cubin.read_bytes())
"""
# One small kernel of each library. They share a job, since the imports take most of its time.
LIBRARIES = """
import contextlib, importlib.util, pathlib
import cutlass, quack
from cutlass import cute
from flashinfer.jit.core import gen_jit_spec
from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel

quack.softmax(torch.zeros(8, 256, device="cuda"))

@cute.jit
def triple(number: cutlass.Int32):
    cute.printf("%d", number * 3)

build_and_load_cute_dsl_kernel("own", "triple", lambda: cute.compile(triple, 1, options="--enable-tvm-ffi"))
gen_jit_spec("small", [pathlib.Path(__file__).with_name("small.cpp")]).build_and_load()

sys.path.append(importlib.util.find_spec("vllm").submodule_search_locations[0] + "/third_party")
import deep_gemm
# The stand-in GPU refuses its launch.
with contextlib.suppress(RuntimeError):
    deep_gemm.get_mn_major_tma_aligned_tensor(torch.ones(128, 4, device="cuda"))
"""


def test_a_graph_is_revoked_with_a_kernel_that_a_worker_put_in_it(tmp_path):
    node = CardNode(tmp_path / "node", GRAPH)
    node.run()
    poison(node, "triton_poi*", "triton key", b"debug_line", b"WRONG_line")
    node.kernelcache("rm", *ids_of(node, "wave*"))
    node.environment["WORKERS"] = "1"
    assert node.report().items() >= {"is_wrong": True, "fxgraph_cache_miss": 1}.items()
    del node.environment["WORKERS"]

    revoke(node, "triton_poi*")
    (result,), report = node.run_with()
    assert not result["is_wrong"]
    assert missed(report) == ["triton_poi_fused_sin_0", "wave (forward)"]
    (result,), report = node.run_with()
    assert (result["is_wrong"], result["fxgraph_cache_hit"], missed(report)) == (False, 1, [])


def test_quack_flashinfer_and_deepgemm_build_again_once(tmp_path):
    (source := tmp_path / "small.cpp").write_text('extern "C" int answer() { return 42; }')
    node = without_a_network(equipped(CardNode(tmp_path / "node", LIBRARIES, source), "vllm"))
    built = missed(node.run_with()[1])
    assert all(name in " ".join(built) for name in ("Softmax", "triple", "small.cpp", "kernel.cu"))
    revoke(node)
    assert missed(node.run_with()[1]) == built
    # Their own folders serve them again.
    assert node.run_with()[1]["events"] == []
