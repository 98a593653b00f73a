"""A plain object can be an argument: the call does what it does in NumPy, or is refused with a way out."""

import abc
import argparse
import collections
import copy
import enum
import functools
import logging
import math
import threading
import types
from dataclasses import dataclass, field

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting import jitted as jitted_module
from kernelcache.jitting.calls import Parameters
from kernelcache.support import threads

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]

X = np.arange(6.0).reshape(2, 3)
# Enough for the last calls to take a shortcut.
HOT = 4


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Mode(enum.IntEnum):
    ADD = 0
    MULTIPLY = 1


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], jitted_module.trace_watching_state
    monkeypatch.setattr(jitted_module, "trace_watching_state", lambda *args: (made.append(1), trace(*args))[1])
    return made


def follows(function, box, *changes):
    """Checks cold and hot calls against the plain function, at first and after each change."""
    jitted = kc.jit(function)
    for change in (lambda: None, *changes):
        change()
        for _ in range(HOT):
            np.testing.assert_allclose(jitted(box, X), function(box, X), rtol=1e-14)


def sets(owner, name, value):
    return functools.partial(setattr, owner, name, value)


@dataclass
class Data:
    w: np.ndarray
    n: int = 2


@dataclass(frozen=True, slots=True)
class Frozen:
    w: np.ndarray
    n: int = 2


class Slotted:
    __slots__ = ("__hidden", "unset", "w")

    def __init__(self, w):
        self.w, self.__hidden = w, 2

    n = property(lambda self: self.__hidden)


class SlotsAndDict(Slotted, abc.ABC):
    def __init__(self, w):
        super().__init__(w)
        self.more = w


class Forwarding:
    def __init__(self, w):
        vars(self)["table"] = {"w": w, "n": 2}

    def __getattr__(self, name):
        return self.table[name]

    def __setattr__(self, name, value):
        self.table[name] = value


@pytest.mark.parametrize(
    "kind", [Data, Frozen, Slotted, SlotsAndDict, Forwarding, lambda w: types.SimpleNamespace(w=w, n=2)]
)
def test_each_kind_of_object_is_read_and_updated_in_place(kind, traces):
    @kc.jit
    def step(boxes, x):
        boxes["all"][0].w[: boxes["all"][0].n] += x

    for _ in range(HOT):
        step({"all": [box := kind(np.ones((4, 3)))]}, X)
        assert box.w.tolist() == [*(X + 1).tolist(), [1] * 3, [1] * 3]
    assert len(traces) == 1


def test_a_method_updates_self_on_every_device_and_calls_other_methods(backend):
    @dataclass
    class Linear:
        w: np.ndarray
        rate: float = 0.5

        @kc.jit
        def scaled(self, g):
            return self.rate * g

        def update(self, g):
            self.w -= self.scaled(g)

        @kc.jit
        def step(self, g):
            self.update(g)

    layer = Linear(w := backend.put(X))
    for _ in range(HOT):
        layer.step(backend.put(X))
    assert layer.w is w
    assert backend.get(w).tolist() == (-X).tolist()


def test_what_the_caller_changes_between_calls_is_noticed():
    def function(box, x):
        y = box.act(x * box.w + getattr(box, "bias", 0)).astype(box.dtype)
        y = box.np.abs(y) if box.name == "abs" else y
        return (y + 2 if box.mode is Mode.ADD else y * 2).sum(box.axis)[box.part] * len(box.flags) * box.args.n

    box = Box(w=-X, act=np.negative, dtype=np.float64, np=np, name="", mode=Mode.ADD, axis=0, part=slice(2))
    vars(box).update(flags={"a"}, args=argparse.Namespace(n=1), log=logging.getLogger("box"), lock=threading.Lock())
    changes = {"w": X[::-1], "bias": X, "act": lambda x: -x, "name": "abs", "mode": Mode.MULTIPLY, "axis": 1}
    follows(
        function,
        box,
        *[sets(box, name, value) for name, value in changes.items()],
        sets(box, "part", slice(1)),
        lambda: delattr(box, "bias"),
        lambda: box.flags.add("b"),
        sets(box.args, "n", 3),
    )


def test_a_changed_class_is_noticed():
    class Base:
        scale = 2

        def inner(self, x):
            return x * self.scale

        def __call__(self, x):
            return self.inner(x) + self.shift

        shift = property(lambda self: 1)

    class Layer(Base):
        pass

    follows(
        lambda box, x: box.layers[0](x),
        box := Box(layers=[Layer()]),
        sets(Base, "scale", 3),
        sets(Layer, "scale", 4),
        sets(Layer, "inner", lambda self, x: x * 5),
        sets(Base, "shift", property(lambda self: 6)),
        sets(Base, "__call__", lambda self, x: x * 7),
        sets(Layer, "__call__", lambda self, x: x * 8),
        sets(box.layers[0], "__class__", Base),
    )


def test_changing_numbers_stop_costing_traces_beside_those_whose_values_are_needed(traces):
    def function(box, x):
        heads = box.config["heads"]
        # An `assert` would have the state check walk all that pytest's rewriting can reach.
        if type(heads) is not int:
            raise TypeError
        y = x.reshape(box.config["heads"], -1) * box.config["rate"] / (1 - box.betas[0] ** box.t)
        return y * math.sqrt(box.scale) if box.dropout > 0 else y

    box = Box(config={"heads": 3, "rate": 1.0}, betas=(0.9, 0.99), t=1, dropout=0.1, scale=4.0)
    jitted, counts = kc.jit(function), []
    for box.t in range(1, 16):
        box.config["rate"] *= 0.9
        box.config["heads"], box.dropout = (3, 0.1) if box.t < 5 else (2, 0.0)
        np.testing.assert_allclose(jitted(box, X), function(box, X), rtol=1e-14)
        counts.append(len(traces))
    assert counts[1] == counts[3]
    assert counts[4] == counts[-1]


def or_else(function, error):
    def caught(box):
        try:
            return function(box)
        except error:
            return -1

    return caught


@pytest.mark.parametrize(
    "factor",
    [
        lambda box: 2 if type(box.n) is float else 3,
        lambda box: {int: 2, float: 3}[type(vars(box)["n"])],
        lambda box: 2 if int in map(type, [box.n]) else 3,
        lambda box: len(repr(box.n)),
        lambda box: len(f"{[box.n]}"),
        or_else(lambda box: float(box.n), Exception),
        or_else(lambda box: {1: 2, 2: 3}.get(box.n, 4), TypeError),
    ],
)
def test_a_function_that_could_tell_a_traced_number_gets_the_real_one(factor):
    box = Box(n=0.5)
    follows(lambda box, x: x * factor(box), box, *[sets(box, "n", n) for n in (1, 2, 2.25)])
    box.n = 1
    follows(lambda box, x: x * factor(box), box, sets(box, "n", 2))


def test_asking_for_the_class_and_converting_leave_a_rate_traced(traces):
    jitted, box = kc.jit(lambda box, x: np.asarray(x) * box.rate * len(type(box).__name__)), Box()
    for box.rate in 0.5, 0.25, 2.0:
        assert jitted(box, X).tolist() == (X * box.rate * 3).tolist()
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("question", "way_out"),
    [
        ("box.rates.get(id(box), 1)", "by position"),
        ("box.rates[id(box.w)]", "by position"),
        ("type(box.w) is np.ndarray", "isinstance"),
        ("box.fill is np.nan", "np.isnan"),
        ("box.axes is AXES", "compare values"),
        ("box.w is X", "compare values"),
    ],
)
def test_a_question_that_a_copy_would_answer_wrongly_is_refused(question, way_out):
    box = Box(w=X, fill=np.nan, axes=(0, 1))
    box.rates = {id(box): 2, id(box.w): 3}
    with pytest.raises(kc.TraceError, match=way_out):
        kc.jit(eval(f"lambda box: box.w * ({question})", {"np": np, "X": X, "AXES": box.axes}))(box)


@pytest.mark.parametrize("holder", [Box, dict])
def test_asking_whether_two_lists_are_one_is_refused_once_they_are(holder):
    def twice_if_one(held, x):
        first, second = (vars(held) if holder is Box else held).values()
        return x * (2 if (first is second if holder is dict else held.a is held.b) else 3)

    jitted, shared = kc.jit(twice_if_one), [X]
    for _ in range(HOT):
        assert jitted(holder(a=shared, b=[X]), X).tolist() == (X * 3).tolist()
    with pytest.raises(kc.TraceError, match="in the arguments twice"):
        jitted(holder(a=shared, b=shared), X)


@pytest.mark.parametrize("kept", ["self", "self.step"])
def test_leaving_the_copy_in_a_global_is_refused(kept):
    exec(f"def method(self):\n    global current\n    current = {kept}", scope := {})
    with pytest.raises(kc.TraceError, match="leaves a Sgd in `current`"):
        kc.jit(scope["method"])(Sgd(X))


def test_a_changing_index_still_gives_a_view():
    row, box = kc.jit(lambda box: box.w[box.at]), Box(w=np.zeros((3, 2)))
    for box.at in range(3):
        row(box)[...] = box.at + 1
    assert box.w[:, 0].tolist() == [1, 2, 3]


def test_a_changing_index_gives_a_view_beside_another_that_gathers():
    @kc.jit
    def swap(box, token):
        old = box.cache[box.at]
        box.cache[box.at] = box.words[token]
        return old + 0

    box = Box(words=np.ones((2, 2)), cache=np.zeros((3, 2)), eps=1e-5)
    assert [swap(box, 1).tolist() for box.at in range(3)] == [[1, 1]] * 3


def test_a_position_stays_traced_beside_a_float_and_an_embedding(traces):
    @kc.jit
    def decode(box, token):
        box.cache[box.at] = box.words[token] + box.eps

    box = Box(words=np.arange(60.0).reshape(30, 2), cache=np.zeros((30, 2)), eps=0.5)
    for box.at in range(30):
        decode(box, box.at)
    assert box.cache.tolist() == (box.words + 0.5).tolist()
    assert len(traces) <= 3


def test_a_position_is_traced_once_as_an_index_and_warned_of_as_a_slice_bound(traces, capsys, caplog):
    @kc.jit
    def by_index(box, x):
        box.cache[box.at + np.arange(2, like=x)] = x

    @kc.jit
    def by_slice(box, x):
        box.cache[box.at : box.at + 2] = x

    for function in by_index, by_slice:
        box = Box(cache=np.zeros((48, 3)))
        for box.at in range(0, 48, 2):
            function(box, X)
        assert box.cache.tolist() == np.tile(X, (24, 1)).tolist()
        assert function is by_slice or len(traces) == 2
    assert "`Box.at`, which keeps changing" in capsys.readouterr().err + caplog.text


def test_tied_weights_shared_objects_and_cycles():
    class Layer(Box):
        def double(self):
            self.w *= 2

    def function(model):
        model.first.callback()
        model.second.w += 1
        return model.first.w + model.second.parent.first.w + (model.first is model.second)

    def model(is_shared, is_tied):
        made = Box(first=Layer(w=X.copy()))
        made.second = made.first if is_shared else Layer(w=made.first.w if is_tied else X.copy())
        for layer in made.first, made.second:
            layer.parent, layer.callback = made, layer.double
        return made

    jitted = kc.jit(function)
    for options in [(False, False), (False, True), (True, True), (False, False)]:
        ours, theirs = model(*options), model(*options)
        for _ in range(HOT):
            assert jitted(ours).tolist() == function(theirs).tolist()
        assert ours.second.w.tolist() == theirs.second.w.tolist()


def test_a_hot_call_notices_that_two_objects_have_become_one():
    box = Box(a=Box(n=1), b=Box(n=1))
    follows(lambda box, x: x * (2 if box.a is box.b else 3), box, sets(box, "b", box.a), sets(box, "b", Box(n=1)))


def test_an_object_without_arrays_keeps_its_identity():
    fast, slow = Box(n=2), Box(n=2)
    box = Box(mode=slow, w=X)
    follows(
        lambda box, x: box.w * (box.mode.n if box.mode is fast else 5),
        box,
        sets(box, "mode", fast),
        sets(fast, "n", 3),
        sets(box, "mode", slow),
    )
    follows(lambda mode, x: x * (mode.n if mode in [fast] else 5), fast, sets(fast, "n", 4))


@pytest.mark.parametrize("way", ["is", "key", "missing key", "list"])
def test_an_object_with_arrays_that_is_also_reached_from_outside_is_refused(way):
    known = Box(w=X)
    by_object, listed = {known: 2}, [known]
    factor = {
        "is": lambda box: 2 if box is known else 1,
        "key": lambda box: by_object.get(box, 1),
        "missing key": lambda box: by_object[box],
        "list": lambda box: 2 if box in listed else 1,
    }[way]
    jitted = kc.jit(lambda box: box.w * factor(box))
    for _ in range(0 if way == "missing key" else HOT):
        assert jitted(Box(w=X)).tolist() == X.tolist()
    with pytest.raises(kc.TraceError, match="use only the argument"):
        jitted(known)


@pytest.mark.parametrize(
    ("name", "statement"),
    [
        ("self.w", "self.w = np.concatenate([self.w, self.w])"),
        ("self.at", "self.at += 1"),
        ("self.rate", "self.rate *= 0.5"),
        ("self.last", "self.last = self.w"),
        ("self.w", "del self.w"),
        ("self.parts", "self.parts.append(self.w)"),
        ("self.recent", "self.recent['a'] = self.recent.pop('a')"),
        ("self.parts[0].n", "self.parts[0].n = 3"),
    ],
)
def test_setting_an_attribute_is_refused_and_changes_nothing(name, statement):
    exec(f"def method(self):\n    self.w += 1\n    {statement}", scope := {"np": np})
    box = Box(w=X.copy(), at=0, rate=1.0, parts=[Data(X)], recent={"a": 1, "b": 2})
    before = repr(vars(box))
    with pytest.raises(kc.TraceError, match="in place") as raised:
        kc.jit(scope["method"])(box)
    assert f"`{name}`" in str(raised.value)
    assert repr(vars(box)) == before


def test_a_cached_property_must_be_filled_first():
    class Layer(Box):
        twice = functools.cached_property(lambda self: self.w * 2)

    layer, jitted = Layer(w=X), kc.jit(lambda layer: layer.twice + 1)
    with pytest.raises(kc.TraceError, match="cached_property once before the call"):
        jitted(layer)
    assert (layer.twice + 1).tolist() == jitted(layer).tolist()


def test_state_in_an_attribute_is_refused_as_any_other():
    with pytest.raises(kc.TraceError, match=r"random numbers from `box.random`"):
        kc.jit(lambda box: box.w * box.random.random())(Box(w=X, random=np.random.default_rng(0)))
    with pytest.raises(kc.TraceError, match="state is carried"):
        kc.jit(lambda box: box.w * box.queue.pop())(Box(w=X, queue=collections.deque([1, 2])))


class Finalized(Box):
    def __del__(self):
        pass


class Table(dict):
    pass


@pytest.mark.parametrize("value", [Finalized(w=X), Table(w=X), collections.UserDict(w=X), object(), threading.local()])
def test_an_object_that_is_not_plain_is_refused(value):
    with pytest.raises(kc.TraceError, match=f"type {type(value).__name__} .* plain objects"):
        kc.jit(lambda value: X)(value)


def test_an_array_that_cannot_be_reached_or_taken_is_refused():
    with pytest.raises(kc.TraceError, match="neither an argument"):
        kc.jit(lambda box, x: x + box.inner.w)(Box(inner=Finalized(w=X)), X)
    with pytest.raises(kc.TraceError, match=r"MaskedArray.*np\.asarray"):
        kc.jit(lambda box: box.w)(Box(w=np.ma.array(X)))
    with pytest.raises(kc.TraceError, match="nested too deeply"):
        kc.jit(lambda box: 1)(functools.reduce(lambda inner, _: Box(inner=inner), range(5000), None))


@dataclass
class Sgd:
    w: np.ndarray
    rate: float = 0.5
    axes: list = field(default_factory=lambda: [0])

    @kc.jit
    def step(self, g):
        self.w -= self.rate * g
        return self.w.sum(tuple(self.axes))


def test_a_hot_call_takes_the_shortcut_whatever_the_rate(monkeypatch):
    optimizer = Sgd(X.copy())
    for _ in range(HOT):
        optimizer.step(X)
    monkeypatch.setattr(Parameters, "read", None)
    assert Sgd(X.copy(), 0.25).step(X).tolist() == (0.75 * X).sum(0).tolist()


def test_compile_with_specs_and_bind():
    spec = kc.Spec(X.shape, X.dtype)
    executable, optimizer = Sgd.step.compile(Sgd(spec), spec), Sgd(X.copy(), 0.25)
    executable(optimizer, X)
    executable.bind(optimizer, X)()
    assert optimizer.w.tolist() == (0.5 * X).tolist()
    with pytest.raises(kc.ArgumentError, match="static value 0, but was given the static value 1"):
        executable(Sgd(X.copy(), axes=[1]), X)


def test_submit_takes_an_object_as_it_is_at_that_moment():
    step, optimizer, release = kc.jit(Sgd.step.__wrapped__), Sgd(X.copy()), threading.Event()
    threads.running().submit(functools.partial(release.wait, 60))
    try:
        future, before = step.submit(optimizer, X), copy.copy(optimizer)
        optimizer.w, optimizer.rate, optimizer.axes[0] = None, 9.0, 1
    finally:
        release.set()
    assert future.result(60).tolist() == (0.5 * X).sum(0).tolist() == before.w.sum(0).tolist()


@pytest.mark.slow
def test_torch_tensors_in_an_object():
    import torch

    optimizer = Sgd(torch.ones(2, 3))
    for _ in range(HOT):
        result = optimizer.step(torch.ones(2, 3))
    assert result.tolist() == [-2] * 3
    assert optimizer.w.tolist() == [[-1] * 3] * 2
    with pytest.raises(kc.TraceError, match="type Linear"):
        kc.jit(lambda layer: layer.weight)(torch.nn.Linear(2, 2))
