"""NumPy's functions that are built from the simpler ops. Those that add a kind of kernel run on every back end."""

import sys
import threading

import numpy as np
import pytest

import kernelcache as kc
from tests.backend import Backend, random
from tests.processes import run

pytestmark = pytest.mark.usefixtures("unoptimized")

CPU = Backend(np.copy, np.asarray)
X, Y, ROW, CUBE = random(4, 6), random(4, 6, seed=1), random(6), random(3, 4, 5)


def test_joining():
    def join(x, y, row):
        plain = np.concatenate([x, y * 2]), np.concatenate((x, y[:, :2] > 0), -1), np.concatenate([x, row], None)
        stacked = np.stack([x, y], 1), np.hstack([x, y]), np.hstack([row, 2]), np.vstack([x, row]), np.append(x, row)
        return plain, stacked, np.column_stack([row, x.T]), np.concatenate(x), np.atleast_2d(row)

    CPU.check(join, X, Y, ROW, exact=True)


def test_splits_and_flips_are_views():
    def split(x):
        first, second, third = np.split(x, 3, axis=-1)
        second += 1
        np.flip(x, 0)[0] = 7
        others = np.split(x, [1, 3, 2]), np.array_split(x, 3), np.hsplit(x, 2), np.vsplit(x, 2), np.unstack(x, axis=1)
        return first, third, others, np.flip(x), np.fliplr(x), np.flipud(x)

    CPU.check(split, X, exact=True, launches=2)


def test_repeating_and_padding():
    def grow(x, n):
        repeated = x.repeat(2, 1), np.repeat(x, 3), np.repeat(x, [0, 2, 1, 3], 0), np.tile(x, 2), np.tile(x, (2, 1, 3))
        padded = np.pad(x, 2), np.pad(x, ((0, 0), (2, 3)), constant_values=n), np.pad(x, (2, 5), "reflect")
        return repeated, padded, np.pad(x, 2, constant_values=((1, 2), (3, 4))), np.roll(x, n, 1), np.roll(x, -7)

    CPU.check(grow, X, 5, exact=True)


def test_a_roll_takes_any_kind_of_shift():
    def roll(x, pair, huge, small):
        arrays = np.roll(x, pair, (0, 1)), np.roll(x, pair), np.roll(x, kc.constant(np.array([1, 0])), (0, 1))
        return arrays, [np.roll(x, by, 1) for by in (huge, small, np.array([1, 3]), [small, pair[1]], [])]

    CPU.check(roll, X, np.array([1, 2**64 - 3], "uint64"), 2**70 + 1, np.uint64(2), exact=True)
    with pytest.raises(ValueError, match="1D sequences"):
        kc.jit(np.roll)(X, np.ones((1, 2), int))


def test_each_item_of_a_list_goes_straight_to_the_target_dtype():
    def store(a, k):
        a[:2] = [k, 0.5]
        a[[3, 2]] = [2**53 + 1, 0.5]
        return np.array([[a[0], 0.5], [k, 1]], "int64", like=a)

    CPU.check(store, np.zeros(4, "int64"), 2**53 + 1, exact=True)


@pytest.mark.parametrize(
    "function",
    [lambda a, k: a.__setitem__(slice(2), [k, 1]), lambda a, k: a.__setitem__(slice(2), [300, 1])]
    + [lambda a, k: a.__setitem__([0, 1], (a[0], k)), lambda a, k: a.__setitem__(a > 0, [k])]
    + [lambda a, k: np.array([[k], [1]], dtype="u1"), lambda a, k: np.asarray(k, "u1", like=a)],
)
def test_an_item_that_does_not_fit_overflows_as_in_numpy(function):
    for each in (function, kc.jit(function)):
        with pytest.raises(OverflowError, match="300"):
            each(np.ones(3, "uint8"), 300)


def test_a_python_number_is_joined_at_the_precision_of_the_arrays():
    def join(row, small, k):
        return np.concatenate([row, 0.1, k], axis=None), np.concatenate([small, k], axis=None), np.append(row, 0.1)

    CPU.check(join, ROW, np.ones(2, "uint8"), 3, exact=True)


def test_a_difference_of_negative_order_is_a_value_error():
    with pytest.raises(ValueError, match="negative"):
        kc.jit(lambda x: np.diff(x, -1))(X)


def test_a_bfloat16_scalar_is_a_number():
    x = random(6, dtype="bfloat16")
    CPU.check(lambda x, k: (x * k, k + k, x.dtype.type(2)), x, x[0], exact=True)
    jitted = kc.jit(lambda x, k: x * k)
    assert all((jitted(x, k) == x * k).all() for k in x)
    assert len(jitted._traces) == 1


def test_triangles_and_diagonals():
    def parts(x, row, k):
        return np.tril(x), np.triu(x, k), np.tril(row, -1), np.diagonal(x, -1), np.diag(row, 2), (x > 0).trace()

    CPU.check(parts, X, ROW, 2, exact=True)


def test_a_causal_mask_is_computed_in_the_softmax(backend):
    def attend(scores):
        masked = np.where(np.tri(scores.shape[-1], dtype=bool, like=scores), scores, -np.inf)
        exps = np.exp(masked - masked.max(-1, keepdims=True))
        return exps / exps.sum(-1, keepdims=True)

    backend.check(attend, random(3, 8, 8), launches=1)


def test_taking():
    def take(x, ids):
        np.put_along_axis(x, ids[:, :1], 0, 1)
        taken = np.take(x, ids), x.take(ids, 1), np.take(x, ids * 3, 0, mode="wrap"), np.take(x, ids, 0, mode="clip")
        return taken, np.take(x, 1, 0), np.take_along_axis(x, ids, -1), np.take_along_axis(x, ids[0], None)

    CPU.check(take, X, random(4, 3, dtype="int64") % 12 - 6, exact=True)


def test_argmax_finds_the_first_extreme_or_nan(backend):
    x = random(5, 70, dtype="int8").astype("float32")
    x[1, 40:42], x[2] = np.nan, -np.inf
    backend.check(lambda x: (x.argmax(-1), np.argmin(x, 0, keepdims=True), x.argmin(keepdims=True)), x, exact=True)


@pytest.mark.parametrize("dtype", ["bool", "float16"])
def test_running_totals_have_numpys_bits(backend, dtype):
    x = random(9, 40, dtype=dtype)
    x[0, 0] = -0.0
    along, *_ = backend.check(lambda x: (np.cumsum(x * x[::-1], -1), x.cumprod(0), np.cumsum(x)), x, exact=True)
    assert (np.signbit(along) == np.signbit(np.cumsum(x * x[::-1], -1))).all()


def test_norms():
    def norms(x):
        of_rows = [np.linalg.norm(x, order, -1, keepdims=True) for order in (None, 0, 1, 3, np.inf)]
        return of_rows, [np.linalg.norm(x, order) for order in (None, "fro", 1, -np.inf)], np.linalg.norm(x > 0)

    CPU.check(norms, X)


def test_nan_to_num_and_differences():
    def clean(x, y):
        np.nan_to_num(y, copy=False, nan=2, posinf=3, neginf=-4)
        return np.nan_to_num(x), np.diff(y, 2), np.count_nonzero(x > 0, 1)

    x = np.where(X > 0, X, np.array([np.nan, np.inf, -np.inf] * 2, "float32"))
    CPU.check(clean, x, x, exact=True)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("ij,kj", [(4, 6), (5, 6)]), ("bhqd,bkhd->bqhk", [(2, 3, 4, 5), (2, 6, 3, 5)]), ("i,i", [(5,), (5,)])]
    + [("...ij, ...j -> ...i", [(2, 1, 4, 5), (3, 5)]), ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)])]
    + [("iji->j", [(3, 4, 3)]), ("ii->i", [(3, 3)]), ("ij->ji", [(3, 4)]), ("i,j->ji", [(3,), (4,)])],
)
def test_einsum(subscripts, shapes):
    CPU.check(lambda *arrays: np.einsum(subscripts, *arrays), *[random(*shape) for shape in shapes], slack=5)


def test_other_products():
    def products(x, cube, row):
        contracted = np.tensordot(x, cube, (0, 1)), np.tensordot(x, x), np.dot(x.T, cube), np.inner(x, x), np.vdot(x, x)
        return contracted, np.outer(x, row), np.subtract.outer(row, x)

    CPU.check(products, X, CUBE, ROW, slack=5)


def test_new_arrays(backend):
    def new(x, n):
        filled = np.zeros(3, like=x), np.ones((2, 3), "int8", like=x), np.full((2, 6), x[0], like=x)
        counted = np.arange(5, like=x), np.arange(9, -3, -2, "int16", like=x), np.arange(0.1, 1, 0.3, like=x)
        return filled, counted, np.eye(3, 4, n, "float32", like=x), np.tri(3, like=x), np.empty((0, 2), like=x)

    backend.check(new, X, 1, exact=True)


def test_the_array_namespace_makes_traced_arrays():
    def portable(x):
        xp = x.__array_namespace__()
        out = xp.zeros(x.shape, dtype=x.dtype, device=x.device)
        out[0, :2] = [1, out.nbytes]
        out[1:] = xp.exp2(xp.round(x[1:]))
        made = xp.full(2, 7), xp.eye(2), xp.arange(3), xp.linspace(0, 1, 4), xp.asarray([[1, 2]], dtype=xp.float32)
        return out, made, xp.concat([x, x])

    CPU.check(portable, X, exact=True)


def converts(x, rate):
    same = np.asarray(x)
    same += 1
    kinds = x.dtype.type is np.float32, np.array([1, 2]).tolist()
    scalars = np.float32(rate), np.float64(x[0, 0]), np.int8(rate * 9)
    return np.array(x) * np.float32(rate), np.asarray(x, np.float64), np.array([x[0, 0], rate]), scalars, kinds


@pytest.mark.interpreter
def test_conversions_of_traced_values_are_traced():
    CPU.check(converts, X, 0.3, exact=True)
    jitted = kc.jit(converts)
    assert [jitted(X.copy(), rate)[3][0] for rate in (0.25, 0.5, 0.75)] == [0.25, 0.5, 0.75]
    assert len(jitted._traces) == 1
    assert np is sys.modules["numpy"]


def test_other_threads_keep_numpys_own_conversions():
    seen = []

    def look():
        seen.append((np.asarray, type(np.float32(1))))

    def with_a_thread(x):
        x = np.asarray(x)
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return -x

    kc.jit(with_a_thread)(X)
    assert set(seen) == {(np.asarray, np.float32)}


@pytest.mark.interpreter
def test_only_a_call_of_a_conversion_is_traced():
    def function(x):
        return np.asarray(x) * (2 if x.dtype.type is np.float32 else abs(-3)), np.float32.__name__.upper()

    result, name = kc.jit(function)(X)
    assert (result.tolist(), name) == ((X * 2).tolist(), "FLOAT32")


@pytest.mark.interpreter
def test_a_conversion_is_refused_where_python_keeps_no_columns():
    code = """
    try:
        kc.jit(lambda x: np.asarray(x) * (2 if x.dtype.type is np.float32 else abs(-3)))(np.ones(1, "f"))
    except kc.TraceError as error:
        print(json.dumps(str(error)))
    """
    assert "like=x" in run(code, env={"PYTHONNODEBUGRANGES": 1, "PYTHONDONTWRITEBYTECODE": 1})[0]
