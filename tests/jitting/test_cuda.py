"""The CUDA path, as far as it can be proved without a GPU, and what only a GPU can show."""

import argparse
import gc
import re
import tracemalloc

import numpy as np
import pytest

import kernelcache as kc
from examples import train_mlp
from kernelcache.cli.commands.demo_workload import adam, layernorm, softmax
from kernelcache.compilers.gpu import runs_on
from kernelcache.compilers.nvrtc.cubin import resources
from kernelcache.jitting.devices import cuda_launch
from kernelcache.jitting.tracing.dtypes import TYPES, dtype_named
from tests.backend import Backend, random
from tests.jitting.cuda_tools import compiled
from tests.processes import ROOT, run

X = random(5, 300)


def with_every_number(arrays):
    return [array + array.dtype.type(1) for array in arrays], sum(arrays)


@pytest.mark.parametrize(
    "case",
    [(with_every_number, [np.ones(3, dtype_named(name)) for name in TYPES]), (adam, X, X, X, X * X, 0.1, 1)]
    + [(layernorm, X, X[0], X[1]), (lambda x: x.var(0) + x.max(), X)],
)
def test_the_launchers_arguments_fit_the_ptx_parameters(simulator, case):
    Backend(simulator.to_device, simulator.to_host).check(*case)
    assert simulator.launches
    for launched in simulator.launches:
        ptx = compiled(launched.source, output="PTX").binary.decode()
        declared = re.search(rf"\.entry {launched.symbol}\((.*?)\)", ptx, re.DOTALL)[1]
        parameters = [(kind == "f", int(bits) // 8) for kind, bits in re.findall(r"\.param \.([usfb])(\d+)", declared)]
        assert parameters == [(each.dtype.kind == "f", each.itemsize) for each in launched.arguments]


def test_multiplies_and_adds_are_not_fused_in_the_ptx():
    (entry,) = kc.jit(lambda a: a * a + a / 3).compile(X, target="sm_90").entries
    ptx = compiled(entry.files["kernel.cu"].decode(), output="PTX").binary.decode()
    assert "mul.rn.f32" in ptx
    assert "div.rn.f32" in ptx
    assert not re.search(r"fma|\.ftz|approx", ptx)


@pytest.mark.parametrize("target", ["sm_75", "sm_90a", "sm_100"])
def test_nvrtc_builds_a_cubin_for_each_architecture(target):
    (entry,) = kc.jit(lambda x: softmax(x.astype("float16"))).compile(X.astype("float64"), target=target).entries
    assert entry.binary.startswith(b"\x7fELF")
    assert entry.target == target
    assert entry.log == ""
    assert b"#include" not in entry.files["kernel.cu"]
    assert resources(entry.binary)[0].function[:-6] == "kc_cast_max_subtract_exp_"


def test_resources_agree_with_ptxas():
    source = (
        'extern "C" __global__ void k(float* p, int n) { __shared__ float s[100]; float a[64]; s[threadIdx.x] = *p;'
    )
    source += "for (int i = 0; i < n; i++) a[i] = p[i]; __syncthreads(); *p = s[n] + a[n / 2]; }"
    binary, log, *_ = compiled(source, "--ptxas-options=-v")
    registers, shared, stack = (
        int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes smem", "bytes stack")
    )
    assert resources(binary) == [("k", registers, shared + 1024, stack)]
    assert stack
    assert resources(binary[:200]) == resources(b"text") == []


def test_an_architecture_that_nvrtc_does_not_know_is_a_compile_error(folder):
    with pytest.raises(kc.CompileError, match="sm_35") as caught:
        kc.jit(softmax).compile(X, target="sm_35")
    assert "gpu-architecture" in caught.value.log
    assert len(kc.Cache()) == 0


def test_a_grid_smaller_than_the_work_still_covers_it(simulator, monkeypatch):
    monkeypatch.setattr(cuda_launch, "MAX_BLOCKS", 2)
    monkeypatch.setattr(cuda_launch, "_MAX_ROW_BLOCKS", 2)
    backend = Backend(simulator.to_device, simulator.to_host)
    backend.check(lambda x, y: (x + y, softmax(x * 2), x.sum(0)), random(5, 3500), random(3500), slack=5)
    assert {each.grid for each in simulator.launches} <= {(2, 2), (2, 1)}


def test_one_compile_per_architecture_and_one_load_per_device(simulator, folder, counted):
    jitted = kc.jit(softmax)
    for index in (0, 1, 2, 0, 1, 2):
        for rows in (5, 3):
            result = jitted(simulator.to_device(X[:rows], index))
            assert result.device.id == simulator.launches[-1].device == index
    assert counted("compiles") == 2
    assert [index for index, _ in simulator.loads] == [0, 1, 2]
    assert simulator.current == [0]


def test_mixed_devices_are_refused(simulator):
    for other in (X, simulator.to_device(X, 1)):
        with pytest.raises(kc.TraceError, match=rf"(?s)mixed devices, cuda:0 and .*{__file__}"):
            kc.jit(lambda a, b: a + b)(simulator.to_device(X), other)


def test_an_executable_runs_only_where_its_target_does(simulator):
    executable = kc.jit(softmax).compile(X, target="cuda")
    assert executable.target == "sm_90"
    assert not simulator.loads
    for array in (X, simulator.to_device(X, 2)):
        with pytest.raises(kc.ArgumentError, match="compiled for sm_90, which does not run on"):
            executable(array)


@pytest.mark.parametrize(
    ("built", "device", "runs"),
    [("sm_80", "sm_86", True), ("sm_86", "sm_80", False), ("sm_80", "sm_90", False), ("sm_90a", "sm_90", True)]
    + [("sm_100a", "sm_103", False), ("sm_100f", "sm_103", True), ("x86-64", "sm_90", False)],
)
def test_which_cubins_run_on_which_gpu(built, device, runs):
    assert runs_on(built, device) is runs


def test_the_example_trains_on_the_simulator(simulator):
    class Placed:
        asarray = staticmethod(simulator.to_device)
        zeros_like = staticmethod(lambda array: simulator.to_device(np.zeros(array.shape, array.dtype)))

    step, options = kc.jit(train_mlp.train_step), argparse.Namespace(steps=10, batch=8, hidden=16)
    losses = train_mlp.train(lambda *args: simulator.to_host(step(*args)), Placed, options)
    np.testing.assert_allclose(losses, train_mlp.train(train_mlp.train_step, np, options), rtol=1e-5)
    assert simulator.products == 50


def test_a_constant_is_kept_once_for_all_batch_sizes(simulator):
    weights, batch = random(500, 500), random(12, 500)
    jitted = kc.jit(lambda x: x @ kc.constant(weights))
    jitted(batch[:2])
    tracemalloc.start()
    for rows in range(3, 13):
        np.testing.assert_allclose(jitted(batch[:rows]), batch[:rows] @ weights, atol=1e-3)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < weights.nbytes
    for rows in range(3, 13):
        jitted(simulator.to_device(batch[:rows], rows % 2))
    assert simulator.copies == 2
    # A later trace sees a change, and the earlier ones keep their own values.
    weights += 1
    np.testing.assert_allclose(jitted(batch[:1]), batch[:1] @ weights, atol=1e-3)
    np.testing.assert_allclose(jitted(batch), batch @ (weights - 1), atol=1e-3)
    del jitted
    gc.collect()
    assert not simulator.allocations


def with_scratch(x):
    """It has a constant, an intermediate array, and a reduction in two launches."""
    return (np.exp(x * kc.constant(np.float32(0.5)))[1:]).sum()


@pytest.mark.parametrize("calls_before", [1, 3])
def test_a_captured_graph_keeps_all_the_memory_that_it_uses(simulator, monkeypatch, calls_before):
    monkeypatch.setattr(cuda_launch, "_FULL_GRID", 4)
    jitted, x = kc.jit(with_scratch), simulator.to_device(random(100_000))
    for _ in range(calls_before):
        jitted(x)
    with type(simulator.streams.current)(simulator.streams) as stream:
        stream.begin_capture()
        jitted(x)
        graph = stream.end_capture()
    del jitted, x
    gc.collect()
    kept = [range(block.ctypes.data, block.ctypes.data + block.size) for block in simulator.allocations.values()]
    launched = [each.arguments for each in simulator.launches if each.stream is stream]
    addresses = {int(each) for arguments in launched for each in arguments if each.dtype == np.uint64} - {0}
    assert len(addresses) >= 5
    assert all(any(address in block for block in kept) for address in addresses)
    del graph
    assert not simulator.allocations


def test_what_a_graph_cannot_replay_is_refused_during_a_capture(simulator):
    x = simulator.to_device(X)
    with type(simulator.streams.current)(simulator.streams) as stream:
        stream.begin_capture()
        for call, advice in [
            (lambda: kc.jit(with_scratch)(x), "call the function once before the capture"),
            (lambda: kc.jit(np.negative, device="cuda")(X), "pass an array that is on the GPU"),
            (lambda: kc.jit(np.negative).submit(x), "call the function directly"),
            (lambda: kc.jit(lambda x: x @ x.T)(x), "leave the matrix product outside"),
        ]:
            with pytest.raises(kc.DeviceError, match=f"cannot be captured in a CUDA graph.*{advice}"):
                call()


@pytest.mark.gpu
def test_a_graphs_replays_touch_no_later_array(cupy_on_gpu):
    jitted, x = kc.jit(with_scratch), cupy_on_gpu.zeros(100_000, "float32")
    with cupy_on_gpu.cuda.Stream(non_blocking=True) as stream:
        cupy_on_gpu.cuda.Device().synchronize()
        jitted(x)
        stream.begin_capture()
        result = jitted(x)
        graph = stream.end_capture()
        later = [cupy_on_gpu.full(size, 7, "float32") for size in (100_000, 100_000, 100, 100, 100)]
        graph.launch(stream)
        assert float(result) == 99_999
        assert all(bool((each == 7).all()) for each in later)


@pytest.mark.gpu
def test_kernels_launch_on_the_current_stream(cupy_on_gpu):
    def increment(x):
        x += 1

    jitted, x = kc.jit(increment), cupy_on_gpu.zeros(1000, "float32")
    jitted(x)
    cupy_on_gpu.cuda.Device().synchronize()
    with cupy_on_gpu.cuda.Stream(non_blocking=True) as stream:
        # A capture takes only what is launched on its stream, and runs none of it.
        stream.begin_capture()
        jitted(x)
        graph = stream.end_capture()
        assert float(x.sum()) == 1000
        graph.launch(stream)
        assert float(x.sum()) == 2000


@pytest.mark.gpu
def test_more_than_two_billion_elements(cupy_on_gpu):
    x = cupy_on_gpu.broadcast_to(cupy_on_gpu.ones(1 << 16, "int8"), (1 << 15 | 1, 1 << 16))
    result = kc.jit(lambda x: x + 1)(x)
    assert int(result[-1].sum()) == int(result[0].sum()) == 2 << 16


@pytest.mark.gpu
def test_the_example_trains_on_a_gpu(cupy_on_gpu, folder):
    code = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__'); print(kc.stats().compiles)"
    cold, warm = (run(code, ROOT / "examples/train_mlp.py", "--gpu")[0] for _ in range(2))
    assert cold > 0
    assert warm == 0
