"""Builds the kernels of one row of parts/native_builds.py, and prints the CPU time that this took after the imports."""

import os
import sys

import torch


def tvm_ffi():
    import tvm_ffi.cpp

    source = """
    #include <cub/device/device_radix_sort.cuh>
    void sort(tvm::ffi::TensorView keys, tvm::ffi::TensorView sorted, tvm::ffi::TensorView room) {
      size_t bytes = room.size(0);
      auto from = static_cast<float*>(keys.data_ptr()), to = static_cast<float*>(sorted.data_ptr());
      cub::DeviceRadixSort::SortKeys(room.data_ptr(), bytes, from, to, int(keys.size(0)));
    }
    """
    return lambda: tvm_ffi.cpp.load_inline("sort", cuda_sources=source, functions="sort")


def sglang():
    from sglang.kernels.ops.activation.activation import activation_module
    from sglang.kernels.ops.elementwise.add_constant import add_constant

    numbers = torch.empty(1024, dtype=torch.int32, device="cuda")
    return lambda: (activation_module(torch.bfloat16, fast_math=True), add_constant(numbers, 7))


def tilelang_product():
    import tilelang
    import tilelang_kernels

    a, c = empty(1024, 1024, dtype=torch.float16), empty(1024, 1024)
    return lambda: tilelang.compile(tilelang_kernels.product(1024))(a, a, c)


def tilelang():
    from sglang.kernels.ops.attention.dsa.tilelang_kernel import sparse_attention_fwd_kernel_v1
    from sglang.kernels.ops.layernorm.mhc import mhc_post_tilelang
    from sglang.kernels.ops.quantization.act_quant_tilelang import act_quant

    half = {"dtype": torch.bfloat16}
    streams, hidden = empty(8, 4, 4096, **half), empty(8, 4096, **half)
    queries, keys = empty(1, 8, 64, 576, **half), empty(1, 4096, 1, 576, **half)
    indices = empty(1, 8, 1, 2048, dtype=torch.int32)

    def build():
        act_quant(hidden)
        mhc_post_tilelang(empty(8, 4, 4), streams, empty(8, 4), hidden, streams, 4, 4096)
        sparse_attention_fwd_kernel_v1(64, 512, 64, 2048, sm_scale=0.04)(queries, keys, indices)

    return build


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="cuda")


def cpu_seconds():
    return sum(os.times()[:4])


torch.cuda.init()
build = globals()[sys.argv[1].replace("-", "_")]()
imported = cpu_seconds()
build()
print(f"imports {imported:.3f} builds {cpu_seconds() - imported:.3f}")
