"""What makes a CUDA kernel quick, as far as the compiled code and the launch show it."""

import re

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.demo_workload import adam, bias_gelu, layernorm, softmax
from kernelcache.compilers.nvrtc.cubin import resources
from kernelcache.jitting.devices import cuda_launch
from kernelcache.jitting.planning.geometry import geometry_of
from tests.backend import Backend, random
from tests.jitting.test_cuda import compiled

ROWS, ROW = kc.Spec((16384, 4096), "float32"), kc.Spec(4096, "float32")
FOUR = {bias_gelu: (ROWS, ROW), softmax: (ROWS,), layernorm: (ROWS, ROW, ROW), adam: (*[ROWS] * 4, 0.1, 1)}


def dense_ptx(function, *arguments):
    (entry,) = kc.jit(function).compile(*arguments, target="sm_90").entries
    return compiled(entry.files["kernel.cu"].decode(), output="PTX").binary.decode().rpartition(".entry")[2]


def access_bytes(ptx):
    found = re.findall(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return {int(count or 1) * int(bits) // 8 for count, bits in found}


@pytest.mark.parametrize("function", FOUR)
def test_every_load_and_store_is_16_bytes_and_reductions_shuffle(function):
    ptx = dense_ptx(function, *FOUR[function])
    assert access_bytes(ptx) == {16}
    assert ("shfl.sync" in ptx) == (function in (softmax, layernorm))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_other_dtypes_move_16_bytes_too(dtype):
    assert access_bytes(dense_ptx(lambda x, y: x * y, *[kc.Spec((64, 64), dtype)] * 2)) == {16}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_nothing_spills_and_half_of_the_threads_fit(target):
    for function, arguments in (*FOUR.items(), (lambda x: x.sum(), [ROWS]), (lambda x: x.sum(0), [ROWS])):
        (entry,) = kc.jit(function).compile(*arguments, target=target).entries
        general, dense = sorted(resources(entry.binary))
        assert general.stack_bytes == dense.stack_bytes == 0
        assert dense.registers <= 64


@pytest.mark.parametrize(
    "view, dense",
    [(np.s_[:, :], True), (np.s_[1:, 4:], True), (np.s_[::-1], True), (np.s_[:, 1:-3], False), (np.s_[:, :-1], False)],
)
def test_only_aligned_data_gets_the_wide_variant(simulator, view, dense):
    backend = Backend(simulator.to_device, simulator.to_host)
    backend.check(softmax, random(6, 64), views=lambda x: [x[view]])
    backend.check(lambda x: x[view] + 1, random(6, 64))
    backend.check(softmax, random(6, 66), views=lambda x: [x[:, :64]])
    assert [each.symbol.endswith("_dense") for each in simulator.launches] == [dense, dense, False]


@pytest.mark.parametrize(
    "shape, axis",
    [((16384, 4096), None), ((16384, 4096), 0), ((1 << 22, 8), 0), ((256, 16, 56, 56), (0, 2, 3))]
    + [((64, 1024, 1024), None), ((64, 224, 224, 64), None), ((1 << 24, 3), None)],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_whole_array_and_column_reductions_fill_the_gpu(shape, axis, weighted):
    jitted = kc.jit(lambda x, w: (x * w if weighted else x).sum(axis))
    (planned,) = jitted.compile(kc.Spec(shape, "float32"), kc.Spec(shape[-1], "float32"), target="sm_90")._plan.launches
    geometry = geometry_of(planned)
    first, second = cuda_launch.configure(
        planned.kernel, geometry, dense=cuda_launch.can_be_dense(planned.kernel, geometry)
    ).stages
    lanes = 1 << first.integers[-4]
    assert first.grid[0] * first.grid[1] >= 512
    assert second.grid[1] == 1
    assert lanes * geometry.rows >= 256


SPLITS = [((5200,), None), ((301, 5), 0)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, shape, axis",
    # Each dtype over a whole array and over columns, and the other layouts once: a case is several compiles.
    [(dtype, *layout) for dtype in ("bool", "int16", "float16", "float32", "float64") for layout in SPLITS]
    + [("float32", (2, 4801), 1), ("float16", (19, 2, 5, 48), (0, 2, 3)), ("int16", (7, 30, 11, 3), None)],
)
def test_a_split_reduction_agrees_with_numpy(backend, request, monkeypatch, dtype, shape, axis):
    def reductions(x, total):
        total += (x != 0).sum(axis)
        return x.mean(axis), x.max(axis), x.min(axis), x[..., ::-1].any(axis), x * 2

    monkeypatch.setattr(cuda_launch, "LOADS_PER_SPLIT_LANE", 1)
    monkeypatch.setattr(cuda_launch, "_FEWEST_PARTS", 2)
    x = random(*shape, dtype=dtype)
    backend.check(reductions, x, np.ones(np.sum(x, axis).shape, "int64"), slack=10)
    if "simulator" in request.node.name:
        assert any(
            each.grid[1] > 1 and "partials" in each.source for each in request.getfixturevalue("simulator").launches
        )
