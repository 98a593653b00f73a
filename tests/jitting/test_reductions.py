import math

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting.devices import cuda_launch
from tests.backend import Backend, random


@pytest.mark.parametrize("axis", [None, 0, 1, (0, 2), (1, 2), ()])
def test_reductions_over_any_axes(backend, axis):
    def reductions(x):
        return x.sum(axis), np.mean(x, axis, keepdims=True), x.max(axis), np.min(x, axis=axis), x.var(axis)

    backend.check(reductions, random(5, 37, 9), slack=10)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float64"])
@pytest.mark.usefixtures("unoptimized")
def test_reductions_have_numpys_dtypes(backend, dtype):
    def reductions(x):
        plain = [getattr(x, name)(-1) for name in ("sum", "prod", "mean", "max", "min", "var", "std", "any", "all")]
        return plain, x.sum(-1, dtype="float32"), x.var(-1, ddof=1), np.add.reduce(x, 1), x.max(0), x.sum(0)

    backend.check(reductions, random(6, 5, dtype=dtype), slack=10)


@pytest.mark.parametrize(
    "shape", [(3, 1), (1, 3), (300, 2), (2, 31), (3, 33), (5, 129), (2, 1500), (600, 40), (3, 700)]
)
def test_rows_and_columns_of_any_length(backend, shape):
    def both(x):
        return x - x.max(1, keepdims=True), x.sum(1), x.sum(0), x.min(0), x.sum()

    backend.check(both, random(*shape, dtype="int32"), exact=True)


def test_nan_and_infinity_pass_through(backend):
    x = random(5, 70, dtype="float64")
    x[0, 69], x[1, 0], x[2, 5:7], x[3] = np.nan, np.inf, (np.inf, -np.inf), -np.inf
    backend.check(lambda x: (x.max(1), x.min(1), x.sum(1), x.sum(0), x.max(0), x.max()), x)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 0)])
@pytest.mark.usefixtures("unoptimized")
def test_sums_over_nothing(backend, shape):
    backend.check(lambda x: (x.sum(0), x.sum(1), x.sum(), x.mean(1), x.prod(0), x - x.sum(1)[:, None]), random(*shape))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_sums_are_as_accurate_as_numpys(backend, monkeypatch, dtype):
    # Few blocks give each thread a long run, as a far larger array would.
    monkeypatch.setattr(cuda_launch, "_FULL_GRID", 2)
    x = np.full((2, 1_000_000), 0.1, dtype)
    x[1] += abs(random(1_000_000))
    exact = np.array([math.fsum(row) for row in x.astype("float64")])
    numpys = abs(x.sum(1) - exact) + np.spacing(exact.astype(dtype))
    sums = kc.jit(lambda x, columns: (x.sum(1), columns.sum(0)))(*backend.put([x, np.ascontiguousarray(x.T)]))
    for ours in backend.get(sums):
        assert (abs(ours - exact) <= numpys).all()


def test_variance_survives_a_large_mean(backend):
    backend.check(lambda x: x.var(-1), random(4, 500) + 1000, slack=30)


PRODUCTS = [((4, 5), (5, 3)), ((5,), (5,)), ((2, 1, 4, 5), (3, 5, 2)), ((2, 4, 5), (5, 3))]
RARER_PRODUCTS = [((5,), (5, 3)), ((4, 5), (5,)), ((4, 5), (2, 5, 3)), ((5,), (2, 5, 3)), ((1, 5), (5, 1))]
RARER_PRODUCTS += [((4, 0), (0, 3)), ((0, 5), (5, 3))]


@pytest.mark.parametrize(
    ("left", "right", "dtypes"),
    [(*shapes, (dtype, dtype)) for shapes in PRODUCTS + RARER_PRODUCTS for dtype in ("float32", "int8")]
    + [(*shapes, dtypes) for shapes in PRODUCTS for dtypes in [("float16", "float16"), ("int8", "float64")]],
)
@pytest.mark.usefixtures("unoptimized")
def test_matrix_products(backend, left, right, dtypes):
    backend.check(lambda a, b: a @ b, random(*left, dtype=dtypes[0]), random(*right, dtype=dtypes[1], seed=1), slack=5)


def test_a_product_of_bools_is_any_of_and(backend):
    backend.check(lambda a: a @ a.T, random(6, 3, dtype="bool"), exact=True)


def test_transposed_operands_go_to_the_library_as_they_are(backend):
    backend.check(lambda a, b: np.dot(a.T, b.T), random(5, 4), random(3, 5), launches=1)


def test_strided_operands_are_copied_by_our_own_kernel(backend):
    backend.check(lambda a, b: a @ b, random(4, 10), random(5, 3), views=lambda a, b: (a[:, ::2], b), launches=2)


def test_the_cpu_multiplies_strided_stacks_where_they_lie():
    def attend(x):
        keys = x[..., 3:].swapaxes(-1, -2)
        scores = x[..., :3] @ keys
        x *= 2
        return scores, scores.swapaxes(-1, -2) @ x[..., :3], x[:, ::-1] @ x.swapaxes(-1, -2)

    x = random(2, 5, 6)
    Backend(np.copy, np.asarray).check(attend, x, slack=5)
    executable = kc.jit(attend).compile(x)
    executable(x)
    (runner,) = map(executable._runners.get, executable._runners)
    assert len(runner.steps) <= executable.launch_count - 3


@pytest.mark.parametrize(
    "values", [np.arange(400.0), np.array([100, 0.01] * 64, "f"), np.array([1e20, 1e-20] * 2, "f")]
)
def test_a_product_overflows_only_where_numpys_does(backend, values):
    backend.check(lambda x, columns: (x.prod(), columns.prod(0)), values, np.stack([values] * 2, 1), exact=True)
