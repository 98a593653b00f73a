"""Futures, streams, a chosen device, and compiling side by side."""

import itertools
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.compilers.job import Job
from kernelcache.support import threads
from tests.backend import random
from tests.jitting.cuda_tools import keep_busy
from tests.processes import run

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]

X = random(3, 4)


def test_compile_async_returns_before_the_compile_is_done():
    go = threading.Event()
    future = kc.jit(lambda x: go.wait(60) and x + 1).compile_async(kc.Spec((3, 4), "float32"), target="sm_90")
    assert type(future) is Future
    assert not future.done()
    go.set()
    assert future.result().target == "sm_90"
    assert isinstance(kc.jit(np.sort).compile_async(X).exception(), kc.TraceError)


def test_submitted_calls_run_in_order_and_can_be_cancelled(backend):
    def update(state, factor):
        state["x"] *= factor
        state["x"] += 1

    go, step, x = threading.Event(), kc.jit(update), backend.put(np.zeros(3))
    threads.running().submit(go.wait, 60)
    state = {"x": x}
    futures = [step.submit(state, factor) for factor in (2, 3, 1000, 5)]
    state.clear()
    assert futures[2].cancel()
    assert not any(future.running() for future in futures)
    go.set()
    assert futures[3].result() is None
    assert backend.get(x).tolist() == [21, 21, 21]


def test_a_gpu_call_runs_on_the_submitters_stream_and_waits_for_it(simulator):
    with type(simulator.streams.current)(simulator.streams) as stream:
        result = kc.jit(np.negative).submit(simulator.to_device(X, 1)).result()
    assert (simulator.launches[-1].stream, stream.waited_for, result.device.id) == (stream, 1, 1)


def test_a_call_submitted_to_one_gpu_leaves_the_others_alone(simulator, monkeypatch):
    # A new worker, whose current device is 0, as that of every new thread is.
    monkeypatch.delitem(threads._pools, "run", raising=False)
    kc.jit(np.negative).submit(simulator.to_device(X, 1)).result()
    kc.jit(lambda x: x * kc.constant(X), device="cuda:2").submit(X).result()
    assert simulator.contexts == {1, 2}


def test_a_submitted_call_follows_the_work_on_a_per_thread_default_stream(simulator):
    with type(simulator.streams.current)(simulator.streams, ptr=2) as callers:
        kc.jit(np.negative).submit(simulator.to_device(X)).result()
    used = simulator.launches[-1].stream
    assert (used.ptr, used.ordered_after, used.waited_for) == (1, [callers], 1)


def test_a_host_array_may_be_refilled_as_soon_as_the_call_returns(simulator):
    batch = X.copy()
    kc.jit(np.negative, device="cuda")(batch)
    batch[...] = 0
    (read_later,) = simulator.copied_later
    assert (read_later == X).all()


@pytest.mark.parametrize("ahead", [0, 3])
def test_a_stream_is_lazy_ordered_and_bounded(ahead):
    taken = []
    batches = (taken.append(n) or (np.full(2 + n % 3, n), 10) for n in itertools.count())
    results = kc.jit(lambda x, scale: x * scale).stream(batches, ahead=ahead)
    assert taken == []
    for n in range(20):
        assert next(results)[0] == 10 * n
        assert len(taken) == n + 1 + ahead
    results.close()


def test_a_stream_gives_what_came_before_a_failure():
    def failing():
        yield from (X, X)
        raise OSError("the loader failed")

    for batches, error in ((failing(), OSError), ([X, X, object()], kc.TraceError), ([X, X, X > 0], kc.TraceError)):
        results = []
        with pytest.raises(error):
            results.extend(kc.jit(lambda x: -x).stream(batches))
        assert len(results) == 2


def test_a_forked_child_can_submit():
    code = """
    jitted = kc.jit(np.negative)
    jitted.submit(np.ones(2)).result(), jitted.compile_async(np.ones(2)).result()
    if (child := os.fork()) == 0:
        jitted.compile_async(np.ones(2)).result(60)
        os._exit(int(jitted.submit(np.ones(2)).result(60).sum()) + 2)
    print(os.waitpid(child, 0)[1])
    """
    assert run(code)[0] == 0


def test_a_chosen_device_gets_copies_of_host_arrays(simulator):
    jitted = kc.jit(lambda x, w, s: (x.T.reshape(-1) * s, w + kc.constant(np.float32(1))), device=" CUDA:2")
    host, scale = X.copy(), np.array(2, "float32")
    arguments = host[:, ::2], simulator.to_device(X, 2), scale
    executable = jitted.compile(*arguments)
    bound = executable.bind(*arguments)
    for call in (lambda: jitted(*arguments), bound, lambda: jitted.submit(*arguments).result()):
        host += 1
        flat, shifted = call()
        assert (simulator.to_host(flat) == host[:, ::2].T.reshape(-1) * 2).all()
        assert shifted.device.id == 2
    assert executable.target == "sm_80"
    assert simulator.current == [0]


def test_what_a_chosen_device_cannot_do_is_refused(simulator):
    with pytest.raises(kc.ArgumentError, match="`x` is changed in place, which would change only its copy"):
        kc.jit(lambda x: x.fill(0), device="cuda")(X)
    for device in ("cuda:1", "cpu"):
        with pytest.raises(kc.TraceError, match="mixed devices"):
            kc.jit(np.negative, device=device)(simulator.to_device(X))
    with pytest.raises(kc.DeviceError, match="no cuda:7; this process sees 3"):
        kc.jit(np.negative, device="cuda:7")(X)
    with pytest.raises(kc.ArgumentError, match="'tpu' is not a device"):
        kc.jit(np.negative, device="tpu")


def test_a_function_with_a_device_compiles_for_a_named_target_without_it():
    assert kc.jit(np.negative, device="cuda:63").compile(X, target="sm_80").target == "sm_80"


def test_the_kernels_of_one_function_compile_side_by_side(folder, monkeypatch):
    both, real = threading.Barrier(2, timeout=60), Job.build
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    monkeypatch.setattr(Job, "build", lambda *arguments: (both.wait(), real(*arguments))[1])
    executable = kc.jit(lambda x: np.exp(np.tanh(x) @ x.T)).compile(X)
    assert [entry.key.parts["graph"][:8] for entry in executable.entries] == ["v0 = tan", "v0 = exp"]


@pytest.mark.gpu
def test_host_inputs_and_futures_on_a_gpu(cupy_on_gpu):
    last = cupy_on_gpu.cuda.runtime.getDeviceCount() - 1
    jitted, x = kc.jit(lambda x, s: x * s, device=f"cuda:{last}"), random(2000, 4000)
    with cupy_on_gpu.cuda.Device(last), cupy_on_gpu.cuda.Stream(non_blocking=True) as stream:
        result = jitted.submit(x[:, ::2], np.array(2, "float32")).result()
        assert stream.done
        assert result.device.id == last
        assert (result.get() == x[:, ::2] * 2).all()


@pytest.mark.gpu
def test_a_pinned_buffer_is_read_at_the_call_on_a_gpu(cupy_on_gpu):
    import cupyx

    jitted, batch = kc.jit(np.negative, device="cuda"), cupyx.zeros_pinned(1 << 20, "float32")
    jitted(batch)
    keep_busy(cupy_on_gpu)
    results = [batch.fill(n) or jitted(batch) for n in range(3)]
    assert [float(result[-1]) for result in results] == [0, -1, -2]


@pytest.mark.gpu
def test_submit_makes_no_context_on_another_gpu(cupy_on_gpu):
    if cupy_on_gpu.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("it needs two GPUs")
    code = """
    import ctypes
    kc.jit(np.negative, device="cuda:1").submit(np.ones(3)).result()
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    print(active.value)
    """
    assert run(code)[0] == 0


@pytest.mark.gpu
def test_submit_follows_a_per_thread_default_stream_on_a_gpu(cupy_on_gpu):
    code = """
    import cupy
    from tests.jitting.cuda_tools import keep_busy
    jitted, x = kc.jit(np.negative), cupy.zeros(1000)
    x.fill(0), jitted.submit(x).result()
    keep_busy(cupy)
    x.fill(1)
    print(float(jitted.submit(x).result().sum()))
    """
    assert run(code, env={"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": 1})[0] == -1000
