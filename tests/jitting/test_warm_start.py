"""What must change an entry, what must not, and what a second process may touch."""

import shutil

import numpy as np
import pytest

import kernelcache as kc
from examples import train_mlp
from kernelcache.cli.commands.demo_workload import layernorm
from tests.backend import random
from tests.processes import ROOT, run

pytestmark = pytest.mark.usefixtures("unoptimized")

WATCHED = """
    started = []
    spawning = ("subprocess.Popen", "os.posix_spawn", "os.fork")
    sys.addaudithook(lambda event, args: event in spawning and started.append(event))
    from kernelcache.cli.commands.demo_workload import softmax
    x = np.ones((3, 4), "float32")
    hit = kc.jit(softmax).compile(x, target="sm_90").cache_hit
    value = float(kc.jit(softmax)(x)[0, 0])
    mapped = "libnvrtc" in open("/proc/self/maps").read()
    print(json.dumps({"hit": hit, "value": value, "mapped": mapped, "started": bool(started)} | kc.stats()._asdict()))
"""


def ids(executable):
    return [entry.id for entry in executable.entries]


def test_a_second_process_touches_no_compiler_even_if_the_folder_has_moved(folder, tmp_path):
    cold, _ = run(WATCHED)
    warm, warnings = run(WATCHED, env={"KERNELCACHE_DIR": shutil.move(folder, tmp_path / "a $HOME? 100% #odd é")})
    assert cold.items() >= {"hit": False, "mapped": True, "started": True, "compiles": 2, "value": 0.25}.items()
    assert warm.items() >= {"hit": True, "mapped": False, "started": False, "disk_hits": 2, "value": 0.25}.items()
    assert (warm["compiles"], warm["saved_seconds"], warnings) == (0, cold["compile_seconds"], "")


def test_the_example_matches_numpy_and_compiles_nothing_when_run_again(folder):
    code = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__'); print(kc.stats().compiles)"
    script = ROOT / "examples/train_mlp.py"
    assert run(code, script, "--steps", "1", "--batch", "4", "--hidden", "3")[0] > 0
    assert run(code, script)[0] == 0


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_other_batch_sizes_and_learning_rates_cause_no_further_compile(target, counted):
    """The sizes include every other size in the model, where a rule that compared them would slip."""
    step = kc.jit(train_mlp.train_step)
    shapes = {"w1": (20, 32), "b1": (32,), "gain": (32,), "shift": (32,), "w2": (32, 5), "b2": (5,)}
    params = {name: random(*shape) for name, shape in shapes.items()}
    moments = {name: (p * 0, p * 0) for name, p in params.items()}
    seen, compiles = set(), set()
    for batch in (2, 3, 4, 5, 20, 31, 32, 33, 100, 160, 640):
        arguments = params, moments, random(batch, 20), random(batch, 5), 1 / batch, batch
        executable = step.compile(*arguments, target=target)
        if target == "cpu":
            executable(*arguments)
        seen.add((executable.signature, *ids(executable)))
        compiles.add(counted("compiles"))
    assert len(seen) == len(compiles) == 1


def test_slice_bounds_and_equal_numbers_are_not_in_the_key():
    def windows(x, w, start, a, b):
        return (
            x[start:] * a + x[: len(x) - start] * b,
            x[:, : 6 - start].reshape(-1) * 2,
            x[:, : 6 - start] @ w[: 6 - start],
        )

    jitted = kc.jit(windows, static=("start", "a", "b"))
    cases = [(0, 1.0, 1.0), (1, 0.0, 2.0), (3, 2.0, 2.0)]
    assert len({tuple(ids(jitted.compile(random(6, 6), random(6, 2), *case))) for case in cases}) == 1


def test_hash_seeds_names_and_the_order_of_calls_give_the_same_entries(folder):
    code = """
    def {f}({x}, {p}):
        {h} = np.tanh({x} * {p}["{w}"] + {p}["b"])
        return {h} - {h}.mean(-1, keepdims=True), {h}.sum(0)
    calls = [lambda target: kc.jit({f}).compile(np.ones((3, 4)), {{"{w}": np.ones(4), "b": np.ones(4)}}, target=target),
             lambda target: kc.jit(np.exp).compile(np.ones(5), target=target)]
    targets = ["cpu", "sm_90"][::{order}]
    found = [entry.id for call in calls[::{order}] for target in targets for entry in call(target).entries]
    print(json.dumps([sorted(found), kc.stats().compiles]))
    """
    results = []
    for seed in range(3):
        names = {name: f"{name}{'_' * seed}" for name in "fxphw"}
        results.append(run(code.format(**names, order=(-1) ** seed), env={"PYTHONHASHSEED": seed})[0])
    found = results[0][0]
    assert results == [[found, len(found)], *[[found, 0]] * 2]


def test_whatever_changes_between_runs_gives_the_new_result(folder, tmp_path):
    code = """
    from helper import activation
    SCALE = {scale}
    def make(shift):
        return lambda x: [activation(x * SCALE) + shift, 1 / (x * {zero})]
    function, x = make({shift}), np.array([1.25], "{dtype}")
    print(json.dumps([repr(kc.jit(function)(x)), repr(function(x))]))
    """
    state = {"scale": 2, "helper": "x * x", "shift": 1, "dtype": "float32", "zero": "0.0"}
    changes = [{}, {"scale": 3}, {"helper": "x + x"}, {"shift": 7}, {"dtype": "float16"}, {"zero": "-0.0"}]
    results = set()
    for change in changes:
        state |= change
        (tmp_path / "helper.py").write_text(f"def activation(x):\n    return {state['helper']}\n")
        ours, numpys = run(code.format(**state), env={"PYTHONPATH": tmp_path, "PYTHONDONTWRITEBYTECODE": 1})[0]
        assert ours == numpys
        results.add(ours)
    assert len(results) == len(changes)


def test_an_op_a_dtype_an_axis_an_exponent_and_a_target_each_change_the_entry():
    x = random(4, 4)
    variants = [
        kc.jit(function).compile(array, target=target)
        for function, array, target in [
            (lambda x: (x**2).sum(0), x, "sm_90"),
            (lambda x: (x**2).max(0), x, "sm_90"),
            (lambda x: (x**2).sum(0), x.astype("d"), "sm_90"),
            (lambda x: (x**2).sum(1), x, "sm_90"),
            (lambda x: (x**3).sum(0), x, "sm_90"),
            (lambda x: (x**2).sum(0), x, "sm_90a"),
        ]
    ]
    assert len({ids(each)[0] for each in variants}) == len(variants)


def test_a_change_to_the_generator_or_the_planner_changes_the_entries(folder, tmp_path):
    """The edited file keeps its path, size and time."""
    copy = shutil.copytree(ROOT / "kernelcache", tmp_path / "kernelcache", ignore=shutil.ignore_patterns("*.pyc"))
    code = "print(json.dumps([each.id for each in kc.jit(lambda x: (x * x).sum()).compile(np.ones(3)).entries]))"
    options = {"cwd": tmp_path, "env": {"PYTHONDONTWRITEBYTECODE": 1}}
    found = [run(code, **options)[0]]
    for file, old, new in [
        ("codegen/c_dialect.py", "_LANES = 32", "_LANES = 16"),
        ("planning/fusion.py", "= 256", "= 1+0"),
    ]:
        (path := copy / "jitting" / file).write_text(path.read_text().replace(old, new))
        shutil.copystat(ROOT / "kernelcache/jitting" / file, path)
        found.append(run(code, **options)[0])
    assert found[0] != found[1] != found[2]


def test_both_targets_have_the_same_recipe():
    cpu, cuda = (kc.jit(layernorm).compile(random(4, 5), np.ones(5), 0.5, target=each) for each in ("cpu", "sm_80"))
    assert [entry.recipe for entry in cpu.entries] == [entry.recipe for entry in cuda.entries] != []
