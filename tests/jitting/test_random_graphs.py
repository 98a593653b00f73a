"""Random programs of views, indexing, updates in place, ops, reductions and other functions must do what NumPy does.

Every statement that later ones build on is exact in any order of evaluation, so no tolerance can hide a
fault. Those that round differently are only ever results.
"""

import re
import warnings

import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import kernelcache as kc
from kernelcache.jitting.tracing.dtypes import TYPES
from tests.backend import assert_same, random

DTYPES = ["float32", "float32", *TYPES]
ARGUMENTS = ["{a}", "{a}", "{a}.T", "{a}[::-1]", "{a}[..., ::2]", "{a}[1:]", "{a}[:-1]", "{a}[0, ...]"]
VALUES = [
    *(f"{{a}} {operator} {{b}}" for operator in ("+", "-", "*", "/", "//", "%", "<", "==", ">=", "&", "^")),
    *("{a} * {number}", "{number} - {a}", "{a} + n", "{a} * (1 - f**2)", "{a} > {number}", "-{a}", "abs({a})"),
    *("np.sqrt({a})", "{a} ** 2", "np.floor({a})", "np.isnan({a})", "np.logical_or({a}, {b})", "{a}.copy()"),
    *("np.maximum({a}, {b}) + 0", "np.where({a} > 0, {b}, {c})", "np.where({a}, {b}, {number})"),
    *("np.clip({a}, 0, {number}) + 0", "small({a}).astype('{dtype}')", "np.ones_like({a})"),
    *("{a}.max({axes}) + 0", "{a}.min({axes}) + 0", "small({a}).sum({axes})", "small({a}).mean({axes})"),
    *("{a} - {a}.max(-1, keepdims=True)", "{a} * small({b}).sum(-1)[..., None]", "{a}.any({axes})"),
    *("small({a}) @ small({b})", "small({a}) @ small({a}).T"),
    *("{a}.T", "{a}[{index}]", "{a}[{index}]", "{a}[:, None]", "{a}.reshape({shape})", "{a}.ravel()"),
]
GATHERS = [
    *("{a}[ids({b}, len({a}))]", "{a}[..., ids({b}, {a}.shape[-1])]", "{a}[[0, -1, 0]]", "{a}[1:, [-1]]"),
    *("{a}[ids({b}, len({a})), ..., ids({c}, {a}.shape[-1])]", "np.take({a}, ids({b}, {a}.size))"),
    *("np.take_along_axis({a}, ids({b}, {a}.shape[-1]), -1)", "np.take({a}, ids({b}, 9), {axis}, mode='wrap')"),
]
FUNCTIONS = [
    *("np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}], -1)", "np.hstack([{a}, {b}])"),
    *("np.vstack([{a}, {b}])", "np.split({a}, [1], -1)[1]", "np.repeat({a}, 2, {axis})", "np.tile({a}, (2, 1))"),
    *("np.flip({a}, {axis})", "np.pad({a}, (1, 2), constant_values=n)", "np.outer({a}, {b})", "np.tril({a}, n - 2)"),
    *("np.triu({a})", "np.subtract.outer({a}, {b})", "np.argmax({a}, {axes})", "np.argmin({a}, {axes})"),
    *("np.cumsum({a}, {axis})", "np.nan_to_num(wide({a}))", "np.linalg.norm(small({a}) * 1.0, 1, -1)"),
    *("np.einsum('...i,...i', small({a}), small({b}))", "np.einsum('ij,kj->ki', small({a}), small({b}))"),
    *("np.tensordot(small({a}), small({b}), (-1, -1))", "np.roll({a}, n, {axis})"),
    *("np.zeros({a}.shape, '{dtype}', like={a})", "np.ones(3, like={a})", "np.full({a}.shape, f, like={a})"),
    *("np.empty((0, 2), like={a})", "np.arange({a}.shape[-1], like={a})", "np.eye({a}.shape[-1], like={a})"),
    *("np.tri(len({a}), dtype='{dtype}', like={a})", "{a}.__array_namespace__().arange(1, 7, 2)"),
]
SCATTERS = [
    *("{a}[ids({b}, len({a}))] = small({c})", "{a}[..., ids({a}, {a}.shape[-1])] = small({b})", "{a}[{b} > 0] = 2"),
    *("{a}[ids({b}, len({a}))] += {number}", "{a}[ids({b}, len({a}))] *= {c}", "{a}[..., {b} > 0] = n"),
    *("{a}[...] = small({a}); np.add.at({a}, ids({b}, len({a})), 1)", "np.maximum.at({a}, ids({b}, len({a})), 3)"),
]
UPDATES = [
    *("{a} += {b}", "{a} *= {number}", "{a} -= {a}.T", "{a}[{index}] += {number}", "{a}[{index}] = small({b})"),
    *("{a}[...] = small({b})", "{a}[1:] = {a}[:-1]", "{a} -= {a}.min({axes}) + 0", "np.add({b}, {c}, out={a})"),
]
INEXACT = [
    *(
        "np.tanh({a})",
        "np.exp(np.clip({a}, -3, 3))",
        "wide(np.tanh({a})).sum({axes})",
        "wide(np.tanh({a})).var({axes})",
    ),
    *("np.tanh({a}) - wide(np.tanh({a})).mean({axes})", "np.linalg.norm(np.tanh({a}), {axes})"),
]
# Of a result that has an element for each pair of its operands' elements.
LARGEST = 20_000
INDICES = [":", "1:", ":-1", "::2", "::-1", "0", "-1", "None", "...", "2:2"]


def small(array):
    """Whole numbers from 0 to 4, whose sums are exact and which fit every dtype."""
    return wide(np.where(array > 0, np.floor(np.minimum(array, 4)), False))


def wide(array):
    """NumPy adds bfloat16 up in bfloat16, and does not take it for a float in `nan_to_num`."""
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def ids(array, size):
    """Indices of either sign into an axis of that size."""
    return (small(array).astype("int32") * 3 - 5) % (2 * size) - size


HELPERS = {"np": np, "small": small, "wide": wide, "ids": ids}


@st.composite
def programs(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    sizes = [pick([2, 3, 3, 4, 5, 1, 37, 0]) for _ in range(draw(st.integers(1, 3)))]
    shapes = [sizes, sizes, sizes[-1:], [*sizes[:-1], 1], sizes[::-1], []]
    count = draw(st.integers(1, 3))
    bases = [random(*(pick(shapes) if at else sizes), dtype=pick(DTYPES), seed=at) for at in range(count)]
    scope = HELPERS | {"n": 3, "f": 0.25} | {f"b{at}": base.copy() for at, base in enumerate(bases)}
    names, lines = [], []

    def attempt(template, scope):
        """Fills the template in, and keeps it if NumPy accepts it."""
        a, b, c = (pick(names[::-1]) for _ in range(3))
        if re.search(r"outer|ids\(|dot|->", template) and np.size(scope[a]) * np.size(scope[b]) > LARGEST:
            return False
        rank = np.ndim(scope[a])
        axis = pick([-1, None, *range(rank), *[(0, -1)] * (rank > 1)]) if rank else None
        line = template.format(
            **{"a": a, "b": b, "c": c, "number": pick([2, 0.5, 3, 1.0]), "dtype": pick(DTYPES)},
            axes=f"axis={axis}, keepdims={pick([True, False])}",
            axis=axis if type(axis) is not tuple else 0,
            index=", ".join(pick(INDICES) for _ in range(draw(st.integers(1, 2)))),
            shape=pick([-1, (-1, 1), np.shape(scope[a])[::-1], (-1, *np.shape(scope[a])[-1:])]),
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, scope)
        except (TypeError, ValueError, IndexError, ZeroDivisionError):
            return False
        lines.append(line)
        return True

    arguments = []
    for at in range(draw(st.integers(count, 3))):
        base = f"b{at if at < count else pick(range(count))}"
        arguments.append(pick(ARGUMENTS if scope[base].ndim and scope[base].size else ["{a}"]).format(a=base))
        scope[f"x{at}"] = eval(arguments[-1], scope)
        names.append(f"x{at}")
    parameters = ", ".join(names)
    for _ in range(draw(st.integers(3, 14))):
        if draw(st.integers(0, 3)) == 3:
            attempt(pick(pick([UPDATES, SCATTERS])), scope)
        elif attempt(f"v{len(names)} = " + pick(pick([VALUES, VALUES, FUNCTIONS, FUNCTIONS, GATHERS])), scope):
            names.append(f"v{len(names)}")
    results = ", ".join(sorted({names[-1], pick(names), pick(names[::-1])}))
    inexact = "rounded" if attempt("rounded = " + pick(INEXACT), scope) else "0"
    body = "".join(f"    {line}\n" for line in lines)
    return bases, arguments, f"def program({parameters}, n, f):\n{body}    return [{results}], {inexact}\n"


@pytest.mark.slow
# A program is some ten compiles.
@settings(max_examples=settings().max_examples * 3 // 5)
@given(programs())
def test_a_random_program_agrees_with_numpy(backend, program):
    bases, arguments, source = program
    note(source)
    scope = dict(HELPERS)
    exec(source, scope)

    def call(function, arrays):
        given = {f"b{at}": array for at, array in enumerate(arrays)}
        with warnings.catch_warnings(action="ignore"):
            return function(*[eval(text, given) for text in arguments], 3, 0.25)

    ours, theirs = backend.put(bases), [base.copy() for base in bases]
    expected, expected_rounded = call(scope["program"], theirs)
    try:
        results, rounded = backend.get(call(kc.jit(scope["program"]), ours))
    except kc.TraceError as error:
        assume("may or may not copy" not in str(error))
        raise
    for got, wanted in zip([*results, *backend.get(ours)], [*expected, *theirs], strict=True):
        assert_same(got, wanted, exact=True)
    # NumPy adds float16 up in float16, which overflows or stalls on a long axis.
    if np.result_type(expected_rounded) != np.float16 or max(base.size for base in bases) < 500:
        assert_same(rounded, expected_rounded, exact=False, slack=50 if np.result_type(rounded) != np.float16 else 10)
