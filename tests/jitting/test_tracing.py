"""Arguments, results, numbers and refusals."""

import collections
import dataclasses
import math
import pickle
import re

import cupy
import numpy as np
import pytest
import scipy.special

import kernelcache as kc
from kernelcache.jitting.tracing import nodes
from kernelcache.jitting.tracing.ops import OPS
from kernelcache.jitting.tracing.tracer import FUNCTIONS
from tests.backend import random
from tests.processes import ROOT

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]

X = random(3, 4)
Pair = collections.namedtuple("Pair", "first second")


def counting(function, **options):
    traces = []

    def spy(*args, **kwargs):
        traces.append(args)
        return function(*args, **kwargs)

    spy.__wrapped__ = function
    return kc.jit(spy, **options), traces


def test_containers_in_and_out(backend):
    def nested(params, pair, rest):
        params["w"] *= 2
        return {
            "sum": params["w"] + pair.first,
            "more": [Pair(rest[0] * pair.second, None), ("text", 3, pair.second + 1)],
        }

    backend.check(nested, {"w": X, "unused": None}, Pair(X[0], 2.5), [X + 1], exact=True)


def test_a_signature_is_traced_once_however_it_is_spelled():
    jitted, traces = counting(lambda x, scale, *, shift, sign=1: sign * x * scale + shift)
    results = [jitted(X, 2.0, shift=1), jitted(scale=2.0, shift=1, x=X), jitted(np.asfortranarray(X), 2.0, shift=1)]
    jitted.compile(kc.Spec((3, 4), "float32"), 5.0, shift=0, target="sm_90")
    assert len(traces) == 1
    assert all((result == X * 2 + 1).all() for result in results)
    jitted(X[:2], 2.0, shift=1), jitted(X.astype("d"), 2.0, shift=1), jitted(X, 2, shift=1)
    assert len(traces) == 4


def test_none_strings_and_bools_are_static_by_themselves():
    def choose(x, mode, negate, bias):
        y = np.abs(x) if mode == "abs" else x
        return (-y if negate else y) + (0 if bias is None else bias)

    jitted = kc.jit(choose)
    for arguments in [("abs", True, None), ("abs", False, None), ("same", np.True_, X), ("same", False, 1.0)]:
        np.testing.assert_array_equal(jitted(X, *arguments), choose(X, *arguments))


def test_static_values_that_python_calls_equal_are_kept_apart():
    @dataclasses.dataclass
    class Config:
        scale: float

    jitted = kc.jit(lambda x, given: x * (given.scale if isinstance(given, Config) else given[0]), static="given")
    ones = np.ones(2, "int8")
    for wrap in (lambda value: (value,), lambda value: [value], Config):
        assert [jitted(ones, wrap(value)).dtype for value in (1, 1.0, True)] == ["int8", "float64", "int8"]
        assert [np.signbit(jitted(ones, given=wrap(value))[0]) for value in (0.0, -0.0)] == [False, True]


def test_static_must_name_a_parameter():
    with pytest.raises(kc.ArgumentError, match="'axes' is not one of: x, axis"):
        kc.jit(lambda x, axis: x, static=("axes",))


def test_numbers_alone_are_computed_in_python_at_each_call():
    def scaled(x, beta, t):
        correction = 1 - beta**t
        return x / correction, correction, x * np.sqrt(t), np.where(t > 2, x, 0), x * (2**-t) + t // 2 % 3

    jitted, traces = counting(scaled)
    for t in (1, 2, 1000, 0, 3, 0):
        for ours, theirs in zip(jitted(X, 0.999999, t), scaled(X, 0.999999, t)):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    # 2 ** -0 is an int where the others are floats.
    assert len(traces) == 2


def test_a_jitted_function_inside_another_is_inlined(folder, counted):
    inner = kc.jit(lambda x, n: np.exp(x) * n)
    outer = kc.jit(lambda x: inner(x + 1, 2) - inner(x, n=3))
    np.testing.assert_allclose(outer(X), np.exp(X + 1) * 2 - np.exp(X) * 3, rtol=1e-5)
    assert outer.compile(X).launch_count == counted("compiles") == 1


def test_a_constant_is_frozen_when_traced(backend):
    table = np.arange(4, dtype="float32")
    jitted = kc.jit(lambda x: (x + kc.constant(table), kc.constant(table)))
    backend.to_host(jitted(backend.put(X))[1])[...] = -1
    table += 100
    total, returned = backend.get(jitted(backend.put(X)))
    assert (total == X + np.arange(4, dtype="float32")).all()
    assert returned.tolist() == [0, 1, 2, 3]
    assert kc.constant(table) is table


def test_other_functions_agree_with_numpy(backend):
    def others(x):
        fills = (
            np.zeros_like(x),
            np.ones_like(x, dtype="int8"),
            np.full_like(x, 2.5, shape=(2, 4)),
            np.full_like(x, x[0]),
        )
        return fills, np.round(x * 4), divmod(x, 0.3), np.add(x, 1, dtype="float64"), np.astype(x, "d") / np.size(x)

    backend.check(others, X, exact=True)


def test_cupy_calls_are_intercepted():
    def with_module(xp, x):
        y = xp.where(x > 0, xp.tanh(x), xp.maximum(xp.abs(x), 0.5)) / xp.sqrt(xp.var(x, axis=1, keepdims=True))
        reductions = xp.sum(y), xp.mean(y, axis=0), xp.max(y), xp.amin(y, axis=1), xp.std(y)
        return *reductions, xp.clip(y, 0, 1), xp.transpose(y), xp.reshape(y, (4, 3)), xp.dot(y, y.T), xp.divide(y, 2, y)

    for ours, theirs in zip(kc.jit(with_module, static="xp")(cupy, X), with_module(np, X)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, strict=True)


@kc.jit
def module_level(x):
    """Its own words."""
    return x + 1


def test_it_behaves_as_a_function():
    class Model:
        scale = 3

        @kc.jit(static="self")
        def forward(self, x):
            return x * self.scale

    assert (Model().forward(X) == X * 3).all()
    assert (module_level.__name__, module_level.__doc__) == ("module_level", "Its own words.")
    assert pickle.loads(pickle.dumps(module_level)) is module_level


REFUSED = [
    (lambda x, n: np.sort(x), "numpy.sort cannot be traced; use max"),
    (lambda x, n: np.nextafter(x, 1), "ufunc nextafter.*docs/jit.md"),
    (lambda x, n: np.maximum.accumulate(x), "np.maximum.accumulate.*a Python loop"),
    (lambda x, n: np.add.reduceat(x, [0]), "reduceat.*np.add.at"),
    (lambda x, n: np.power.at(x, [0], 2), r"np.power.at.*x\[i\] = np.power"),
    (lambda x, n: x.nonzero(), r"\.nonzero.*np.where"),
    (lambda x, n: x.sum().item(), r"\.item.*outside"),
    (lambda x, n: np.linalg.inv(x), "numpy.linalg.inv.*outside"),
    (lambda x, n: np.linalg.norm(x, 2), "ord=2.*'fro'"),
    (lambda x, n: scipy.special.softmax(x), r"scipy.special.softmax.*np\.\* functions"),
    (lambda x, n: np.pad(x, 1, "mean"), "mode 'mean'; use constant"),
    (lambda x, n: np.repeat(x, n), "traced count.*static="),
    (lambda x, n: np.split(x, n), "traced positions.*static="),
    (lambda x, n: np.arange(n, like=x), "arange.*static="),
    (lambda x, n: np.concatenate([x, x.T]), "differ only along axis 0"),
    (lambda x, n: np.einsum("ij,jk", x, x), "sizes 4 and 3"),
    (lambda x, n: np.zeros((3, 4)).__setitem__(1, x[1]), "plain array.*like=x"),
    (lambda x, n: X[x.argmax(0)], "nor index one.*kc.constant"),
    (lambda x, n: x.sum(where=x > 0), "sum cannot be traced with these arguments.*where.*np.where"),
    (lambda x, n: np.exp(x, where=x > 0), "where="),
    (lambda x, n: x if x.sum() > 0 else -x, "cannot branch"),
    (lambda x, n: x if n else -x, "cannot branch.*static="),
    (lambda x, n: x * math.sqrt(n), "Python number.*static="),
    (lambda x, n: x * x.dtype.type(n), r"np.astype\(rate, x.dtype\)"),
    (lambda x, n: x * x.dtype.type(n / 2), r"np.astype\(rate, x.dtype\)"),
    (lambda x, n: x * np.dtype("int8").type(n), r"np.astype\(rate, x.dtype\)"),
    (lambda x, n: np.diagonal(x).__iadd__(1), r"a diagonal cannot be written.*x\[i, i\] \+= y"),
    (lambda x, n: np.diag(x).__itruediv__(2), "a diagonal cannot be written"),
    (lambda x, n: np.einsum("ii->i", x[:, :3]).__iadd__(1), r"x\[i, i\] \+= y"),
    (lambda x, n: x[n].__setitem__(1, 0), r"x\[i, j\] \+= y"),
    (lambda x, n: x * np.linspace(0, 1, 4), r"__array_namespace__\(\).linspace.*np.triu_indices.*kc.constant"),
    (lambda x, n: x * np.tri(3, 4), r"shape \(3, 4\) and dtype float64"),
    (lambda x, n: np.mean([x, x]), "numpy.mean .*np.stack"),
    (lambda x, n: np.sum((x, x), axis=0), "numpy.sum .*np.stack"),
    (lambda x, n: np.r_[x, x], "numpy.r_ .*np.concatenate"),
    (lambda x, n: np.c_[x, x], "numpy.c_ .*np.column_stack"),
    (lambda x, n: np.diff(x, prepend=0), "prepend.*np.concatenate"),
    (lambda x, n: np.pad(x, 1, "reflect", reflect_type="odd"), "reflect_type.*'edge'"),
    (lambda x, n: x.sum(axis=n), "static="),
    (lambda x, n: x[:n], "static="),
    (lambda x, n: x[: x.argmax()], r"slice bound.*start \+ np.arange"),
    (lambda x, n: x * {"w1": 0}.get(f"w{n}", 1), "not known until"),
    (lambda x, n: x if hasattr(x, "strides") else -x, "strides"),
    (lambda x, n: x + [1, 2, 3, 4], "a list cannot be an operand.*like=x"),
    (lambda x, n: x.sum(0, out=x * 1), "out= has shape"),
    (lambda x, n: cupy.zeros_like(x), r"write np\.\* instead"),
    (lambda x, n: x + X, "neither an argument nor a kc.constant"),
    (lambda x, n: X @ x.T, "neither an argument nor a kc.constant"),
    (lambda x, n: x + np.arange(4), "add like="),
    (lambda x, n: x[np.arange(3), x.argmax(1)], "add like="),
    (lambda x, n: np.add(x, 1, out=X), "neither an argument nor a kc.constant"),
    (lambda x, n: x[x > 0], r"x\[mask\] cannot be read.*np.where"),
    (lambda x, n: x.__setitem__(x > 0, x[0]), r"x\[mask\] = y.*np.where"),
    (lambda x, n: x[True], "a bool.*None"),
    (lambda x, n: x[n].fill(0), r"x\[i, j\] = y"),
    (lambda x, n: x[7], "out of bounds"),
    (lambda x, n: x + x.T, r"\(3, 4\) and \(4, 3\) cannot be broadcast"),
    (lambda x, n: x @ x, "do not fit a matrix product"),
    (lambda x, n: x.reshape(5), "cannot be reshaped"),
    (lambda x, n: x.sum(2), "axis 2 is out of bounds"),
    (lambda x, n: x[:0].max(), "empty axis"),
    (lambda x, n: x & x, "bitwise_and"),
    (lambda x, n: x * 1j, "complex"),
    (lambda x, n: x.astype("complex64"), "complex64 is not supported"),
    (lambda x, n: x.astype("int32").__iadd__(x), "cannot be stored in place"),
    (lambda x, n: kc.constant(X).__iadd__(x), "constant cannot be written"),
    (lambda x, n: cupy.matmul(x, x.T), "cupy|traced"),
    (lambda x, n: cupy.ElementwiseKernel("T a", "T b", "b = -a", "cupy_tanh")(x), "CuPy kernel cupy_tanh"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_refusal_names_the_cause_and_the_line(function, cause):
    with pytest.raises(kc.TraceError, match=cause) as caught:
        kc.jit(function)(X, 1)
    assert f"at {__file__}:{function.__code__.co_firstlineno}\n    (lambda x, n:" in str(caught.value)
    assert (module_level(X) == X + 1).all()


def test_an_element_stored_in_a_plain_array_gets_the_advice_that_fits():
    def fill(x):
        out = np.zeros(3)
        out[0] = x.sum()

    with pytest.raises(kc.TraceError, match="like=x") as caught:
        kc.jit(fill)(X)
    assert "math.sqrt" not in str(caught.value)


def test_a_long_loop_warns_once_with_its_line_and_a_huge_one_is_refused(monkeypatch, caplog):
    def total(x):
        result = 0
        for element in x:
            result = result + element * element
        return result

    monkeypatch.setattr(nodes, "MAX_NODES", 12_000)
    for size in (4000, 5000):
        with pytest.raises(kc.TraceError, match=r"over 12,000 operations.*jit its body"):
            kc.jit(total)(random(size))
    (warning,) = caplog.messages
    assert f"{__file__}:{total.__code__.co_firstlineno + 2} has run 2,000 times" in warning


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        (object(), "type object.*static="),
        (np.ma.array(X), "MaskedArray"),
        (X.astype(">f4"), "`x`: dtype >f4"),
        (1j, "complex"),
    ],
)
def test_an_argument_that_cannot_be_traced_is_named(argument, cause):
    with pytest.raises(kc.TraceError, match=f"(?s){cause}.*{__file__}"):
        module_level(argument)


@pytest.mark.parametrize(
    "change",
    [lambda state: state.update(t=state["t"] + 1), lambda state: state.update(u=state.pop("t"))]
    + [lambda state: state.update(empty={})],
)
@pytest.mark.parametrize("static", [(), "state"])
def test_changing_an_arguments_container_is_refused(change, static):
    with pytest.raises(kc.TraceError, match="an item of `state`"):
        kc.jit(change, static=static)({"t": 1})


def test_changing_a_static_objects_attribute_is_refused():
    class Optimizer:
        t = 0

        @kc.jit(static="self")
        def step(self, p):
            self.t += 1
            p -= 1 / self.t

    with pytest.raises(kc.TraceError, match=r"`self\.t`"):
        Optimizer().step(X.copy())


def test_type_tests_take_the_branch_that_they_would_without_jit(backend):
    def kinds(x, rate, step, dtype):
        tests = isinstance(x, np.ndarray), isinstance(rate, float), isinstance(step, float), isinstance(step, int)
        return x.astype(dtype), tests, [np.isscalar(each) for each in (x, rate, x.sum())], hasattr(rate, "shape")

    backend.check(kinds, X, 0.5, 3, np.float16, exact=True)


def test_a_traced_value_cannot_outlive_its_trace():
    kept = []
    kc.jit(kept.append)(X)
    for use in (lambda: kept[0] + 1, lambda: kept[0].sum(), lambda: kc.jit(lambda x: x + kept[0])(X)):
        with pytest.raises(kc.TraceError, match="outside the call"):
            use()


def test_the_functions_own_errors_pass_through():
    with pytest.raises(KeyError):
        kc.jit(lambda params: params["missing"])({"w": X})


def test_the_docs_list_every_function_and_ufunc():
    words = set(re.findall(r"\w+", (ROOT / "docs/jit.md").read_text()))
    functions = {name.rpartition(".")[2] for name in FUNCTIONS} - {"__getitem__", "__setitem__", "scalar"}
    assert {*functions, *(name for name in OPS if hasattr(np, name))} - words == set()


@pytest.mark.parametrize("store", ["plain[0] = x[0, 0]", "plain[:1] = [x[0, 0]]"])
def test_a_store_into_a_plain_array_is_told_from_a_call_of_float(store):
    """NumPy asks for a float in both cases, and only the running instruction shows which it is."""
    scope = {"np": np}
    exec(f"def function(x):\n    plain = np.zeros(2)\n    {store}", scope)
    with pytest.raises(kc.TraceError, match="cannot go into a plain array"):
        kc.jit(scope["function"])(X)
    with pytest.raises(kc.TraceError, match="cannot become a Python number"):
        kc.jit(lambda x: float(x[0, 0]))(X)
