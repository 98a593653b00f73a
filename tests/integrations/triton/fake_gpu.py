"""A Triton driver that passes for a real GPU, in the tests' processes. It shares no code with prewarm's stand-in."""

import dataclasses
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# The constexprs of each launch, and of those among them that were timed.
launched, timed = [], []


def plug_in(arch=90, name="Model A", fastest=None, shared=200_000):
    """Makes it the driver that Triton finds. A launch that has `fastest` among its constexprs takes the least time."""

    def launcher(source, metadata):
        return lambda *_: launched.append(list(source.constants.values()))

    def benchmark(launch, quantiles):
        launch()
        timed.append(launched.pop())
        return [1.0 if fastest in timed[-1] else 2.0] * len(quantiles)

    driver = SimpleNamespace(
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"name": name, "max_shared_mem": shared, "multiprocessor_count": 100},
            load_binary=lambda *_: (1, 1, 32, 0, 1024),
            unload_module=lambda module: None,
        ),
        launcher_cls=launcher,
        get_benchmarker=lambda: benchmark,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )

    def create():
        return driver

    create.is_active = lambda: True
    backends = triton.backends.backends
    backends["nvidia"] = dataclasses.replace(backends["nvidia"], driver=create)
