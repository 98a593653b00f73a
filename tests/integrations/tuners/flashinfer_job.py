"""Runners for FlashInfer's autotuner, which know nothing of kernelcache."""

import torch
import triton
import triton.language as tl
from flashinfer import autotune_v2
from flashinfer.autotuner import AutoTuner, DynamicTensorSpec, TunableRunner, TuningConfig, autotune, autotuner
from flashinfer.gemm import gemm_bf16_fp4_cute_dsl as gemm
from stopwatch import watched

# The kernel that delays the stream would take nvcc longer to build than all else here.
AutoTuner._CUDA_GRAPH_DELAY_MICRO_SECS = 0
BLOCKS = [64, 128, 256]
CONFIG = TuningConfig(dynamic_tensor_specs=(DynamicTensorSpec((0,), (0,), (256, 512), lambda size: size),))
# The tiles for which FlashInfer's own GEMM fails.
broken = set()


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)


def block_of(tactic):
    return BLOCKS[tactic]


class Doubling(TunableRunner):
    def get_valid_tactics(self, inputs, profile):
        return list(range(len(BLOCKS)))

    def forward(self, inputs, tactic=-1, do_preparation=False):
        (x,), block = inputs, block_of(tactic)
        out = torch.empty_like(x)
        double[(triton.cdiv(len(x), block),)](x, out, len(x), block)
        return out


class Nesting(Doubling):
    """Asks the autotuner in each launch. The op is skipped, but the ranks of a group still meet to agree on that."""

    def forward(self, inputs, tactic=-1):
        with autotune(skip_ops={"inner"}):
            AutoTuner.get().choose_one("inner", [self], None, inputs)
        return super().forward(inputs, tactic)


def restart():
    """Gives FlashInfer the empty memory of a new process."""
    AutoTuner._instance = AutoTuner(stream_delay_micro_secs=0)


def tune(runner=None, context=autotune, dtype=torch.float32, is_new=True):
    def choose():
        inputs = [torch.zeros(512, device="cuda", dtype=dtype)]
        with context():
            return AutoTuner.get().choose_one("doubling", [runner or Doubling()], CONFIG, inputs)[1]

    if is_new:
        restart()
    return watched(choose)


def tune_gemm(rows=(16, 32), enable_pdl=True, build=None):
    """Tunes FlashInfer's own FP4 GEMM. Its kernels cannot be loaded on a simulated card, so none is launched."""

    def kernel(tile, *arguments, **options):
        if tile[0] in broken:
            raise RuntimeError("this tile does not launch")
        if build:
            build(tile, *arguments, **options)
        tiles.append(tile[0])
        return lambda *_: None

    def multiply():
        a = torch.zeros(16, 64, device="cuda", dtype=torch.bfloat16)
        weights, scales = (torch.zeros(4, 128, device="cuda", dtype=each) for each in (torch.int32, torch.uint8))
        with autotune(tuning_buckets=rows):
            gemm._compute_cute_dsl(a, weights, scales, None, a.dtype, None, 16, enable_pdl)
        return tiles[-1]

    tiles, gemm._get_cute_dsl_bf16_fp4_gemm = [], kernel
    restart()
    return watched(multiply)


def join_group(rank, meeting):
    """Makes this process one of two ranks that time together."""
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    autotuner.set_autotune_process_group(torch.distributed.group.WORLD)


def managed(**options):
    return lambda: autotune_v2(**options)
