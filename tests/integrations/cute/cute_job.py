"""Compiles small CuTe kernels with no GPU, and prints a digest of each one's exported object.

Each argument is the options of one compile, or `linked`, `called` or `table` for a kernel of another kind.
"""

import hashlib
import os
import sys
import tempfile

import cutlass
from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith

HERE = os.path.dirname(os.path.abspath(__file__))
FACTOR = 2.0
LAST_IN_TABLE = 1.0


@cute.kernel
def scale_kernel(x: cute.Tensor):
    i, _, _ = cute.arch.thread_idx()
    x[i] = cute.math.sin(x[i]) * FACTOR


@cute.jit
def scale(x: cute.Tensor):
    scale_kernel(x).launch(grid=(1, 1, 1), block=(32, 1, 1))


@cute.extern(source=cute.BitCode(f"{HERE}/bump.bc"))
def bump(value: cutlass.Int32) -> cutlass.Int32: ...


@cute.kernel
def linked_kernel(x: cute.Tensor):
    i, _, _ = cute.arch.thread_idx()
    x[i] = cutlass.Int32(bump(cutlass.Int32(i))).to(cutlass.Float32)


@cute.jit
def linked(x: cute.Tensor):
    linked_kernel(x).launch(grid=(1, 1, 1), block=(32, 1, 1))


def large_constant():
    numbers = ", ".join(map(str, [*map(float, range(255)), LAST_IN_TABLE]))
    value = ir.Attribute.parse(f"dense<[{numbers}]> : vector<256xf32>")
    return cute.TensorSSA(arith.constant(value.type, value), (256,), cutlass.Float32)


@cute.kernel
def table_kernel(x: cute.Tensor):
    x.store(large_constant())


@cute.jit
def table(x: cute.Tensor):
    table_kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1))


@cute.jit
def called(number: cutlass.Int32):
    cute.printf("%d\n", number * 3)


def exported(compiled, has_tvm_ffi):
    with tempfile.TemporaryDirectory() as folder:
        if has_tvm_ffi:
            compiled.export_to_c(f"{folder}/kernel.o", function_name="kernel")
        else:
            compiled.export_to_c(folder, "kernel")
        with open(f"{folder}/kernel.o", "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()


for word in sys.argv[1:] or ["", "--opt-level 2"]:
    if word == "called":
        # Only a plain call goes through the DSL's own folder.
        called(14)
        continue
    function, options = (globals()[word], "") if word in ("linked", "table") else (scale, word)
    tensor = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (256,))
    print(exported(cute.compile(function, tensor, options=options), "tvm-ffi" in options))
