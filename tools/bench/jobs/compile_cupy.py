"""Compiles the RawModules of cupyx.scipy as their first launches would, with no GPU."""

import gc
import time

import cupy_modules

cupy_modules.replace_the_gpu()
modules = cupy_modules.raw_modules()
# The imports have left a full collection nearly due, which would fall on either side by chance.
gc.collect()
started = time.perf_counter()
loaded = [cupy_modules.compile_module(module) for module in modules.values()]
print(f"compiling: {time.perf_counter() - started:.4f} s")
print("kernels", len(loaded), sum(len(each.mapping or ()) for each in loaded))
