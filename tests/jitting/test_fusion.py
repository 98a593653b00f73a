import gc

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.commands.demo_workload import adam, bias_gelu, layernorm, softmax
from kernelcache.jitting.planning.fusion import MAX_TASKS
from kernelcache.jitting.planning.plan import make_plan
from kernelcache.jitting.tracing.trace import trace
from tests.backend import random

pytestmark = pytest.mark.usefixtures("unoptimized")

X, Y, ROW = random(6, 70), random(6, 70, seed=1), random(70)


def residual_rmsnorm(x, residual, weight):
    h = x + residual
    return h * (np.mean(h**2, axis=-1, keepdims=True) + 1e-6) ** -0.5 * weight, h


def functional_adam(p, g, m, v, rate, t):
    m = 0.9 * m + (1 - 0.9) * g
    v = 0.999 * v + (1 - 0.999) * g**2
    return p - rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v


def indexed_log_softmax(x):
    shifted = x - np.max(x, axis=1)[:, None]
    return shifted - np.log(np.exp(shifted).sum(axis=1)).reshape(-1, 1)


def layernorm_with_statistics(x, gain):
    mean, std = x.mean(-1, keepdims=True), x.std(-1, keepdims=True)
    return (x - mean) / std * (1 + gain), mean, std


def group_norm(x):
    groups = x.reshape(len(x), 7, -1)
    return (groups - groups.mean(-1, keepdims=True)).reshape(x.shape)


ONE_LAUNCH = [
    (bias_gelu, X, ROW),
    (softmax, X),
    (softmax, random(2, 3, 5, 33)),
    (softmax, random(50)),
    (softmax, random(1, 50)),
    (layernorm, X, ROW, ROW * 2),
    (layernorm, X.astype("float16"), ROW.astype("float16"), ROW.astype("float16")),
    (residual_rmsnorm, X, Y, ROW),
    (adam, X, Y, X * 0.1, Y * Y, 1e-3, 7),
    (functional_adam, X, Y, X * 0.1, Y * Y, 1e-3, 7),
    (indexed_log_softmax, X),
    (layernorm_with_statistics, X, ROW),
    (group_norm, X),
    (lambda x: ((x + 1) * 3, x * 2), X),
    (lambda x, y: (x * 2).T + y.T, X, Y),
    (lambda x, y: ((x - y) ** 2).mean(), X, Y),
    (lambda x, row: row - 0.1 * (x * x).sum(0), X, ROW),
]


@pytest.mark.parametrize("case", ONE_LAUNCH, ids=lambda case: case[0].__name__)
def test_one_launch(backend, case):
    backend.check(*case, launches=1, slack=5)


def test_a_matrix_product_stands_between_fused_kernels(backend):
    backend.check(lambda x, w: softmax(np.tanh(x * 2) @ w + 1), X, random(70, 9), launches=3, slack=5)


def test_a_reduction_that_is_not_over_rows_ends_its_kernel(backend):
    backend.check(lambda x: x - x.mean(0), X, launches=2)
    backend.check(lambda x: x - x.mean(), X, launches=2)


def test_a_costly_small_operand_is_not_computed_again_for_each_row(backend):
    backend.check(lambda x, row: np.exp(row) * x, X, ROW, launches=2)


def test_what_is_not_used_is_not_computed():
    def wasteful(x):
        np.exp(x @ x.T).sum()
        return -x

    assert kc.jit(wasteful).compile(X).fusions == (("negative",),)


def test_a_chain_too_long_for_one_kernel_is_split_without_recursion():
    def chain(x):
        for _ in range(1500):
            x = x * 0.5 + 1
        return x

    executable = kc.jit(chain).compile(ROW)
    np.testing.assert_array_equal(executable(ROW), chain(ROW))
    assert executable.launch_count == -(-3000 // MAX_TASKS)


def test_planning_keeps_few_objects_for_the_garbage_collector_to_scan():
    def chain(x):
        for _ in range(1000):
            x = np.tanh(x * x) + x
        return x

    def collections():
        return sum(generation["collections"] for generation in gc.get_stats())

    graph = trace(chain, (ROW,), {}, "x").graph
    before = collections()
    make_plan(graph, [None])
    # A collection starts whenever the live containers have grown by the threshold.
    objects = (collections() - before) * gc.get_threshold()[0]
    assert objects / len(graph.nodes) < 16


def test_a_kernel_stays_within_cudas_parameter_space(backend):
    backend.check(
        lambda arrays: sum(arrays), [random(2, 3, 2, seed=seed) for seed in range(130)], exact=True, launches=2
    )
