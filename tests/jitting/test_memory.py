"""Views, updates in place, and arguments that share memory."""

import numpy as np
import pytest

import kernelcache as kc
from tests.backend import random


@pytest.mark.usefixtures("unoptimized")
def test_views_of_arguments_and_results(backend):
    def views(x):
        y = x * 2
        return [
            *(x.T + 1, y.transpose(1, 2, 0), np.swapaxes(y, 0, 1) - 1, np.moveaxis(x, 0, -1) * 3, x.mT.copy()),
            *(x[1], y[:, -1] + 1, x[..., None, 1:4:2] * 2, y[::-1, None, :2] + x[0, 0], x[0, 1, 2], y[5:]),
            *(y.reshape(6, -1) + 1, x.T.reshape(-1), x[:, 1:].ravel(), y.flatten(), x.reshape((2, 3, 2, 2)).sum(2)),
            *(np.expand_dims(y, (0, 2)).squeeze(), np.broadcast_to(x[0], (5, 3, 4)) + 1, [row.sum() for row in x]),
        ]

    backend.check(views, random(2, 3, 4))


@pytest.mark.parametrize("cut", [np.s_[::2, ::3], np.s_[::-1, ::-1], np.s_[1:, 2:], np.s_[3], np.s_[:, 4], np.s_[2:2]])
def test_strided_arguments(backend, cut):
    def update(x, y):
        x += y
        return x.sum(-1), x.reshape(-1) * 2

    backend.check(update, random(6, 9), random(9, 6), views=lambda x, y: (x[cut], y.T[cut]))


def test_strides_need_no_kernel_of_their_own(folder, counted):
    double, x = kc.jit(lambda x: x * 2 - x.max(-1)[:, None]), random(8, 8)
    for view in (x, x.T, x[::-1], np.broadcast_to(x[0], (8, 8)), random(16, 16)[::2, ::2]):
        np.testing.assert_array_equal(double(view), view * 2 - view.max(-1)[:, None])
    assert counted("compiles") == 1


@pytest.mark.usefixtures("unoptimized")
def test_zero_dimensional_arrays_and_scalars(backend):
    def update(step, x):
        before = x[0]
        total = same = x.sum()
        total += 1
        x += step
        step += 1
        step[...] *= 2
        return before, total, same, step * 2, step.sum(), step[None]

    backend.check(update, np.array(3, "float32"), random(4))


def test_results_are_numpys_kind_of_object():
    def results(x):
        x += 1
        return x, x.sum(), x[0, ...], x.T

    x = random(3)
    same, scalar, zero_d, view = kc.jit(results)(x)
    assert same is x
    assert type(scalar) is np.float32
    assert type(zero_d) is np.ndarray
    assert np.shares_memory(view, x)


def test_updates_through_views(backend):
    def update(p, g):
        p[0] -= g[0]
        p[:, 1:] *= 2
        p.T[2] = 7
        p.reshape(-1)[::5] += 1
        p[1:] = p[:-1]
        y = g * 2
        column = y[:, 0]
        y[1] = p[2]
        y += y.T
        np.multiply(g, 3, out=g)
        g[0].fill(0.5)
        return column, y, g.sum(0, out=p[3])

    backend.check(update, random(4, 4), random(4, 4, seed=1), slack=5)


def test_a_value_taken_before_an_update_keeps_the_old_contents(backend):
    def swap(a, b):
        old = a + 0
        a[...] = b
        b[...] = old

    backend.check(swap, random(5), random(5, seed=1), exact=True, launches=1)


def test_a_row_result_can_be_updated_in_the_same_launch(backend):
    def center(x, running):
        x -= x.max(-1, keepdims=True) + running
        running += 1

    backend.check(center, random(7, 300), random(7, 1), exact=True, launches=1)


@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x), lambda x: (x, x.T), lambda x: (x[1:], x[:-1]), lambda x: (x[:-1], x[1:]), lambda x: (x, x[0])]
    + [lambda x: (x, x[::-1]), lambda x: (x[::2], x[1::2]), lambda x: (x[:20], x[20:]), lambda x: (x, x.view("int32"))],
)
def test_arguments_that_share_memory(backend, views):
    def update(a, b):
        before = b * 2
        a -= b
        after = b * 2
        a *= 3
        b[...] = b // 2
        return before, after, a + 1

    backend.check(update, random(40, 40), views=views, exact=True)


def test_one_executable_notices_when_its_arguments_begin_to_overlap():
    def update(a, b):
        a += 1
        return b * 1

    jitted, x = kc.jit(update), np.zeros(8)
    assert jitted(x[:4], x[4:]).tolist() == [0, 0, 0, 0]
    assert jitted(x[:4], x[2:6]).tolist() == [2, 2, 0, 0]
    assert jitted(x[4:], x[:4]).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("views", [lambda x: (x,), lambda x: (x.T,), lambda x: (x[:, ::2],), lambda x: (x[:, :3],)])
@pytest.mark.usefixtures("unoptimized")
def test_a_reshape_shares_memory_exactly_when_numpys_does(backend, views):
    def update(x):
        flat, raveled = x.reshape(-1), x.ravel()
        flat += 1
        raveled *= 2
        return flat, raveled

    backend.check(update, random(4, 4), views=views, exact=True)


def test_a_reshape_that_numpy_may_or_may_not_copy_is_refused_only_when_it_matters():
    def update(x, use_both):
        y = x.T * 2
        flat = y.reshape(-1)
        flat += 1
        return y if use_both else flat

    x = random(3, 4)
    np.testing.assert_array_equal(kc.jit(update)(x, False), update(x, False))
    with pytest.raises(kc.TraceError, match=r"(?s)may or may not copy.*flat = y\.reshape"):
        kc.jit(update)(x, True)


def test_arrays_that_cannot_be_written_are_refused_before_anything_changes():
    def update(a, b):
        a += 1
        b += 1

    first, frozen = np.zeros(4), np.zeros(4)
    frozen.flags.writeable = False
    with pytest.raises(kc.ArgumentError, match="`b` is changed in place, but is read-only"):
        kc.jit(update)(first, frozen)
    with pytest.raises(kc.ArgumentError, match="share memory"):
        kc.jit(update)(first, np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,)))
    assert not first.any()


@pytest.mark.parametrize("array", [np.zeros(17, "uint8")[1:].view("float32"), np.zeros(4, "f4,u1")["f0"]])
def test_misaligned_arrays_are_refused(array):
    with pytest.raises(kc.ArgumentError, match="`x` is not aligned"):
        kc.jit(lambda x: x + 1)(array)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda x: x[:, 0, 0].ravel(),
        lambda x: x[:, :, :2].reshape(6, 2).T,
        lambda x: x.T.reshape(-1),
        lambda x: x.ravel(),
    ],
)
@pytest.mark.usefixtures("unoptimized")
def test_a_returned_reshape_shares_memory_exactly_when_numpys_does(reshape):
    x = random(2, 3, 4)
    assert np.shares_memory(kc.jit(reshape)(x), x) == np.shares_memory(reshape(x), x)


@pytest.mark.usefixtures("unoptimized")
def test_what_numpy_makes_an_array_of_can_be_changed_in_place(backend):
    def update(x):
        boxed, copied, in_c_order = x.max()[...], np.copy(x.min()), x.T.copy()
        view, same = boxed.reshape(1), copied
        boxed *= 2
        copied += 1
        in_c_order.reshape(-1)[1] = 0
        return view, same, in_c_order

    backend.check(update, random(3, 4), exact=True)
