"""Gets a Warp module's cubin for the architecture that is named, and prints its digest and the time that it took.

With no second argument it compiles ahead of time. With one it acts as the GPU node, on that device or on a `stand-in`.
"""

import hashlib
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import warp as wp
from warp._src import build


@wp.func
def pull(x: wp.vec3):
    return -wp.normalize(x)


@wp.kernel
def step(x: wp.array(dtype=wp.vec3), v: wp.array(dtype=wp.vec3), dt: float):
    i = wp.tid()
    v[i] = v[i] + pull(x[i]) * wp.sin(dt)
    x[i] = x[i] + v[i] * dt


def compile_as_a_launch_does(arch):
    """Uses a device whose driver is so new that Warp would choose PTX."""
    device = object.__new__(wp.Device)
    runtime = SimpleNamespace(driver_version=(99, 0), toolkit_version=(12, 0))
    vars(device).update(ordinal=0, alias="cuda:0", arch=arch, is_cubin_supported=True, runtime=runtime)
    assert device.get_cuda_output_format() == "ptx"
    wp.config.cuda_output = "cubin"
    step.module._compile(device)


def launch(device):
    wp.config.cuda_output = "cubin"
    x, v = (wp.full(4, wp.vec3(2.0, 0.0, 0.0), device=device) for _ in range(2))
    wp.launch(step, 4, [x, v, 1.0], device=device)
    assert abs(x.numpy()[0, 0] - 3.158529) < 1e-5


def timed_build(*arguments, **options):
    started = time.perf_counter()
    build_cuda(*arguments, **options)
    print(f"build: {time.perf_counter() - started:.4f} s")


build_cuda, build.build_cuda = build.build_cuda, timed_build
wp.init()
arch, started = int(sys.argv[1]), time.perf_counter()
if len(sys.argv) == 2:
    wp.compile_aot_module(__name__, arch=arch, use_ptx=False)
elif sys.argv[2] == "stand-in":
    compile_as_a_launch_does(arch)
else:
    launch(sys.argv[2])
seconds = time.perf_counter() - started
(cubin,) = Path(wp.config.kernel_cache_dir).rglob("*.cubin")
print("cubin:", hashlib.sha256(cubin.read_bytes()).hexdigest())
print(f"module: {seconds:.4f} s")
