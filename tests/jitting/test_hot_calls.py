"""A call that keeps coming takes a shortcut, which must notice all that the general path would."""

import collections
import pickle
import sys

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.commands.demo_workload import adam, softmax
from kernelcache.jitting import calls
from kernelcache.jitting.devices.cpu import Cpu
from tests.backend import assert_same, leaves, random
from tests.processes import NOT_ROOT, run

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def general_calls(monkeypatch):
    made, read = [], calls.Parameters.read
    monkeypatch.setattr(calls.Parameters, "read", lambda *args, **kwargs: (made.append(1), read(*args, **kwargs))[1])
    return made


@pytest.fixture(params=["in C", "in Python"])
def either_comparison(request, monkeypatch):
    """NumPy arrays are compared in Python until a kernel has been loaded, as when there is only a matrix product."""
    if request.param == "in Python":
        monkeypatch.setattr(Cpu, "builtins", property(lambda _: None, lambda *_: None), raising=False)


def heated(function, *args, **kwargs):
    for _ in range(3):
        function(*args, **kwargs)
    return function


def test_a_shortcut_gives_what_the_general_path_gave(backend, general_calls):
    def everything(params, pair, rate, *, mode, extra=None):
        y = np.tanh(pair.left @ params["w"] + kc.constant(np.float32([1, 2, 3]))) * (1 - rate**2)
        nested = collections.OrderedDict(total=y.sum(), flat=y.T[1:], nothing=y[:0] + 1)
        return Pair([y, pair.right[0]], nested), rate * 2, mode, {1: None, "'\n": 2.5}

    args = backend.put([{"w": random(4, 3), 7: random(2)}, Pair(random(5, 4), [random(3, dtype="float16")]), 0.5])
    jitted = kc.jit(everything)
    first, *_, last = (backend.get(jitted(*args, mode="a", extra=None)) for _ in range(5))
    assert len(general_calls) == 2
    assert repr(first) == repr(last)
    assert [type(leaf) for _, leaf in leaves(first)] == [type(leaf) for _, leaf in leaves(last)]


def test_every_change_of_an_argument_is_noticed(either_comparison):
    def scaled(x, y, by, options, flag=True):
        return dict.fromkeys(options, x * by + y * flag), 2**-by

    x, y = random(4, 4), random(4, 4, seed=1)
    jitted = heated(kc.jit(scaled), x, y, 0, {"a": None})
    for args in [
        *((x, other, 0, {"a": None}) for other in (y.T, y[0], y[::-1], y.view("int32"), y.astype("d"), 1.5)),
        *((x, y, by, {"a": None}) for by in (3, -3, 0.5, np.float64(2))),
        *((x, y, 0, options) for options in ({"b": None}, {"a": None, "b": None}, ["a"], {1: None}, {True: None})),
        *((x, y, 0, {"a": None}, flag) for flag in (True, False)),
    ] * 2:
        for _ in range(3):
            ours, numpys = jitted(*args), scaled(*args)
            assert repr(list(ours[0])) == repr(list(numpys[0]))
            for (_, got), (_, wanted) in zip(leaves(ours), leaves(numpys), strict=True):
                assert_same(got, wanted, exact=True)
    with pytest.raises(kc.TraceError, match="MaskedArray"):
        jitted(x, np.ma.array(y), 0, {"a": None})
    with pytest.raises(kc.ArgumentError, match="not aligned"):
        jitted(x, np.zeros(65, "uint8")[1:].view("float32").reshape(4, 4), 0, {"a": None})


def test_an_array_that_is_changed_in_place_is_noticed(either_comparison):
    x = np.arange(8.0)
    jitted = heated(kc.jit(lambda x: x + 1), x)
    x.shape = 8, 1
    assert_same(heated(jitted, x)(x), x + 1, exact=True)
    x.dtype = "int64"
    assert_same(heated(jitted, x)(x), x + 1, exact=True)
    with pytest.raises(kc.TraceError):
        jitted(x.astype(x.dtype.newbyteorder()))
    assert jitted(2.5) == 3.5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_number_is_converted_as_numpy_converts_it(dtype):
    ones = np.ones(1, dtype)
    jitted = heated(kc.jit(lambda x, by: x * by), ones, 2.0)
    for by in (0.1, -0.0, 1e-40, 5e-324, -np.inf, 1 + 2**-24 + 2**-50):
        assert jitted(ones, by).tobytes() == (ones * by).tobytes()
    if dtype == "float32":
        with np.errstate(over="warn"), pytest.warns(RuntimeWarning, match="overflow"):
            assert jitted(ones, 1e300) == np.inf


def test_an_unpickled_array_and_a_view_stay_hot(either_comparison, general_calls):
    jitted = heated(kc.jit(softmax), x := random(3, 4))
    for other in (pickle.loads(pickle.dumps(x)), x[...]):
        assert_same(jitted(other), softmax(x), exact=False)
    assert len(general_calls) == 2


def test_a_hot_call_needs_no_entry_of_its_own_and_holds_no_array(folder):
    jitted, x = kc.jit(softmax), random(3, 4)
    references = sys.getrefcount(x)
    for _ in range(100):
        jitted(x)
    assert len(kc.Cache()) == 1
    assert sys.getrefcount(x) == references


def test_a_static_value_that_changes_in_place_is_noticed():
    axes = [0]
    jitted = heated(kc.jit(lambda x, axes: x.sum(tuple(axes)), static="axes"), np.ones((2, 3)), axes)
    axes[0] = 1
    assert jitted(np.ones((2, 3)), axes=axes).tolist() == [3, 3]


def test_a_static_object_is_compared_as_the_general_path_compares_it():
    class Mutable:
        scale = 2

        def __hash__(self):
            return hash(self.scale)

        def __eq__(self, other):
            return np.ones(2)

    config, other = Mutable(), Mutable()
    jitted = heated(kc.jit(lambda x, config: x * config.scale, static="config"), np.ones(1), config)
    config.scale, other.scale = 3, 4
    assert [jitted(np.ones(1), each)[0] for each in (config, other)] == [3, 4]


@pytest.mark.parametrize("others", [0, 40])
def test_overlap_and_a_read_only_array_are_noticed(backend, others, either_comparison):
    def add(x, y, _):
        x += y

    jitted, unused = kc.jit(add), backend.put([random(2)] * others)
    for shift in (100, 1, 99, 100, 0, -1, -99, -100):
        values = np.arange(300.0)
        memory = backend.put(values)
        for _ in range(3):
            jitted(memory[100:200], memory[100 + shift : 200 + shift], unused)
            add(values[100:200], values[100 + shift : 200 + shift], None)
        assert_same(backend.get(memory), values, exact=True)
    heated(jitted, frozen := np.ones(3), np.ones(3), []), frozen.setflags(write=False)
    with pytest.raises(kc.ArgumentError, match="read-only"):
        jitted(frozen, np.ones(3), [])


def test_another_gpu_is_noticed(simulator):
    jitted = heated(kc.jit(softmax), simulator.to_device(random(3, 4)))
    assert jitted(simulator.to_device(random(3, 4), 2)).device.id == simulator.launches[-1].device == 2
    on_current = heated(kc.jit(softmax, device="cuda"), simulator.to_device(random(3, 4)))
    simulator.current.append(1)
    with pytest.raises(kc.TraceError, match="mixed devices"):
        on_current(simulator.to_device(random(3, 4), 0))


def test_shapes_that_alternate_all_stay_hot_and_an_executable_too(general_calls):
    jitted = kc.jit(adam)
    layers = [[abs(random(size, seed=seed)) for seed in range(4)] for size in range(2, 30)]
    for step in range(1, 6):
        for arrays in layers:
            expected = adam(*map(np.copy, arrays), 0.1, step)
            assert jitted(*arrays, 0.1, step) is arrays[0]
            assert_same(arrays[0], expected, exact=True)
    assert len(general_calls) == 2 * len(layers)
    executable = heated(kc.jit(softmax).compile(random(3, 4)), random(3, 4))
    assert len(general_calls) == 2 * len(layers) + 3
    assert executable.last_run_seconds > 0


def test_a_warm_start_imports_nothing_that_only_a_miss_needs(folder):
    code = """
    import numpy
    before = set(sys.modules)
    import kernelcache
    kernelcache.jit(lambda x: x * 2)(numpy.ones(3))
    kernelcache.jit(lambda x: x * 2).compile(numpy.ones(3), target="sm_90")
    imported = list(set(sys.modules) - before)
    import json
    print(json.dumps(imported))
    """
    cold, warm = (set(run(code, prelude=NOT_ROOT)[0]) for _ in range(2))
    assert {"diskcache", "subprocess"} <= cold
    assert not warm & {"diskcache", "subprocess", "shutil", "tempfile", "hashlib", "kernelcache.compilers.compile_cuda"}
    assert all(getattr(kc, name) for name in kc.__all__)
    assert set(kc.__all__) <= set(dir(kc))


def test_a_fork_during_a_late_import_does_not_hang(folder):
    code = """
    def chain(x):
        for _ in range(150):
            x = x * x + x
        return x, x[1:].sum()
    worker = threading.Thread(target=lambda: (kc.prewarm, kc.jit(chain).compile(np.ones(3))))
    worker.start()
    while worker.is_alive():
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    assert run(code)[0] is None
