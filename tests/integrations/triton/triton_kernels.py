"""Ordinary Triton kernels, which know nothing of kernelcache."""

import triton
import triton.language as tl

FACTOR = tl.constexpr(2)
X = triton.MockTensor(tl.float32)
BLOCKS = [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128}, num_warps=2)]


@triton.jit
def scaled(values):
    return values * FACTOR


@triton.jit
def scale(x, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, scaled(tl.load(x + offsets, offsets < n)), offsets < n)


@triton.jit
def fill(x, n, BLOCK: tl.constexpr, VALUE: tl.constexpr = 1):
    tl.static_assert(BLOCK <= 128)
    tl.store(x + tl.arange(0, BLOCK), VALUE)


@triton.jit
def total(x, BLOCK: tl.constexpr):
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, BLOCK))))


@triton.autotune(BLOCKS, key=["n"])
@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
@triton.jit
def mapped(x, n, F: tl.constexpr, KIND: tl.constexpr, ENDS: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, F(tl.load(x + offsets).to(KIND)) + ENDS[0])


@triton.jit
def generation(x):
    if tl.target_info.cuda_capability_geq(9, 0):
        tl.store(x, 90.0)
    else:
        tl.store(x, 80.0)


def launch_mapped():
    mapped[(1,)](X, 32, scaled, tl.float16, (float("inf"), 1))
