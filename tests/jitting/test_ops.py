"""Every row of the op table, in every dtype, on the values where implementations part ways."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import kernelcache as kc
from kernelcache.jitting.tracing.dtypes import TYPES, dtype_named, kind_of
from kernelcache.jitting.tracing.ops import OPS
from tests.backend import TOLERANCES, assert_same, random

DTYPES = list(TYPES)
UFUNCS = [ufunc for name in OPS if isinstance(ufunc := getattr(np, name, getattr(scipy.special, name, None)), np.ufunc)]
EXACT = {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "sqrt", "square", "reciprocal"}
EXACT |= {"negative", "absolute", "fabs", "sign", "floor", "ceil", "trunc", "rint", "copysign", "heaviside"}


def edges(dtype):
    dtype = dtype_named(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if kind_of(dtype) == "f":
        limits = ml_dtypes.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 7, 63.25, limits.max, np.inf]
        return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)
    limits = np.iinfo(dtype)
    wanted = (0, 1, 2, 3, 7, 8, 31, 32, 63, 64, -1, -2, -7, limits.min, limits.min + 1, limits.max - 1, limits.max)
    return np.array(sorted({value for value in wanted if limits.min <= value <= limits.max}), dtype)


def has_loop(ufunc, dtype):
    """Other dtypes reach the same code through a cast."""
    if dtype == "bfloat16":
        return has_loop(ufunc, "float16")
    return any(np.dtype(types[0]) == dtype and len(set(types[: ufunc.nin])) == 1 for types in ufunc.types)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_agrees_with_numpy_on_edge_values(backend, dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))

    def everything(a, b):
        results = {}
        for ufunc in UFUNCS:
            if has_loop(ufunc, dtype) and (ufunc.__name__, dtype) not in (("subtract", "bool"), ("negative", "bool")):
                operands = [a, b][: ufunc.nin]
                if kind_of(a.dtype) != "f" and ufunc is np.power:
                    operands[1] = np.maximum(b, 0)
                if kind_of(a.dtype) != "f" and ufunc is np.reciprocal:
                    operands[0] = a | 1
                results[ufunc.__name__] = ufunc(*operands)
        return results

    results, expected = backend.get(kc.jit(everything)(*backend.put([a, b]))), everything(a, b)
    assert len(expected) > 20
    for name, wanted in expected.items():
        got = results[name]
        if name in EXACT or kind_of(wanted.dtype) != "f":
            assert_same(got, wanted, exact=True, label=name)
            # ml_dtypes alone gives -0.0 for the sign of -0.0.
            if (name, dtype) != ("sign", "bfloat16"):
                assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all(), name
        else:
            assert got.dtype == wanted.dtype
            tiny = float(ml_dtypes.finfo(dtype).tiny)
            np.testing.assert_allclose(got.astype("d"), wanted.astype("d"), TOLERANCES[dtype], 2 * tiny, err_msg=name)


@pytest.mark.usefixtures("unoptimized")
def test_every_pair_of_dtypes_promotes_as_in_numpy(backend):
    def pairs(arrays):
        return [(a + b, a < b) for a, b in itertools.combinations(arrays, 2)]

    backend.check(pairs, [np.resize(edges(dtype), 30) for dtype in DTYPES], exact=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float32"])
@pytest.mark.usefixtures("unoptimized")
def test_python_numbers_are_weak_and_numpy_scalars_are_not(backend, dtype):
    def mixed(x, whole, fraction, strong):
        return [x + 1, 2.5 * x, x / 3, x * whole, x - fraction, x + True, x * strong, np.float64(2) * x, x**2, x**3]

    backend.check(mixed, abs(random(9, dtype=dtype)), 3, 0.1, np.int16(2))


@pytest.mark.slow
@pytest.mark.parametrize("source", DTYPES)
def test_casts_agree_with_numpy(backend, source):
    values = edges(source)
    # What a float outside an integer's range becomes is undefined in NumPy too.
    inside = values[abs(values) < 100] if kind_of(values.dtype) == "f" else values
    if source == "bfloat16":
        # NumPy wraps a negative float around an unsigned integer, and ml_dtypes stops at 0.
        inside = abs(inside)

    def casts(values, inside):
        return [(inside if dtype[0] in "iu" else values).astype(dtype) for dtype in DTYPES]

    backend.check(casts, values, inside, exact=True)


def test_float16_is_rounded_once_and_to_even(backend):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = halves[:0x7C00].astype(np.float64)
    ties = (finite + np.append(finite[1:], 65536)) / 2
    doubles = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties])
    floats = np.concatenate(
        [np.nextafter(ties.astype("f"), np.float32(way)) for way in (0, np.inf)] + [ties.astype("f")]
    )
    backend.check(lambda h, d, f: (h.astype("f"), d.astype("e"), f.astype("e")), halves, doubles, floats, exact=True)


def test_bfloat16_is_rounded_once_and_to_even(backend):
    every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    finite = every[:0x7F80].astype("d")
    above = np.append(finite[1:], 2.0**128)
    ties = (finite + above) / 2
    even = np.where(np.arange(len(ties)) % 2, above, finite)
    wanted = np.stack([finite, even, above]).astype("f")
    near = [
        np.stack([np.nextafter(each, 0), each, np.nextafter(each, np.inf)]) for each in (ties, ties.astype("float32"))
    ]
    jitted = kc.jit(lambda b, d, f: (b.astype("f"), d.astype("bfloat16"), (-d).astype(b.dtype), f.astype(b.dtype)))
    results = backend.get(jitted(*backend.put([every, *near])))
    for got, expected in zip(results, [every.astype("f"), wanted, -wanted, wanted], strict=True):
        np.testing.assert_array_equal(got.astype("f"), expected)


@pytest.mark.usefixtures("unoptimized")
def test_bfloat16_has_numpys_result_dtypes_and_wider_sums(backend):
    def mixed(x):
        return x @ x.T, np.dot(x, x.T), np.clip(x, 0, 1), x.clip(0), x * ml_dtypes.bfloat16(3), x.var(0), x.max(1)

    backend.check(mixed, random(3, 5, dtype="bfloat16"))
    # ml_dtypes adds up in bfloat16, and stalls at 256.
    total, mean = backend.get(kc.jit(lambda x: (x.sum(), x.mean()))(backend.put(np.ones(1000, "bfloat16"))))
    assert (total.dtype, float(total), float(mean)) == ("bfloat16", 1000, 1)


def test_a_cast_there_and_back_is_kept(backend):
    x = random(100) * 50
    result = backend.check(lambda x: x.astype("float16").astype("float32") + x.astype("int8"), x, exact=True)
    assert (result != x + x.astype("int8")).any()


def test_a_multiply_and_an_add_round_separately(backend):
    a, b = random(2, 1000)
    assert not backend.check(lambda a, b, c: a * b - c, a, b, a * b, exact=True).any()


@pytest.mark.parametrize("number", [-1, 3, 256, 2**70, -(2**70)])
@pytest.mark.usefixtures("unoptimized")
def test_a_python_int_compares_exactly_even_outside_the_dtype(backend, number):
    def compare(x, n):
        tests = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt)
        return [(test(x, n), test(n, x), test(x, number)) for test in tests] + [np.less(n, x), np.uint8(3) < x]

    backend.check(compare, edges("uint8"), number, exact=True)


def test_int64_and_uint64_compare_exactly(backend):
    backend.check(lambda a, b: (a < b, b <= a, a == b), edges("int64")[:, None], edges("uint64"), exact=True)


@pytest.mark.usefixtures("unoptimized")
def test_where_and_clip_take_integers_outside_the_dtype(backend):
    def limits(x, high):
        return np.where(x > 0, x, 100), np.clip(x, -1000, high), x.clip(min=2), np.clip(x, 5, 1), np.clip(x, 0.5, None)

    backend.check(limits, edges("int8"), 1000, exact=True)


def test_clip_keeps_nan(backend):
    backend.check(lambda x: (np.clip(x, -1, 1), np.clip(x, np.nan, 1), x.clip(x / 2, 3)), edges("float32"), exact=True)


@pytest.mark.parametrize("exponent", [0.5, 2, 2.0, -1, 0, 1.5, 5])
def test_a_scalar_exponent_agrees_with_numpy(backend, exponent):
    backend.check(lambda x, n: (x**n, x**exponent), edges("float32"), exponent)


def test_numbers_that_numpy_refuses_are_refused_at_any_call():
    add, power = kc.jit(lambda x, n: x + n), kc.jit(lambda x, n: x**n)
    x = np.arange(3, dtype="int8")
    assert add(x, 1).tolist() == [1, 2, 3]
    assert power(x, 2).tolist() == [0, 1, 4]
    with pytest.raises(OverflowError):
        add(x, 300)
    with pytest.raises(ValueError, match="negative integer powers"):
        power(x, -1)


def test_an_array_of_negative_exponents_rounds_toward_zero(backend):
    result = kc.jit(np.power)(*backend.put([np.array([2, 1, -1, -1]), np.array([-1, -3, -3, -2])]))
    assert backend.get(result).tolist() == [0, 1, -1, 1]


def test_any_nonzero_byte_is_true(backend):
    flags = np.array([0, 1, 2, 255], np.uint8)
    result = kc.jit(lambda x: (~x, x.sum()))(backend.to_device(flags).view(bool))
    assert [each.tolist() for each in backend.get(result)] == [[True, False, False, False], 3]
