"""A function that changes what it reads outside itself is refused, however it gets there."""

import array
import collections
import contextvars
import copy
import functools
import importlib
import io
import itertools
import logging
import operator
import os
import queue
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import kernelcache as kc
from tests import backend

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]

X = backend.random(3, 4)
CARRIED = "state is carried from call to call"
GET_T = operator.attrgetter("t")
total = 0


class Model:
    steps = 0

    def __init__(self):
        self.total, self.last, self.t = 0, None, 0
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

    def warm_up(self, x):
        self.t += 1
        return x * 0 if self.t > 3 else x * 2

    def decay(self, x):
        return x / self.next_step()

    def next_step(self):
        self.t += 1
        return self.t

    def on_the_class(self, x):
        type(self).steps += 1
        return x[: Model.steps]

    def in_an_array(self, x):
        self.count += 1
        return x * kc.constant(self.count)


@pytest.mark.parametrize(
    ("method", "name"),
    [("add", "self.total"), ("difference", "self.last"), ("remember", "self.seen"), ("momentum", "self.moments['m']")]
    + [("warm_up", "self.t"), ("decay", "self.t"), ("on_the_class", "Model.steps"), ("in_an_array", "self.count")],
)
def test_state_in_an_object_is_refused_at_every_call_and_left_as_it_was(method, name):
    model = Model()
    jitted = kc.jit(getattr(model, method))
    for _ in range(2):
        with pytest.raises(kc.TraceError, match=f"(?s){CARRIED}.*pass the state as an argument.*at {__file__}") as it:
            jitted(X)
        assert f"`{name}`" in str(it.value)
    left = model.total, model.last, model.seen, model.moments, model.t, Model.steps
    assert left == (0, None, [], {"m": 0}, 0, 0)


def test_a_count_that_is_passed_in_gives_the_plain_functions_values():
    @kc.jit
    def step(x, t):
        t += 1
        return np.where(t > 3, x * 0, x * 2)

    t, model = np.zeros((), int), Model()
    ours = [step(np.ones(1), t)[0] for _ in range(6)]
    assert ours == [model.warm_up(1) for _ in range(6)] == [2, 2, 2, 0, 0, 0]


class Slotted:
    __slots__ = ("t",)

    def __init__(self):
        self.t = 0

    def __call__(self):
        self.t += 1
        return self.t


class Ticking(Model):
    @property
    def tick(self):
        return super().next_step()

    def __getitem__(self, _):
        return self.tick

    def __setattr__(self, name, value):
        self.__dict__[name] = value


def counting():
    count = 0

    def inner():
        nonlocal count
        count += 1
        return count

    return inner


def generating():
    yield from range(100)


def in_a_global():
    global total
    total += 1
    return total


def in_globals():
    globals()["total"] = globals()["total"] + 1


def in_a_default(seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


def on_a_function():
    on_a_function.calls = getattr(on_a_function, "calls", 0) + 1


def in_the_environment():
    os.environ["STEP_OF_A_TEST"] = os.environ.get("STEP_OF_A_TEST", "") + "x"


def on_a_library():
    np.step_of_a_test = getattr(np, "step_of_a_test", 0) + 1


def bump(holder):
    holder.t = getattr(holder, "t", 0) + 1


def bump_item(holder, key=0):
    holder[key] = holder[key] + 1


def shift(array):
    array[1:] = 7


def once(holder):
    if "done" not in holder:
        holder["done"] = True


def by_import():
    import state_of_a_test

    state_of_a_test.t += 1


def by_import_from():
    from state_of_a_test import items

    items.pop()


def by_matching(holder):
    match holder:
        case Model(t=t):
            holder.t = t + 1


def on(make, use):
    """Returns a maker of a function that uses one object from outside."""
    return lambda: functools.partial(use, make())


WAYS = {
    "a closure": counting,
    "a global": lambda: in_a_global,
    "globals()": lambda: in_globals,
    "a default": lambda: in_a_default,
    "a function's attribute": lambda: on_a_function,
    "os.environ": lambda: in_the_environment,
    "a library's attribute": lambda: on_a_library,
    "a slot": Slotted,
    "a property": on(Ticking, lambda it: it.tick),
    "an operator": on(Ticking, lambda it: it[0]),
    "a namespace": on(types.SimpleNamespace, bump),
    "a thread's own": on(threading.local, bump),
    "a class": on(lambda: type("Config", (), {}), bump),
    "a computed name": on(Model, lambda it: setattr(it, "T".lower(), getattr(it, "T".lower()) + 1)),
    "vars": on(Model, lambda it: vars(it).update(t=vars(it)["t"] + 1)),
    "attrgetter": on(Model, lambda it: setattr(it, "t", operator.attrgetter("t")(it) + 1)),
    "an attrgetter from outside": on(lambda: (Model(), GET_T), lambda it: setattr(it[0], "t", it[1](it[0]) + 1)),
    "a format string": on(Model, lambda it: setattr(it, "t", "{0.t}0".format(it))),  # noqa: UP030, UP032
    "locals": on(list, lambda it: locals()["it"].append(len(locals()["it"]))),
    "a logger's attribute": on(lambda: logging.Logger("of a test"), bump),
    "an array that is written first": on(lambda: np.arange(3), lambda it: shift(it) or it[0]),
    "__getattribute__": on(Model, lambda it: setattr(it, "t", object.__getattribute__(it, "t") + 1)),
    "a copy": on(Model, lambda it: setattr(it, "t", [each := copy.copy(it), each.t + 1][1])),
    "a pattern": on(Model, by_matching),
    "a call's result": on(lambda: [Model()], lambda it: max(it, key=id).next_step()),
    "a comprehension": on(lambda: [Model()], lambda it: [setattr(each, "t", each.t + 1) for each in it]),
    "a weak reference": on(lambda: [it := Model(), weakref.ref(it)][::-1], lambda it: bump(it[0]())),
    "a weak proxy": on(lambda: [it := Model(), weakref.proxy(it)][::-1], lambda it: it[0].next_step()),
    "a cached object": on(lambda: functools.cache(lambda: Model()), lambda it: bump(it())),
    "a cached list": on(lambda: [it := functools.lru_cache(lambda: [1, 2]), it()][0], lambda it: it().pop()),
    "a list's item": on(lambda: [0], bump_item),
    "a long list": on(lambda: [0] * 5000, lambda it: bump_item(it, 4000)),
    "nested containers": on(lambda: ({"a": [[0]]},), lambda it: bump_item(it[0]["a"][0])),
    "a dict's key": on(dict, once),
    "setdefault": on(dict, lambda it: it.setdefault(len(it), 0)),
    "a set": on(set, lambda it: it.add(len(it))),
    "a deque": on(lambda: collections.deque([1, 2]), lambda it: it.rotate()),
    "an order": on(lambda: collections.OrderedDict(a=1, b=2), lambda it: it.move_to_end("a")),
    "a Counter": on(collections.Counter, bump_item),
    "a defaultdict": on(lambda: collections.defaultdict(int), bump_item),
    "a ChainMap": on(lambda: collections.ChainMap({0: 0}), bump_item),
    "a queue": on(lambda: [it := queue.Queue(), it.put(1)][0], lambda it: it.get()),
    "a bound method of a list": lambda: [1, 2, 3].pop,
    "a bytearray": on(lambda: bytearray(1), bump_item),
    "an array.array": on(lambda: array.array("i", [0]), bump_item),
    "a vector": on(lambda: np.zeros(3), bump_item),
    "a large matrix": on(lambda: np.zeros((200, 200)), lambda it: np.add(it[-1], 1, out=it[-1])),
    "a context variable": on(lambda: contextvars.ContextVar("t", default=0), lambda it: it.set(it.get() + 1)),
    "itertools.count": on(itertools.count, next),
    "itertools.cycle": lambda: itertools.cycle([1, 2]).__next__,
    "a list's iterator": on(lambda: iter([1, 2]), lambda it: [each for _, each in zip([0], it)]),
    "a map": on(lambda: map(abs, range(9)), next),
    "a generator": on(generating, lambda it: it.send(None)),
    "a stream": on(lambda: io.StringIO("abc"), lambda it: it.read(1)),
    "an import": lambda: by_import,
    "an imported name": lambda: by_import_from,
    "import_module": lambda: lambda: bump(importlib.import_module("state_of_a_test")),
    "sys.modules": lambda: lambda: bump(sys.modules["state_of_a_test"]),
    "another module's function": lambda: sys.modules["state_of_a_test"].tick,
    "a jitted function": lambda: kc.jit(counting()),
}


@pytest.fixture
def another_module(monkeypatch):
    module = types.ModuleType("state_of_a_test")
    exec("t, items = 0, [1, 2]\ndef tick():\n    global t\n    t += 1", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)


@pytest.mark.parametrize("way", WAYS)
def test_state_is_found_however_it_is_reached(way, another_module, monkeypatch):
    monkeypatch.setenv("STEP_OF_A_TEST", "")
    tick = WAYS[way]()
    with pytest.raises(kc.TraceError, match=CARRIED):
        kc.jit(lambda x: (tick(), x)[1]).compile(X)


def test_state_is_found_in_the_jitted_object_a_static_argument_and_a_file(tmp_path):
    class Callable:
        def __call__(self, x):
            bump(self)

    def in_a_file(x):
        path.write_text(path.read_text() + "x")

    (path := tmp_path / "steps").write_text("x")
    for call in (
        lambda: kc.jit(Callable())(X),
        lambda: kc.jit(functools.partial(Model.add, Model()))(X),
        lambda: kc.jit(Model.add, static="self")(Model(), X),
        lambda: kc.jit(lambda x, kinds: bump(kinds[0]))(X, [type("Config", (), {})]),
        lambda: kc.jit(in_a_file)(X),
    ):
        with pytest.raises(kc.TraceError, match=CARRIED):
            call()


def test_state_is_found_in_a_function_with_very_many_names():
    namespace = {f"n{at}": 0 for at in range(300)} | {"model": Model()}
    exec(f"def f(x):\n    {', '.join(list(namespace)[:-1])}\n    model.t += 1", namespace)
    with pytest.raises(kc.TraceError, match=r"`model\.t`"):
        kc.jit(namespace["f"])(X)


GENERATOR, PYTHONS, LEGACY = np.random.default_rng(0), random.Random(0), np.random.RandomState(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (np.random.rand(*x.shape) > 0.1),
        lambda x: x + GENERATOR.normal(size=x.shape),
        lambda x: np.where(np.random.default_rng().random(x.shape) > 0.1, x, 0),
        lambda x: x * kc.constant(np.random.rand(*x.shape) > 0.5),
        lambda x: x + kc.constant(np.random.default_rng().random(4)),
        lambda x, draw=np.random.randn: x * draw(),
        lambda x: x if random.random() < 0.999999 else -x,
        lambda x: x * PYTHONS.gauss() * 0,
        lambda x: x * LEGACY.rand(),
        lambda x: x * np.random.sample(),
        lambda x: x * random.Random().random(),
        lambda x: x * np.random.RandomState().rand(),
        lambda x: x * os.urandom(1)[0],
        lambda x: x * (random.random(), random.seed(0))[0],
    ],
)
def test_random_draws_must_be_passed_in(function):
    with pytest.raises(kc.TraceError, match=f"(?s)random draws outside it, and pass them in.*at {__file__}") as caught:
        kc.jit(function)(X)
    assert "kc.constant" not in str(caught.value).partition("\n")[0]
