"""Compiles a Warp module for sm_90, with no GPU, and prints a digest of its cubin and the time that it took."""

import hashlib
import time

import warp as wp


@wp.func
def pull(x: wp.vec3):
    return -wp.normalize(x)


@wp.kernel
def step(x: wp.array(dtype=wp.vec3), v: wp.array(dtype=wp.vec3), dt: float):
    i = wp.tid()
    v[i] = v[i] + pull(x[i]) * wp.sin(dt)
    x[i] = x[i] + v[i] * dt


wp.init()
started = time.perf_counter()
(cubin,) = wp.compile_aot_module(__name__, arch=90, use_ptx=False)
seconds = time.perf_counter() - started
print("cubin:", hashlib.sha256(cubin.read_bytes()).hexdigest())
print(f"module: {seconds:.4f} s")
