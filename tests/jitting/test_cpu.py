"""The CPU back end's own math functions and threads."""

import math
import re
import shutil
import subprocess

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.commands.demo_workload import adam, bias_gelu, layernorm, softmax
from kernelcache.compilers.cc.levels import CPU_OPTIONS, host_runs, host_target
from kernelcache.jitting.codegen import c_call
from tests.backend import Backend, leaves, random
from tests.processes import ROOT, require, run
from tools.math_errors import BOUNDS, worst_error

CPU = Backend(np.copy, np.asarray)


@pytest.mark.parametrize("target", list(filter(host_runs, CPU_OPTIONS)))
@pytest.mark.parametrize("name, dtype", BOUNDS)
def test_math_functions_keep_their_stated_bounds_over_the_whole_range(name, dtype, target):
    assert 0.5 < worst_error(name, dtype, 8191, target) <= BOUNDS[name, dtype]
    assert re.search(rf"`{name}`.*{dtype}.* \| {BOUNDS[name, dtype]:g} \|", (ROOT / "docs/jit.md").read_text())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_values_stay_exact(dtype):
    """Each function is called alone, as above, so that it needs no other kernel."""
    exact_at = {np.exp: [0, -1000], np.tanh: [0, 1000, -1000], np.log: [1], np.expm1: [-0.0, -1000]}
    for function, values in (exact_at | {np.sin: [-0.0], np.cos: [0], np.log1p: [-0.0]}).items():
        CPU.check(function, np.tile(np.array(values, dtype), 9), exact=True)
    CPU.check(np.power, *(np.tile(np.array(each, dtype), 9) for each in ([1, 1000], [1000, 0])), exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_that_the_dtype_can_hold_is_exact(dtype):
    most = 2 ** np.finfo(dtype).nmant
    cases = [(base, n, base**n) for base in range(-3000, 3000) for n in range(53) if abs(base) ** n < most]
    cases += [(base * base, 0.5, base) for base in range(2000)]
    cases += [(2, n, 2.0**n) for n in range(np.finfo(dtype).minexp - np.finfo(dtype).nmant, np.finfo(dtype).maxexp)]
    bases, exponents, powers = np.array(cases, dtype).T.copy()
    assert np.array_equal(kc.jit(np.power)(bases, exponents), powers)


def own_math(x, y):
    return np.sin(x), np.cos(x), np.log1p(x), np.expm1(x), x**y, x**1.7, np.tanh(y).sum(-1)


def with_large_angles(dtype):
    x, y = abs(random(3, 211, dtype=dtype)), random(3, 211, dtype=dtype, seed=1)
    x[:, ::37] *= 1e12
    return x, y


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_result_depends_on_the_width_of_the_vectors(dtype, monkeypatch):
    x, y = with_large_angles(dtype)
    results = [kc.jit(own_math)(x, y), kc.jit(own_math)(np.asfortranarray(x), np.asfortranarray(y))]
    monkeypatch.setattr(c_call, "HAS_AVX512", False)
    results.append(kc.jit(own_math)(x, y))
    for widest, strided, narrower in zip(*results):
        assert widest.tobytes() == strided.tobytes() == narrower.tobytes()


def test_gcc_calls_sin_cos_and_pow_a_vector_at_a_time(tmp_path):
    require(shutil.which("objdump"), "binutils is not installed")
    if host_target() != "x86-64-v3":
        pytest.skip("only this level has vector variants")
    (entry,) = kc.jit(lambda x: np.sin(x) * np.cos(x) * x**1.7).compile(random(9)).entries
    entry.write_to(tmp_path / "kernel.so")
    code = subprocess.run(["objdump", "-d", tmp_path / "kernel.so"], capture_output=True, text=True, check=True).stdout
    called = set(re.findall(r"call .*<_ZGV([de])N\d+v+_kc_(\w+)>", code))
    assert called == {(abi, name) for abi in "de" for name in ("sinf", "cosf", "powf")}
    for abi, name in called:
        body = re.search(rf"<_ZGV{abi}N\d+v+_kc_{name}>:\n(.*?)\n\n", code, re.DOTALL)[1]
        assert re.search(rf"vfmadd\w+ps .*%{'y' if abi == 'd' else 'z'}mm", body)


def test_clang_compiles_the_same_source(monkeypatch):
    require(shutil.which("clang"), "clang is not installed")
    monkeypatch.setenv("CC", "clang")
    with np.errstate(all="ignore"):
        CPU.check(own_math, *with_large_angles("float32"), slack=20)


def in_place_softmax(x, scale):
    exps = np.exp(x - x.max(-1, keepdims=True))
    x[...] = exps / exps.sum(-1, keepdims=True)
    scale[...] = np.tanh(exps) / np.tanh(exps).sum(-1, keepdims=True)


def two_levels(x):
    exps = np.exp(x)
    logs = np.log(exps / exps.sum(-1, keepdims=True))
    return exps * logs.max(-1, keepdims=True), logs - logs.min(-1, keepdims=True), exps > 1, exps


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_costly_value_waits_only_in_an_array_that_nothing_reads(dtype):
    x = random(5, 70, dtype=dtype)
    CPU.check(in_place_softmax, x, x + 1, slack=3)
    CPU.check(in_place_softmax, x, views=lambda x: (x, x), slack=3)
    CPU.check(two_levels, x, slack=3)
    source = kc.jit(softmax).compile(x).entries[0].files["kernel.c"].partition(b"kc_body_wide")[0]
    assert source.count(f"= kc_exp_{dtype}(".encode()) + source.count(f"half(kc_exp_{dtype}(".encode()) == 1


CASES = {
    "rows": lambda x: (softmax(x), layernorm(x, x[0, 0], x[1, 1]), bias_gelu(x, x[0, 0])),
    "columns": lambda x: (x.sum(0), x.max(1), x.var((0, 1)), x.sum()),
    "whole": lambda x: (x.astype("d").mean(), (y := x * 2), y.max(), (x > 0).sum(), (x > 9).any(), x[::2, 1:].sum()),
    "flat": lambda x: (x.ravel().argmax(), softmax(x.ravel()), x.ravel()[:1].sum(), x[:0].sum(), x.ravel().cumsum()),
    "strided": lambda x: (x[::-1, 1:, ::3] * 2, x.T + 1, x[:2].sum(-1), x.ravel()[5:] - 1),
    "in place": lambda x: adam(x[0], x[1], x[2], np.abs(x[2]), 0.1, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_no_result_depends_on_the_number_of_threads(case, monkeypatch):
    monkeypatch.setattr(c_call, "WORK_PER_THREAD", 50)
    results = []
    for threads in ("1", "3", " 100,2 "):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append([leaf.tobytes() for _, leaf in leaves(CPU.check(CASES[case], random(3, 29, 203), slack=20))])
    assert results[0] == results[1] == results[2]


def test_a_sum_in_parts_keeps_its_compensation_and_a_maximum_its_nan(monkeypatch):
    monkeypatch.setattr(c_call, "WORK_PER_THREAD", 50)
    x = np.full(100_003, 0.1)
    assert kc.jit(np.sum)(x) == pytest.approx(math.fsum(x), rel=3e-16, abs=0)
    x[70_000] = np.nan
    assert np.isnan(kc.jit(np.max)(x))


WATCHED = """
jitted, x = kc.jit(lambda x: np.tanh(x).mean()), np.full(1 << 22, 0.5, "float32")

def most_threads():
    before, seen = len(os.listdir("/proc/self/task")), set()
    caller = threading.Thread(target=lambda: [jitted(x) for _ in range(100)])
    caller.start()
    while caller.is_alive():
        seen.add(len(os.listdir("/proc/self/task")) - before)
    return max(seen)

jitted(x)
print(json.dumps(most_threads() > 1), flush=True)
threading.Thread(target=lambda: [jitted(x) for _ in range(100)]).start()
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not np.allclose(jitted(x), np.tanh(0.5)))
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("threads", [1, 8])
def test_threads_follow_omp_num_threads_and_survive_a_fork_in_mid_call(threads):
    assert run(WATCHED, env={"OMP_NUM_THREADS": threads})[0] == (threads > 1)
