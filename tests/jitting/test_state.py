"""A function whose later calls would differ from its trace is refused, and one that only saves values is not."""

import collections
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest

import kernelcache as kc
from tests import backend

X = backend.random(3, 4)
total = 0


class Model:
    steps = 0

    def __init__(self):
        self.total, self.last, self.mask, self.t = 0, None, None, 0
        self.seen, self.moments, self.count = [], {"m": 0}, np.zeros(1)

    def add(self, x):
        self.total = self.total + x
        return self.total

    def difference(self, x):
        before, self.last = self.last, x
        return x if before is None else x - before

    def remember(self, x):
        self.seen.append(x * 2)
        return sum(self.seen)

    def momentum(self, x):
        self.moments["m"] = 0.9 * self.moments["m"] + x
        return x - self.moments["m"]

    def decay(self, x):
        return x / self.next_step()

    def next_step(self):
        self.t += 1
        return self.t

    def on_the_class(self, x):
        Model.steps += 1
        return x[: Model.steps]

    def in_an_array(self, x):
        self.count += 1
        return x * kc.constant(self.count)

    def forward(self, x):
        self.x, self.shape = x, (*x.shape,)
        return x * x

    def step(self, x):
        return self.forward(x).sum() * self.x.reshape(self.shape)

    def masked(self, x):
        if self.mask is None:
            self.mask = kc.constant(np.float32([1, 0, 1, 0]))
        return x * self.mask


@pytest.mark.parametrize(
    ("method", "name"),
    [("add", "self.total"), ("difference", "self.last"), ("remember", "self.seen"), ("momentum", "self.moments['m']")]
    + [("decay", "self.t"), ("on_the_class", "Model.steps"), ("in_an_array", "self.count")],
)
def test_state_in_an_object_is_refused_and_left_as_it_was(method, name):
    model = Model()
    with pytest.raises(kc.TraceError, match=f"(?s)state is carried from call to call.*at {__file__}") as caught:
        kc.jit(getattr(model, method))(X)
    assert f"`{name}`" in str(caught.value)
    left = model.total, model.last, model.seen, model.moments, model.t, Model.steps
    assert left == (0, None, [], {"m": 0}, 0, 0)


def test_state_is_found_wherever_it_is_kept():
    class Slotted:
        __slots__ = ("t",)

        def __call__(self, x):
            self.t += 1
            return x * self.t

    def in_a_global(x):
        global total
        total = total + x
        return total

    def in_a_cell(x, rate):
        nonlocal elapsed
        elapsed += rate
        return x * elapsed

    def in_a_default(x, window=collections.deque(maxlen=2)):  # noqa: B006
        window.append(x)
        return window[0]

    def by_a_computed_name(x):
        setattr(hidden, "".join("sum"), vars(hidden).get("sum", 0) + x)
        return x

    def returned(x, options):
        options.calls += 1
        return x, options.calls

    elapsed, ticks, hidden, slotted = 0.0, itertools.count(), threading.local(), Slotted()
    slotted.t = 0
    options, model = types.SimpleNamespace(calls=0), Model()
    for call in (
        lambda: kc.jit(in_a_global)(X),
        lambda: kc.jit(in_a_cell)(X, 0.5),
        lambda: kc.jit(in_a_default)(X),
        lambda: kc.jit(by_a_computed_name)(X),
        lambda: kc.jit(functools.partial(returned, options=options))(X),
        lambda: kc.jit(slotted)(X),
        lambda: kc.jit(lambda x: x * next(ticks))(X),
        lambda: kc.jit(lambda x: kc.jit(Model.add)(model, x) + 1).compile(X),
        lambda: kc.jit(Model.add, static="self")(model, X),
    ):
        with pytest.raises(kc.TraceError, match="state is carried from call to call"):
            call()
    assert (total, elapsed, slotted.t, options.calls, model.total) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize("method", ["step", "masked"])
def test_a_value_that_is_saved_for_the_same_call_or_frozen_is_no_state(method):
    model = Model()
    jitted = kc.jit(getattr(model, method))
    for x in (X, X + 1, X[:2], X[:2] + 1):
        np.testing.assert_allclose(jitted(x), getattr(Model(), method)(x), rtol=1e-6)


def test_a_static_object_may_save_a_value_too():
    model, jitted = Model(), kc.jit(Model.step, static="self")
    for x in (X, X + 1, X.astype("float64")):
        np.testing.assert_allclose(jitted(model, x), Model().step(x), rtol=1e-6)


def test_side_effects_happen_once(capsys):
    def counted(x):
        nonlocal count
        count += 1
        shapes.append(x.shape)
        return x * np.nan

    count, shapes = 0, []
    kc.jit(counted)(X)
    kc.jit(lambda x: print("traced") or np.exp(x).T[1:].sum(0) @ x.T[0])(X)
    assert (count, shapes, capsys.readouterr().out) == (1, [(3, 4)], "traced\n")


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (np.random.rand(*x.shape) > 0.1),
        lambda x: x + GENERATOR.normal(size=x.shape),
        lambda x: np.where(np.random.default_rng().random(x.shape) > 0.1, x, 0),
        lambda x: x * kc.constant(np.random.rand(*x.shape) > 0.5),
        lambda x: x + kc.constant(np.random.default_rng().random(4)),
        lambda x, draw=np.random.randn: x * draw(),
        lambda x: x if random.random() < 0.7 else -x,
    ],
)
def test_random_draws_must_be_passed_in(function):
    random.seed(0), np.random.seed(0)
    with pytest.raises(kc.TraceError, match=f"(?s)random draws outside it, and pass them in.*at {__file__}") as caught:
        kc.jit(function)(X)
    assert "kc.constant" not in str(caught.value).partition("\n")[0]


def test_draws_that_are_the_same_at_every_call_are_taken():
    def projected(x, training):
        mask = np.random.rand(4) if training else 1
        return x * mask + kc.constant(np.random.default_rng(3).random(4))

    np.testing.assert_array_equal(kc.jit(projected)(X, False), projected(X, False))
