"""A function that only reads or only writes outside itself gives what the plain function does, at every call."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import locale
import logging
import operator
import os
import pprint
import random
import re
import signal
import sys
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting import jitted as jitted_module
from tests import backend

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]

X = backend.random(3, 4)
SCALE, lazy_math = 2, None


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], jitted_module.trace_watching_state
    monkeypatch.setattr(jitted_module, "trace_watching_state", lambda *args: (made.append(1), trace(*args))[1])
    return made


class Mode(enum.Enum):
    TRAIN = 2


@functools.lru_cache
def table_for(size):
    return np.arange(size, dtype="float32")


class Layer:
    rate = 2

    def __init__(self):
        self.mask, self.masks, self.mean, self.step, self.weights = None, {}, None, 0, [np.ones(4, "float32")]
        self.log, self.by_name, self.stack, self.text = [], collections.defaultdict(list), [], io.StringIO()

    def forward(self, x):
        self.x, self.shape = x, (*x.shape,)
        return x * x

    def saves(self, x):
        return self.forward(x).sum() * self.x.reshape(self.shape)

    def saves_under_a_methods_name(self, x):
        self.mean = (x * 2).mean()
        return x - self.mean

    def starts_afresh(self, x):
        self.parts = []
        self.parts.append(x)
        self.by_name["x"] = x * 2
        return sum(self.parts) + self.by_name["x"]

    def logs(self, x):
        log = self.log
        log.append(x.shape)
        self.log += [1]
        self.by_name["shapes"].append(x.shape)
        self.masks["last"] = x.shape
        self.weights[0][0] = 1
        if (logger := logging.getLogger(__name__)).isEnabledFor(logging.WARNING):
            logger.info("{:.1f} rows".format(len(x)))  # noqa: UP032
        print("traced", file=self.text)
        self.text.write("again")
        logging.getLogger(__name__).warning("shape %s", x.shape)
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("traced", stacklevel=1)
        return x * 2

    @contextlib.contextmanager
    def scope(self):
        self.stack.append(3)
        yield
        self.stack.pop()

    def puts_back(self, x):
        with self.scope():
            return x * self.stack[-1]

    @functools.cached_property
    def half(self):
        return self.rate / 4

    def caches(self, x):
        return x * self.half * kc.constant(table_for(4))

    def imports(self, x):
        import colorsys
        from fractions import Fraction

        return x * float(Fraction(1, 2)) * colorsys.ONE_THIRD

    def uses_libraries(self, x):
        words = collections.Counter(re.findall(r"\w", "aab"))
        return getattr(np, "TANH".lower())(x) * copy.deepcopy(words)["a"] * Mode.TRAIN.value * np.asarray(x)

    def freezes(self, x):
        for weights in self.weights:
            x = x * kc.constant(weights)
        return x

    def seeds(self, x):
        np.random.seed(1)
        random.seed(2)
        local = np.random.default_rng(3).random() + np.random.RandomState(4).rand() + random.Random(5).random()
        return x * (np.random.rand() + random.random() + local if self.rate else np.random.default_rng().random())

    def keeps_a_constant(self, x):
        if self.mask is None:
            self.mask = kc.constant(np.float32([1, 0, 1, 0]))
        return x * self.mask

    def keeps_constants(self, x):
        if x.shape not in self.masks:
            self.masks[x.shape] = kc.constant(np.ones(x.shape, "float32"))
        return x * self.masks[x.shape]

    def keeps_a_module(self, x):
        global lazy_math
        if lazy_math is None:
            import math as lazy_math
        return x * lazy_math.pi


@pytest.mark.parametrize(
    ("method", "most_traces"),
    [(name, 2) for name in ("saves", "saves_under_a_methods_name", "starts_afresh", "logs", "puts_back", "caches")]
    + [(name, 2) for name in ("imports", "uses_libraries", "freezes", "seeds")]
    + [("keeps_a_constant", 3), ("keeps_constants", 4), ("keeps_a_module", 3)],
)
def test_what_carries_nothing_from_call_to_call_is_taken_and_stays_hot(method, most_traces, traces):
    layer = Layer()
    jitted = kc.jit(getattr(layer, method))
    for x in (X, X[:2], X + 1, X[:2] + 1) * 2:
        layer.step += 1
        np.testing.assert_allclose(jitted(x), getattr(Layer(), method)(x), rtol=1e-5, atol=1e-6)
    assert len(traces) <= most_traces


def test_a_static_object_may_save_a_value_too():
    layer, jitted = Layer(), kc.jit(Layer.saves, static="self")
    for x in (X, X + 1, X[:2]):
        np.testing.assert_allclose(jitted(layer, x), Layer().saves(x), rtol=1e-6)


def test_side_effects_happen_once(capsys, tmp_path):
    def noted(x, by_default=[]):  # noqa: B006
        global last_shape
        last_shape = x.shape
        by_default.append(1)
        [shapes.append(each) for each in x.shape]
        print("traced")
        with open(tmp_path / "log", "a") as file:
            file.write("traced")
        return x * 2

    shapes, jitted = [], kc.jit(noted)
    for _ in range(3):
        jitted(X)
    assert (shapes, last_shape, capsys.readouterr().out) == ([3, 4], (3, 4), "traced\n")
    assert (noted.__defaults__, (tmp_path / "log").read_text()) == (([1],), "traced")


@dataclasses.dataclass(slots=True, eq=False)
class Options:
    scale: float = 2


def helper():
    return 2


def changes(monkeypatch):
    """Yields pairs of a function that gives 2, and a change after which it gives 3."""
    module, layer, options, cell = sys.modules[__name__], Layer(), Options(), 2
    table, items, vector, matrix = {"a": {"b": 2}}, [2, 1], np.array([2.0]), np.array([[2.0]])
    space, shadowed = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2)), Layer()

    def set_cell():
        nonlocal cell
        cell = 3

    def with_default(scale=2):
        return scale

    setting, cached = [2], functools.lru_cache(lambda: setting[0])
    monkeypatch.setenv("SCALE_OF_A_TEST", "2")
    yield lambda: cached(), lambda: (setting.insert(0, 3), cached.cache_clear(), cached())
    yield lambda: SCALE, lambda: monkeypatch.setattr(module, "SCALE", 3)
    yield lambda: helper(), lambda: monkeypatch.setattr(module, "helper", lambda: 3)
    yield lambda: cell, set_cell
    yield with_default, lambda: setattr(with_default, "__defaults__", (3,))
    yield lambda: shadowed.rate, lambda: setattr(shadowed, "rate", 3)
    yield lambda: layer.rate, lambda: monkeypatch.setattr(Layer, "rate", 3)
    yield lambda: getattr(layer, "extra", 2), lambda: setattr(layer, "extra", 3)
    yield lambda: options.scale, lambda: setattr(options, "scale", 3)
    yield lambda: (lambda: space.inner)().scale, lambda: setattr(space.inner, "scale", 3)
    yield lambda: table["a"]["b"], lambda: table["a"].update(b=3)
    yield lambda: table.get("c", 2), lambda: table.update(c=3)
    yield lambda: 2 + ("d" in table), lambda: table.update(d=0)
    yield lambda: len(items), lambda: items.append(0)
    yield lambda: items[0], lambda: items.__setitem__(0, 3)
    yield lambda: sum(items) - 2, lambda: items.append(1)
    yield lambda: vector[0], lambda: vector.fill(3)
    yield lambda: matrix.max(), lambda: matrix.fill(3)
    yield lambda: int(os.getenv("SCALE_OF_A_TEST")), lambda: monkeypatch.setenv("SCALE_OF_A_TEST", "3")


def test_a_change_between_calls_is_followed(monkeypatch, traces):
    ones = np.ones(1)
    for read, change in changes(monkeypatch):
        jitted = kc.jit(lambda x, read=read: x * read())
        traces.clear()
        before = [jitted(ones)[0] for _ in range(4)]
        change()
        assert (before, [jitted(ones)[0] for _ in range(4)], len(traces)) == ([2] * 4, [3] * 4, 2), read


FORMAT, GETTER = "{0.inner.rate}", operator.attrgetter("inner.rate")
UNNAMED_READS = {
    "a kept attrgetter": lambda o: GETTER(o),
    "a new attrgetter": lambda o: operator.attrgetter("inner.rate")(o),
    "a methodcaller": lambda o: operator.methodcaller("__getattribute__", "rate")(o.inner),
    "a format": lambda o: int("{0[0].inner.rate}".format([o])),  # noqa: UP030, UP032
    "a format that is looked up": lambda o: int(sys.modules[__name__].FORMAT.format(o)),
    "an unbound format": lambda o: int(str.format(FORMAT, o)),
    "a bound format": lambda o, show=FORMAT.format: int(show(o)),
    "a mapped getattr": lambda o: functools.reduce(getattr, ["inner", "rate"], o),
    "getattr of a result": lambda o: getattr((lambda: o.inner)(), "rate"),  # noqa: B009
    "a comparison": lambda o: 2 + (o != types.SimpleNamespace(inner=types.SimpleNamespace(rate=2))),
    "a comparison in a list": lambda o: 2 + (types.SimpleNamespace(rate=3) in [o.inner]),
    "a repr": lambda o: int(f"{o}"[-3]),
    "a printer": lambda o: int(pprint.pformat(o)[-3]),
}


@pytest.mark.parametrize("way", UNNAMED_READS)
def test_an_attribute_that_no_instruction_names_is_followed(way):
    is_namespace = "comparison" in way or way in ("a repr", "a printer")
    outer, inner = (types.SimpleNamespace() if is_namespace else Layer() for _ in range(2))
    outer.inner, read = inner, UNNAMED_READS[way]
    jitted = kc.jit(lambda x: x * read(outer))
    for inner.rate in (2, 3, 2):
        assert [jitted(np.ones(1))[0] for _ in range(3)] == [inner.rate] * 3


@pytest.mark.parametrize(
    "ask",
    [
        lambda: logging.getLogger("levels").isEnabledFor(logging.INFO),
        lambda: logging.getLogger("levels.child").getEffectiveLevel(),
        lambda: logging.getLogger("levels").level,
    ],
)
def test_a_loggers_level_is_followed_and_stays_hot(ask, traces):
    jitted = kc.jit(lambda x: x * ask())
    for level in (logging.DEBUG, logging.ERROR):
        logging.getLogger("levels").setLevel(level)
        assert [jitted(np.ones(1))[0] for _ in range(3)] == [ask()] * 3
    assert len(traces) == 2


def test_the_decimal_context_is_followed():
    one = decimal.Decimal(1)
    for jitted in kc.jit(lambda x: x * float(decimal.Decimal(1) / 3)), kc.jit(lambda x: x * float(one / 3)):
        for digits, third in [(1, 0.3), (2, 0.33)]:
            with decimal.localcontext(prec=digits):
                assert [jitted(np.ones(1))[0] for _ in range(3)] == [third] * 3


def test_a_running_thread_and_a_native_function_that_is_not_known_are_asked_at_every_call(traces):
    options = Options()
    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(lambda: 2)]
        pending[0].result()
        waiting = kc.jit(lambda x: x * pending[0].result())
        assert [waiting(np.ones(1))[0] for _ in range(3)] == [2] * 3
    collating = kc.jit(lambda x: x * options.scale * locale.strcoll("a", "a"))
    assert ([collating(np.ones(1))[0] for _ in range(3)], len(traces)) == ([0] * 3, 6)


def writers():
    """Yields a function that stores a number, one that reads it, and whether storing it again needs no trace."""
    module, layer, options, table, vector, cell = sys.modules[__name__], Layer(), Options(), {}, np.zeros(1), 0

    def set_attribute(n):
        layer.step = n

    def set_field(n):
        options.scale = n

    def set_item(n):
        table["n"] = n

    def set_global(n):
        global stored
        stored = n

    def set_cell(n):
        nonlocal cell
        cell = n

    def set_element(n):
        vector[0] = n

    def set_of_a_result(n):
        (lambda: layer)().step = n

    yield set_attribute, lambda: layer.step, True
    yield set_field, lambda: options.scale, True
    yield set_item, lambda: table["n"], True
    yield set_global, lambda: module.stored, True
    yield set_cell, lambda: cell, True
    yield set_element, lambda: vector[0], False
    yield set_of_a_result, lambda: layer.step, False
    yield lambda n: table.update(n=n), lambda: table["n"], False
    yield lambda n: setattr(layer, "step", n), lambda: layer.step, False


def test_what_a_function_sets_is_there_after_every_call(traces):
    for write, read, stays_hot in writers():
        write(0)
        writer, reader = kc.jit(lambda x, write=write: (write(len(x)), x)[1]), kc.jit(lambda x, read=read: x * read())
        traces.clear()
        for size in (1, 1, 1, 2, 2, 2, 1, 2):
            writer(np.ones(size))
            assert read() == size, write
        assert len(traces) == 2 or not stays_hot, write
        write(7)
        assert reader(np.ones(1))[0] == 7
        writer(np.ones(2))
        assert reader(np.ones(1))[0] == 2, write


def test_an_executable_sets_it_too_and_a_new_list_is_made_anew():
    def start(x):
        layer.step, layer.stack = 1, [1]
        return x

    layer = Layer()
    jitted = kc.jit(start)
    executable = jitted.compile(X)
    for call in (lambda: executable(X), executable.bind(X)) * 3:
        layer.step = 0
        call()
        assert layer.step == 1
    for _ in range(3):
        jitted(X)
        assert layer.stack == [1]
        layer.stack.append(2)


def test_plain_array_code_is_not_watched_and_follows_its_globals_and_closure(monkeypatch):
    def plain(x, axes, dtype):
        return np.tanh(x * 0).sum(axes).astype(dtype) + helper() * SCALE * factor

    monkeypatch.setattr(sys, "settrace", lambda _: pytest.fail("it was watched"))
    jitted = kc.jit(plain, static="axes")
    for factor, scale in [(1, 2), (1, 3), (5, 3)]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert [jitted(X, (0, 1), np.float32) for _ in range(3)] == [2 * scale * factor] * 3


def test_a_change_of_something_else_or_to_an_equal_value_costs_no_trace(traces):
    settings, data = {"rate": 0.5, "step": 0}, np.zeros((3, 2))
    jitted = kc.jit(lambda x: x * settings["rate"] / len(data) * data.shape[1])
    for step in range(5):
        settings.update(step=step, rate=float("0.5"))
        data += 1
        jitted(X)
    assert len(traces) == 1


def test_a_static_objects_attribute_and_a_replaced_constant_are_followed():
    layer = Layer()
    jitted = kc.jit(lambda x, layer: x * layer.rate * kc.constant(layer.weights[0]), static="layer")
    for layer.rate, weight in [(2, 1), (3, 1), (3, 5)]:
        layer.weights[0] = np.full(1, weight)
        assert [jitted(np.ones(1), layer)[0] for _ in range(3)] == [layer.rate * weight] * 3


def test_an_executable_refuses_to_run_once_what_it_read_has_changed():
    options = Options()
    executable = kc.jit(lambda x: x * options.scale).compile(X)
    bound = executable.bind(X)
    for _ in range(3):
        executable(X), bound()
    options.scale = 3
    for call in (lambda: executable(X), bound):
        with pytest.raises(kc.ArgumentError, match=r"`options\.scale`.*compile it again"):
            call()
    np.testing.assert_array_equal(kc.jit(Layer().keeps_a_constant).compile(X)(X), X * np.float32([1, 0, 1, 0]))


@pytest.mark.parametrize("clock", [time.monotonic_ns, lambda: datetime.datetime.now().timestamp()])
def test_a_clock_is_read_at_every_call_and_a_warning_says_that_this_is_slow(clock, caplog):
    jitted = kc.jit(lambda x: x * clock())
    assert len({jitted(np.ones(1))[0] for _ in range(25)}) == 25
    assert caplog.text.count("since it reads a clock") == 1


def test_a_file_is_read_at_every_call_unless_it_is_frozen(tmp_path, traces):
    path = tmp_path / "scale"
    reading, frozen = kc.jit(lambda x: x * int(path.read_text())), kc.jit(lambda x: x * kc.constant(np.loadtxt(path)))
    for scale in range(1, 5):
        path.write_text(str(scale))
        assert (reading(np.ones(1))[0], frozen(np.ones(1))[0]) == (scale, 1)
    assert len(traces) == 5


def test_an_array_that_is_passed_twice_is_one_object(backend):
    def decay(params):
        for each in {id(each): each for each in params}.values():
            each *= 0.5

    jitted, same = kc.jit(decay), kc.jit(lambda x, y: x * 2 if x is y else x)
    for is_tied in (True, True, True, False, False, False, True):
        one, other = backend.put([X, X])
        other = one if is_tied else other
        jitted([one, other])
        np.testing.assert_array_equal(backend.get([one, other]), [X / 2, X / 2])
        np.testing.assert_array_equal(backend.get(same(one, other)), X if is_tied else X / 2)
    with pytest.raises(kc.ArgumentError, match="one array"):
        same.compile(X, X.copy())(X, X)


def test_comparing_the_type_of_a_stand_in_is_refused():
    for function in (lambda x, n: x if type(x) is np.ndarray else -x, lambda x, n: x * (type(n) in (int, float))):
        with pytest.raises(kc.TraceError, match="use isinstance"):
            kc.jit(function)(X, 2)
    np.testing.assert_array_equal(kc.jit(lambda x: x[0] if type(x) is list else x)(X), X)


def test_an_installed_package_may_fill_its_caches(traces):
    package = {"__name__": "package", "__file__": "/lib/site-packages/package.py", "known": {}}
    exec("def square(n):\n    if n not in known:\n        known[n] = n * n\n    return known[n]", package)
    jitted = kc.jit(lambda x: x * package["square"](3))
    assert ([jitted(np.ones(1))[0] for _ in range(5)], len(traces)) == ([9] * 5, 2)


def test_a_signals_handler_is_no_part_of_the_function_and_its_error_gets_through():
    def handler(*_):
        layer.step += 1
        if layer.step > 1:
            raise TimeoutError

    def signalled(x):
        signal.raise_signal(signal.SIGUSR1)
        return x

    layer, earlier, tracer = Layer(), signal.signal(signal.SIGUSR1, handler), sys.gettrace()
    try:
        kc.jit(signalled)(X)
        with pytest.raises(TimeoutError):
            kc.jit(signalled)(X)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (layer.step, sys.gettrace()) == (2, tracer)


def test_a_debuggers_trace_function_still_sees_the_lines_and_is_left_in_place():
    def function(x):
        return x * SCALE

    def debugger(frame, event, _):
        events.append((frame.f_code, event))
        return debugger

    events, earlier = [], sys.gettrace()
    sys.settrace(debugger)
    try:
        kc.jit(function)(X)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert [event for code, event in events if code is function.__code__] == ["call", "line", "return"]
