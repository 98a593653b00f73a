"""Random programs of views, updates in place, elementwise ops and reductions must do what NumPy does.

Every statement that later ones build on is exact in any order of evaluation, so no tolerance can hide a
fault. Those that round differently are only ever results.
"""

import warnings

import numpy as np
import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st

import kernelcache as kc
from tests.backend import assert_same, random

DTYPES = ["float32", "float32", "float64", "float16", "int8", "int32", "int64", "uint8", "uint64", "bool"]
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
UPDATES = [
    *("{a} += {b}", "{a} *= {number}", "{a} -= {a}.T", "{a}[{index}] += {number}", "{a}[{index}] = small({b})"),
    *("{a}[...] = small({b})", "{a}[1:] = {a}[:-1]", "{a} -= {a}.min({axes}) + 0", "np.add({b}, {c}, out={a})"),
]
INEXACT = [
    *("np.tanh({a})", "np.exp(np.clip({a}, -3, 3))", "np.tanh({a}).sum({axes})", "np.tanh({a}).var({axes})"),
    "np.tanh({a}) - np.tanh({a}).mean({axes})",
]
INDICES = [":", "1:", ":-1", "::2", "::-1", "0", "-1", "None", "...", "2:2"]


def small(array):
    """Whole numbers from 0 to 4, whose sums are exact and which fit every dtype."""
    return np.where(array > 0, np.floor(np.minimum(array, 4)), False)


@st.composite
def programs(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    sizes = [pick([2, 3, 3, 4, 5, 1, 37, 0]) for _ in range(draw(st.integers(1, 3)))]
    shapes = [sizes, sizes, sizes[-1:], [*sizes[:-1], 1], sizes[::-1], []]
    count = draw(st.integers(1, 3))
    bases = [random(*(pick(shapes) if at else sizes), dtype=pick(DTYPES), seed=at) for at in range(count)]
    scope = {"np": np, "small": small, "n": 3, "f": 0.25} | {f"b{at}": base.copy() for at, base in enumerate(bases)}
    names, lines = [], []

    def attempt(template, scope):
        """Fills the template in, and keeps it if NumPy accepts it."""
        a, b, c = (pick(names[::-1]) for _ in range(3))
        rank = np.ndim(scope[a])
        axis = pick([-1, None, *range(rank), *[(0, -1)] * (rank > 1)]) if rank else None
        line = template.format(
            **{"a": a, "b": b, "c": c, "number": pick([2, 0.5, 3, 1.0]), "dtype": pick(DTYPES)},
            axes=f"axis={axis}, keepdims={pick([True, False])}",
            index=", ".join(pick(INDICES) for _ in range(draw(st.integers(1, 2)))),
            shape=pick([-1, (-1, 1), np.shape(scope[a])[::-1], (-1, *np.shape(scope[a])[-1:])]),
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, scope)
        except (TypeError, ValueError, IndexError):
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
            attempt(pick(UPDATES), scope)
        elif attempt(f"v{len(names)} = " + pick(VALUES), scope):
            names.append(f"v{len(names)}")
    results = ", ".join(sorted({names[-1], pick(names), pick(names[::-1])}))
    inexact = "rounded" if attempt("rounded = " + pick(INEXACT), scope) else "0"
    body = "".join(f"    {line}\n" for line in lines)
    return bases, arguments, f"def program({parameters}, n, f):\n{body}    return [{results}], {inexact}\n"


@pytest.mark.slow
@given(programs())
def test_a_random_program_agrees_with_numpy(backend, program):
    bases, arguments, source = program
    note(source)
    scope = {"np": np, "small": small}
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
