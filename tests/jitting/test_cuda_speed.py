"""What makes a CUDA kernel quick, as far as the compiled code and the launch show it."""

import math
import re

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.commands.demo_workload import adam, bias_gelu, layernorm, softmax
from kernelcache.compilers.nvrtc.cubin import resources
from kernelcache.jitting.codegen.passes import schedule_of
from kernelcache.jitting.devices import cuda_launch
from kernelcache.jitting.planning.geometry import geometry_of
from kernelcache.jitting.planning.plan import make_plan
from kernelcache.jitting.tracing.trace import trace
from kernelcache.jitting.tracing.trees import Static
from tests.backend import Backend, random
from tests.jitting.cuda_tools import compiled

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
def test_nothing_spills_and_a_thread_takes_few_registers(target):
    for function, arguments in (*FOUR.items(), (lambda x: x.sum(), [ROWS]), (lambda x: x.sum(0), [ROWS])):
        (entry,) = kc.jit(function).compile(*arguments, target=target).entries
        for variant in resources(entry.binary):
            assert variant.stack_bytes == 0
            assert variant.registers <= (88 if variant.function.endswith("_dense") else 128), variant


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
    lanes = 1 << first.integers[-5]
    assert first.grid[0] * first.grid[1] >= 512
    assert second.grid[1] == 1
    assert lanes * geometry.rows >= 256


def normalised(x, gain, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5) * gain


def log_softmax(x, gain, axes):
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def unit(x, gain, axes):
    return x / np.sqrt((x * x).sum(axes, keepdims=True))


def statistics(x, gain, axes):
    return x.std(axes, keepdims=True), (x * gain).max(axes), x.sum(axes, keepdims=True)


SHAPES = [
    *[((32, 56, 56, 64), axes) for axes in [(1, 2, 3), (0, 1, 2), (1, 2), -1]],
    *[((32, 64, 56, 56), axes) for axes in [(0, 2, 3), (2, 3), 1]],
    *[(shape, -1) for shape in [(8, 131072), (64, 50257), (300, 32000), (16384, 4096), (1 << 20, 7), (1 << 26,)]],
    *[((1 << 26,), None), ((4096, 4096), None), ((16384, 768), 0), ((1 << 22, 3), 0), ((8, 16, 512, 512), -1)],
]


@pytest.mark.parametrize("function", [normalised, log_softmax, unit, statistics])
def test_common_reductions_and_normalisations_fill_the_grid(function):
    for shape, axes in SHAPES:
        arguments = kc.Spec(shape, "float32"), kc.Spec(shape[-1], "float32"), Static(axes)
        for launch in make_plan(trace(function, arguments, {}, "xga").graph, [None, None]).launches:
            kernel, geometry = launch.kernel, geometry_of(launch)
            if math.prod(launch.sizes) < math.prod(shape):
                continue
            stages = cuda_launch.configure(kernel, geometry, dense=cuda_launch.can_be_dense(kernel, geometry)).stages
            # A last stage may only store each row's result.
            for grid, _ in stages[: len(schedule_of(kernel).passes)]:
                assert math.prod(grid) >= 256, (shape, axes, kernel.ops)


@pytest.mark.parametrize(
    ("shape", "axes", "variant"),
    [((3, 5, 6, 8), (1, 2, 3), "_held_dense"), ((3, 5, 6, 7), (1, 2, 3), "_held"), ((2, 9, 30, 33), (1, 2, 3), "")]
    + [((2, 8192), -1, "_held_dense"), ((2, 4095), -1, "_held"), ((2, 4097), -1, ""), ((2, 8201), -1, "")],
)
def test_held_and_split_rows_agree_with_numpy(backend, request, shape, axes, variant):
    def in_place(x, gain, running):
        mean = x.mean(axes, keepdims=True)
        x[...] = normalised(x, gain, axes) + running
        running += mean

    x = random(*shape) + 3
    backend.check(in_place, x, random(shape[-1]), x.max(axes, keepdims=True), slack=3, launches=1)
    if "simulator" in request.node.name:
        launches = request.getfixturevalue("simulator").launches
        assert ("_held" in launches[0].symbol) == bool(variant)
        assert launches[0].symbol.endswith(variant)
        assert len(launches) == (4 if x.size > 16_400 else 1)


def test_a_row_that_fits_in_registers_is_read_once_and_each_exp_is_taken_once():
    ptx = dense_ptx(softmax, ROWS)
    assert "_held_dense(" in ptx
    # Every loop over the row is unrolled, so these are the counts for a thread's 32 elements.
    assert len(re.findall(r"ld\.global", ptx)) == len(re.findall(r"st\.global", ptx)) == 32 // 4
    assert ptx.count("ex2.approx") == 32
    assert ".local" not in ptx


def test_a_float32_layernorm_needs_no_float64_for_its_elements():
    (entry,) = kc.jit(layernorm).compile(*FOUR[layernorm], target="sm_86").entries
    for ptx in compiled(entry.files["kernel.cu"].decode(), output="PTX").binary.decode().split(".entry")[1:]:
        # For each of three means: a conversion of its count, and a division in case that is no float32.
        assert len(re.findall(r"^\s*(?:cvt|div|setp)\S*f64", ptx, re.MULTILINE)) <= 12
        assert not re.search(r"(add|mul|fma)\S*\.f64", ptx)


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

    monkeypatch.setattr(cuda_launch, "LOADS_WORTH_SPLITTING", 2)
    x = random(*shape, dtype=dtype)
    backend.check(reductions, x, np.ones(np.sum(x, axis).shape, "int64"), slack=10)
    if "simulator" in request.node.name:
        assert any(
            each.grid[1] > 1 and "partials" in each.source for each in request.getfixturevalue("simulator").launches
        )
