"""Compiles eight variants of two Triton kernels for sm_90, which needs no GPU."""

import time
import zlib

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def softmax(x, out, width, block: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, block)
    inside = tl.arange(0, block) < width
    row = tl.load(x + places, mask=inside, other=-float("inf")).to(tl.float32)
    exps = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, exps / tl.sum(exps, 0), mask=inside)


@triton.jit
def gram(x, out, width, block: tl.constexpr):
    rows, steps = tl.arange(0, 64), tl.arange(0, block // 16)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, width, block // 16):
        tile = tl.load(x + rows[:, None] * width + start + steps[None, :])
        total += tl.dot(tile, tl.trans(tile))
    tl.store(out + rows[:, None] * 64 + rows[None, :], total)


started, sizes = time.perf_counter(), []
for function in (softmax, gram):
    for dtype in ("*fp16", "*bf16"):
        for block in (512, 1024):
            signature = {"x": dtype, "out": dtype, "width": "i32", "block": "constexpr"}
            source = triton.compiler.ASTSource(function, signature, {"block": block})
            kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
            # A cubin holds its script's path, so the check is of what the compile decided.
            sizes.append((kernel.name, kernel.metadata.shared, kernel.asm["ptx"].count("\n")))
print(f"compiling: {time.perf_counter() - started:.4f} s")
print("kernels", zlib.crc32(repr(sizes).encode()))
