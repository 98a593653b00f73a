"""An index out of range raises IndexError on every device."""

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting.devices import cuda_indices
from tests.backend import random
from tests.processes import run

pytestmark = pytest.mark.usefixtures("unoptimized")

TABLE = random(11, 3)
IDS = np.array([3, -11, 10])


def read(x, i):
    return x[i]


def write(x, i):
    x[i] = x[:3] * 2


def add_in_place(x, i):
    x[i] += 1


def test_a_read_out_of_range_raises_as_in_numpy(backend):
    values, indices = backend.put([np.array([10, 20, 30]), np.array([3, 100, -100])])
    with pytest.raises(IndexError, match=r"index (3|-?100) is out of bounds for axis 0 with size 3, at test_index_err"):
        kc.jit(read)(values, indices)


@pytest.mark.parametrize(
    "function",
    [
        *(read, write, add_in_place),
        lambda x, i: np.add.at(x, i, 1),
        lambda x, i: np.take(x.T, i, axis=1),
        lambda x, i: np.take_along_axis(x, i[None], 0),
        lambda x, i: np.put_along_axis(x, i[None], 7, 0),
        lambda x, i: x[i * 1],
        lambda x, i: x[i.max()] + x[i.min()],
        lambda x, i: x[:, :0][i],
        lambda x, i: (x[i], None)[1],
    ],
)
def test_every_way_to_index_raises_before_it_writes_and_works_afterwards(backend, function):
    jitted, expected = kc.jit(function), TABLE.copy()
    table, ids = backend.put([TABLE, IDS])
    # The third round takes the hot path.
    for bad in (11, -12, 2**40):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            jitted(table, backend.put(np.array([3, bad, 10])))
        np.testing.assert_array_equal(backend.get(table), expected)
        np.testing.assert_array_equal(backend.get(jitted(table, ids)), function(expected, IDS))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_indices_of_each_width_are_read_as_numpy_reads_them(backend, dtype):
    jitted, limits = kc.jit(read), np.iinfo(dtype)
    backend.check(read, TABLE, np.array([10, -11 if limits.min else 0], dtype), exact=True)
    for bad in (limits.max, limits.min or 11):
        with pytest.raises(IndexError, match=f"index {bad} is"):
            jitted(*backend.put([TABLE, np.array([0, bad], dtype)]))


@pytest.mark.parametrize(
    "view", [lambda i: i, lambda i: i[1::2, ::-2, 1:, ::2], lambda i: i.T[1], lambda i: i[1, 2, 0, 1, ...]]
)
def test_just_the_indices_of_a_view_are_checked(backend, view, monkeypatch):
    monkeypatch.setattr(cuda_indices, "_BLOCKS", 1)
    jitted, ids = kc.jit(lambda x, i: x[view(i)]), np.full((4, 5, 3, 5), 99)
    view(ids)[...] = 1
    np.testing.assert_array_equal(backend.get(jitted(*backend.put([TABLE, ids]))), TABLE[view(ids)])
    for corner in (0, -1):
        bad = ids.copy()
        view(bad)[(corner,) * view(bad).ndim] = 12
        with pytest.raises(IndexError, match="index 12 is"):
            jitted(*backend.put([TABLE, bad]))


def test_numpy_arrays_that_are_copied_to_a_gpu_are_checked(simulator):
    with pytest.raises(IndexError, match="index 11 is"):
        kc.jit(read, device="cuda:1")(TABLE, IDS + 1)


def test_only_a_function_that_indexes_by_an_array_waits_for_the_gpu(simulator):
    table, ids = simulator.to_device(TABLE), simulator.to_device(IDS)
    kc.jit(lambda x, n: (x[n] + 1, x[[1, 2]], np.diagonal(x) + 1))(table, 2)
    assert simulator.streams.current.waited_for == 0
    kc.jit(read)(table, ids)
    assert simulator.streams.current.waited_for == 1


def test_in_a_cuda_graph_a_bad_index_fails_an_assertion(simulator):
    jitted, table = kc.jit(read), simulator.to_device(TABLE)
    with type(simulator.streams.current)(simulator.streams) as stream:
        stream.begin_capture()
        np.testing.assert_array_equal(simulator.to_host(jitted(table, simulator.to_device(IDS))), TABLE[IDS])
        # The simulator runs a captured launch at once.
        with pytest.raises(RuntimeError) as caught:
            jitted(table, simulator.to_device(IDS + 1))
    assert caught.value.status == 710


@pytest.mark.gpu
def test_a_replay_with_a_bad_index_fails_on_a_gpu(cupy_on_gpu):
    # In a process of its own, since a failed assertion ends the CUDA context.
    code = """
    import cupy
    jitted, table, ids = kc.jit(lambda x, i: x[i]), cupy.arange(3.0), cupy.asarray([2, 0])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        jitted(table, ids)
        stream.begin_capture()
        result = jitted(table, ids)
        graph = stream.end_capture()
        graph.launch(stream)
        assert result.tolist() == [2, 0]
        ids += 1
        try:
            graph.launch(stream)
            result.tolist()
        except RuntimeError as error:
            print(json.dumps(str(error)), flush=True)
    os._exit(0)
    """
    assert "assert" in run(code)[0].lower()


@pytest.mark.parametrize(
    ("function", "target", "released", "is_kept"),
    [
        (read, "sm_90", "e1db53ae7a219b7ba0a0d2fff9546b1f", False),
        (read, "x86-64", "c6084e10583c3e6182ced56a4976291c", True),
        (lambda x, i: np.diagonal(x) + 1, "sm_90", "527488c99bdae450cb10c9c97e31b3a4", True),
        (lambda x, i: x + 1, "sm_90", "55229a38c0b92013bfc2a139f03301ba", True),
    ],
)
def test_only_cuda_kernels_that_had_no_check_in_0_3_have_another_key(function, target, released, is_kept):
    (entry,) = kc.jit(function).compile(kc.Spec((11, 8), "float32"), kc.Spec((2, 5), "int64"), target=target).entries
    assert (entry.key.parts["source"] == f"xxh3:{released}") is is_kept
