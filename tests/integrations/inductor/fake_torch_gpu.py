"""Lets Inductor compile for CUDA with no GPU. Only the device is replaced: its properties, its driver and its clock."""

import contextlib
import gc
import sys
from types import SimpleNamespace

import fake_gpu
import torch
import torch._inductor.config
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor

# The launch configurations that have been timed.
timed = []


def plug_in(name):
    card = SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=100, warp_size=32, gcnArchName=name)
    vars(card).update(regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024)
    vars(card).update(total_memory=1 << 36, L2_cache_size=1 << 25, shared_memory_per_block_optin=200_000)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": card,
        "get_device_capability": (9, 0),
        "get_device_name": name,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("get_raw_stream", "exchange_device", "maybe_exchange_device"), 0),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "synchronize")),
    }
    for function, answer in answers.items():
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            if hasattr(owner, function):
                setattr(owner, function, lambda *_, answer=answer, **__: answer)
    CudaInterface.device = type("Guard", (contextlib.nullcontext,), {})
    torch.accelerator.is_available = lambda: False
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    getattr(torch._C, "_ensureCUDADeviceGuardSet", bool)()
    fake_tensor.init_gpu_context = lambda device: None
    # Tracing the attention patterns makes real tensors on the device.
    joint_graph.lazy_init = lambda *_, **__: None
    torch._inductor.config.pattern_matcher = False
    fake_gpu.plug_in(name=name)
    triton_helpers.set_driver_to_gpu = lambda: None
    for module in [each for name, each in sys.modules.items() if name.startswith("torch._inductor.runtime.static_")]:
        for launcher in (each for each in vars(module).values() if hasattr(each, "load_kernel")):
            launcher.load_kernel = lambda self, device: vars(self).update(function=1, n_regs=32, n_spills=0)

    def bench(self, launcher, *_, **__):
        timed.append(launcher.config)
        return 1 / launcher.config.num_warps / max(launcher.config.kwargs.values())

    CachingAutotuner.bench = bench


def compile_for_the_gpu(function, *shapes):
    """Compiles a function, and returns what Inductor has made of it."""
    compiled = []

    def backend(graph, inputs):
        with torch._guards.TracingContext.get().fake_mode:
            inputs = [torch.empty(each.shape, device="cuda") for each in inputs]
        compiled.append(compile_fx(graph, inputs))
        return graph.forward

    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        arguments = [torch.empty(shape, device="cuda") for shape in shapes]
    torch.compile(function, backend=backend)(*arguments)
    return compiled


def compile_and_tune(function, *shapes):
    """Compiles a function, and makes each kernel choose as at its first launch. Returns the choices."""
    compiled = compile_for_the_gpu(function, *shapes)
    assert compiled
    loaded = (each for each in gc.get_objects() if type(each) is CachingAutotuner and each.launchers)
    kernels = {kernel.inductor_meta["kernel_name"]: kernel for kernel in loaded}
    for kernel in kernels.values():
        if len(kernel.launchers) > 1:
            kernel.autotune_to_one_config()
    return {name: str(kernel.launchers[0].config) for name, kernel in kernels.items()}
