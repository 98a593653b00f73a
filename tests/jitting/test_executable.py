import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.commands.demo_workload import bias_gelu
from kernelcache.compilers.cc.levels import host_target
from kernelcache.jitting import jitted as jitted_module
from kernelcache.jitting.devices.cpu import CPU
from tests.backend import random
from tests.processes import require

pytestmark = pytest.mark.usefixtures("unoptimized")

X, BIAS = random(8, 16), random(16)
SPECS = kc.Spec((8, 16), "float32"), kc.Spec(16, np.float32)


def layer(x, w):
    y = np.tanh(x @ w.T + 1)
    return y, {"total": y.sum(-1)}


def test_it_describes_itself(folder):
    executable = kc.jit(layer).compile(SPECS[0], SPECS[0], target="SM_90")
    assert (executable.target, executable.launch_count, executable.fusions) == ("sm_90", 2, (("add", "tanh", "sum"),))
    assert executable.out_specs == (kc.Spec((8, 8), "float32"), kc.Spec((8,), "float32"))
    assert executable.node_count == 9
    assert executable.last_run_seconds is None
    assert executable.signature.startswith("matmul: float32")
    assert "v1 = tanh(v0)" in executable.signature
    (entry,) = executable.entries
    assert (entry.name, entry.target, entry.recipe.kind) == ("layer", "sm_90", "graph")


def test_cache_hit_and_timings(folder):
    jitted = kc.jit(bias_gelu)
    cold, again, warm = (
        jitted.compile(*SPECS),
        jitted.compile(X, BIAS),
        kc.jit(bias_gelu, cache=kc.Cache()).compile(*SPECS),
    )
    assert [each.cache_hit for each in (cold, again, warm)] == [False, True, True]
    assert cold.target == host_target()
    assert {stage for stage, seconds in cold.timings.items() if seconds > 0} == {"trace", "lookup", "compile"}
    warm(X, BIAS)
    assert {stage for stage, seconds in warm.timings.items() if seconds > 0} == {"trace", "lookup", "load"}
    assert warm.last_run_seconds > 0


def test_it_runs_on_any_buffers_that_fit_and_binds_them():
    def decay(x, rate):
        x *= rate
        return x + 1

    executable = kc.jit(decay).compile(kc.Spec(3, "float64"), 1.0)
    first, second = np.ones(3), np.ones(6)[::2]
    halve, triple = executable.bind(first, 0.5), executable.bind(second, rate=3.0)
    results = [halve(), triple(), halve(), executable(first, 4.0)]
    assert [result[0] for result in results] == [1.5, 4, 1.25, 2]
    assert second.tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((X[:4], BIAS), r"shape \(8, 16\), but was given an array of float32 with shape \(4, 16\)"), ((X,), "no further")]
    + [((X, BIAS.astype("d")), "float64"), ((X, 1.0), "a number of type float"), (SPECS, "real arrays")],
)
def test_buffers_that_do_not_fit_are_refused(arguments, cause):
    with pytest.raises(kc.ArgumentError, match=cause):
        kc.jit(bias_gelu).compile(*SPECS)(*arguments)


@pytest.mark.parametrize("arguments", [((-1, 2), "float32"), ((2.5,), "float32"), ((2,), "complex64"), ((2,), "flaot")])
def test_a_bad_spec_is_named(arguments):
    with pytest.raises(kc.ArgumentError, match=r"Spec\("):
        kc.Spec(*arguments)


def test_dot_draws_each_launch_as_a_group_and_keeps_names_as_text():
    name = '"]; <b>\\&amp;'
    text = kc.jit(lambda given: layer(given[name], given[name])).compile({name: X}).dot()
    require(shutil.which("dot"), "Graphviz is not installed")
    drawing = ElementTree.fromstring(
        subprocess.run(["dot", "-Tsvg"], input=text.encode(), capture_output=True, check=True).stdout
    )
    labels = [element.text for element in drawing.iterfind(".//{*}text")]
    assert {"1: library call", "2: fused kernel", "tanh", "result 1", f"given[{name!r}]"} <= set(labels)
    assert len(drawing.findall(".//{*}g[@class='edge']")) == 7


def test_a_hot_call_is_counted_and_touches_no_file_or_lock(folder, counted):
    jitted, events = kc.jit(bias_gelu), []
    jitted(X, BIAS)

    def watch(frame, event, function):
        owner = getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__
        if event == "c_call" and owner in ("posix", "_io", "io", "fcntl", "_thread", "sqlite3", "_sqlite3"):
            events.append(function)

    sys.setprofile(watch)
    try:
        for _ in range(10):
            jitted(X, BIAS)
        hot = list(events)
        jitted(X[:2], BIAS), kc.Cache().get(kc.Key({}))
    finally:
        sys.setprofile(None)
    assert hot == []
    assert events
    assert counted("memory_hits") == 11


def test_threads_share_one_function(folder, counted):
    jitted = kc.jit(bias_gelu)
    with ThreadPoolExecutor(8) as pool:
        inputs = [random(2 + seed % 5, 16, seed=seed) for seed in range(200)]
        for x, result in zip(inputs, pool.map(jitted, inputs, [BIAS] * 200)):
            np.testing.assert_allclose(result, bias_gelu(x, BIAS), atol=1e-5)
    assert counted("compiles") == 1


def test_past_its_table_of_signatures_it_traces_again_but_never_compiles(folder, counted, monkeypatch):
    monkeypatch.setattr(jitted_module, "SIGNATURES", 4)
    jitted = kc.jit(lambda x: x / len(x))
    for size in [*range(2, 20)] * 2:
        assert (jitted(np.ones(size)) == 1 / size).all()
    assert counted("compiles") == 1
    assert len(jitted._executables) <= 4


def test_temporaries_are_freed_as_a_call_goes(monkeypatch):
    @kc.jit
    def layers(x, w):
        for _ in range(20):
            x = np.abs(x @ w)
        return x

    made, alive = [], []

    def empty(shape, dtype):
        made.append(weakref.ref(array := np.empty(shape, dtype)))
        alive.append(sum(each() is not None for each in made))
        return array

    monkeypatch.setattr(CPU, "empty", empty)
    layers(X, np.eye(16, dtype="float32"))
    assert (len(made), max(alive)) == (40, 2)
