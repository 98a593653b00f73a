"""Builds Triton kernels for sm_90 as torch.compile does, in Inductor's worker pool and in the parent. It launches none.

It prints what Inductor made of them, and knows nothing of kernelcache.
"""

import json
from functools import partial
from pathlib import Path

import triton
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import _load_triton_kernel_from_source
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.runtime.compile_tasks import _worker_compile_triton
from torch._inductor.triton_bundler import TritonBundler

# In the form that Inductor generates. The line about the driver is the one stand-in for a GPU.
TEMPLATE = """
import triton
import triton.language as tl
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics

triton_helpers.set_driver_to_gpu = lambda: None
H100 = hints.DeviceProperties(
    type="cuda", index=0, cc=90, major=9, warp_size=32, multi_processor_count=132, regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024,
)

@triton_heuristics.pointwise(
    size_hints=dict(x=64),
    filename=__file__,
    triton_meta=dict(
        signature=dict(in_out_ptr0="*fp32", xnumel="i32", XBLOCK="constexpr"),
        device=H100, constants=dict(), configs=[dict()],
    ),
    inductor_meta=dict(
        kernel_name="triton_{op}", grid_type="Grid1D", mutated_arg_names=["in_out_ptr0"], backend_hash="none",
        autotune_pointwise=False, autotune_local_cache=False,
    ),
)
@triton.jit
def triton_{op}(in_out_ptr0, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    values = tl.load(in_out_ptr0 + xindex, xindex < xnumel)
    tl.store(in_out_ptr0 + xindex, tl.{op}(values), xindex < xnumel)
"""


def loader(op):
    return partial(_load_triton_kernel_from_source, f"triton_{op}", TEMPLATE.format(op=op))


def launchers(kernel):
    return [type(result).__name__ for result in kernel.compile_results]


def main():
    config.compile_threads = 2
    pool = AsyncCompile.process_pool()
    futures = [pool.submit(_worker_compile_triton, loader(op), {}, {}) for op in ("exp", "sin", "sqrt")]
    in_workers = [launchers(future.result()[0]) for future in futures]
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    # Inductor then raises where it would fall back to Triton's slower launcher.
    config.strict_static_cuda_launcher = True
    TritonBundler.begin_compile()
    # A worker has built the first, as under max-autotune.
    in_parent = [loader(op)() for op in ("exp", "log")]
    for kernel in in_parent:
        kernel.precompile(warm_cache_only=True)
    bundle = TritonBundler.collect()[0].kernel_artifacts
    folder = Path(cache_dir(), "triton")
    report = {
        "in workers": in_workers,
        "in the parent": list(map(launchers, in_parent)),
        "the parent finds what a worker built": hits[0],
        "bundled": sorted([each.kernel_hash, *sorted(file.filename for file in each.artifacts)] for each in bundle),
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
    }
    print(json.dumps(report))
