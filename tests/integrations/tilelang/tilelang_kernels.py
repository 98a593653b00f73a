"""Small TileLang kernels, for jobs to import."""

import hashlib
import os

import tilelang
import tilelang.language as T

HOPPER = {"kind": "cuda", "arch": "sm_90a"}
HERE = os.path.dirname(os.path.abspath(__file__))


def add(amount=1.0, threads=128):
    @T.prim_func
    def add_kernel(x: T.Tensor((1024,), "float32"), y: T.Tensor((1024,), "float32")):
        with T.Kernel(8, threads=threads) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = x[block * 128 + i] + amount

    return add_kernel


def on_the_cpu():
    @T.prim_func
    def cpu_kernel(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.serial(4):
                y[i] = x[i] + 1.0

    return cpu_kernel


def stepping(threads=128):
    @T.prim_func
    def step_kernel(x: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=threads, prelude='#include "step.h"\n'):
            for i in T.Parallel(128):
                x[i] = T.call_extern("float32", "step", x[i])

    return step_kernel


def with_a_header():
    return tilelang.compile(stepping(), target=HOPPER, compile_flags=[f"-I{HERE}"])


def product(size=256):
    @T.prim_func
    def product_kernel(
        a: T.Tensor((size, size), "float16"), b: T.Tensor((size, size), "float16"), c: T.Tensor((size, size), "float32")
    ):
        with T.Kernel(size // 128, size // 128, threads=128) as (x, y):
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(size // 32, num_stages=3):
                T.copy(a[y * 128, k * 32], left)
                T.copy(b[k * 32, x * 128], right)
                T.gemm(left, right, total)
            T.copy(total, c[y * 128, x * 128])

    return product_kernel


def lowered(kernel, **options):
    """Returns a kernel's CUDA source, with no nvcc."""
    with tilelang.transform.PassContext(opt_level=3, config=options), tilelang.tvm.target.Target(HOPPER) as target:
        return tilelang.lower(kernel, target=target).kernel_source


def sources_of(compiled):
    """Returns a digest of all that was generated for the device and for the host."""
    return hashlib.sha256((compiled.get_kernel_source() + compiled.get_host_source()).encode()).hexdigest()
