"""Autotuning results travel between nodes with no change to the program."""

import pytest

from tests.integrations.triton.triton_nodes import IMPORTS, TritonNode

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]

REPORT = "\nprint(json.dumps([len(fake_gpu.timed), fake_gpu.launched[-1][0]]))"


def tuning(arguments="", gpu="fastest=128", launch="X, 32"):
    """Code that tunes `fill`, and prints how many configs it timed and the BLOCK that it chose."""
    return f"fake_gpu.plug_in({gpu})\ntriton.autotune(BLOCKS, ['n'], {arguments})(fill)[(1,)]({launch})" + REPORT


def test_a_fresh_node_times_nothing_and_each_model_of_gpu_keeps_its_own_result(fresh, cli):
    assert fresh().job(tuning()) == [2, 128]
    node = fresh(strict=True)
    assert node.job(tuning("cache_results=True", "fastest=64")) == [0, 128]
    assert node.job(tuning("cache_results=True", "name='Model B', fastest=64")) == [2, 64]
    assert sorted(row["role"] for row in cli("ls", *node.store, "--json")) == ["kernel", "kernel", "tuning", "tuning"]
    assert not list(node.triton_folder.rglob("*.autotune.json"))


def test_the_user_can_turn_it_off(fresh):
    node = fresh()
    node.job(tuning())
    assert node.job(tuning(gpu="fastest=64"), TRITON_CACHE_AUTOTUNING=0) == [2, 64]
    assert node.job("triton.knobs.autotuning.cache = False\n" + tuning(gpu="fastest=64")) == [2, 64]
    assert node.job(tuning("cache_results=False", "fastest=64")) == [2, 64]
    assert node.job(tuning(gpu="fastest=64")) == [0, 128]


def test_install_reaches_autotuners_that_exist_already_and_respects_their_choice(fresh):
    code = "import kernelcache\nkernelcache.install()\nfake_gpu.plug_in()\nlaunch_mapped()\nprint(len(fake_gpu.timed))"

    def timed(setting):
        node = fresh()
        node.edit('key=["n"]', 'key=["n"]' + setting)
        node.script = node.command(code)[-1]
        return int(node.run(cached=False))

    assert [timed(""), timed(""), timed(", cache_results=False")] == [2, 0, 2]


def test_what_tritons_own_files_cannot_hold_is_shared_and_its_hooks_still_run(fresh):
    code = """
    fake_gpu.plug_in(fastest=128)
    calls = []
    X.zero_ = lambda: calls.append("zeroed")
    configs = [
        triton.Config({"BLOCK": block, "KIND": tl.float16, "ENDS": (1, 2)}, pre_hook=lambda _: calls.append("hook"))
        for block in (64, 128)
    ]
    tuner = triton.autotune(configs, ["n", "F"], reset_to_zero=["x"])(mapped.fn)
    tuner[(1,)](X, 32, scaled)
    print(json.dumps([len(fake_gpu.timed), tuner.best_config is configs[1], calls[-2:]]))
    """
    assert fresh().job(code) == [2, True, ["zeroed", "hook"]]
    assert fresh(strict=True).job(code) == [0, True, ["zeroed", "hook"]]


def test_another_constexpr_is_tuned_anew_though_tritons_own_file_has_a_result_and_why_says_so(fresh, cli):
    node = fresh()
    node.job(tuning(), TRITON_CACHE_AUTOTUNING=1, KERNELCACHE_ADAPTERS="none")
    assert list(node.triton_folder.rglob("*.autotune.json"))
    for value, fastest in ((5, 64), (6, 128)):
        code = tuning(gpu=f"fastest={fastest}", launch=f"X, 32, VALUE={value}")
        assert node.job(code, TRITON_CACHE_AUTOTUNING=1) == [2, fastest]
    assert "tuned for  VALUE 5 -> 6" in cli("why", "fill", *node.store)


def test_the_manager_alone_shares_the_result_of_the_call_that_imports_it(fresh):
    def run_alone(fastest):
        node = fresh()
        node.script = node.command(tuning("cache_results=True", f"fastest={fastest}"))[-1]
        node.environment["TRITON_CACHE_MANAGER"] = "kernelcache.integrations.triton:TritonCacheManager"
        return node.run(cached=False)

    assert [run_alone(128), run_alone(64)] == ["[2, 128]\n", "[0, 128]\n"]


def test_a_winner_that_cannot_run_this_launch_is_not_used(fresh):
    code = """
    fake_gpu.plug_in(fastest=1024, shared=int(os.environ["SHARED"]))
    configs = [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 1024})]
    triton.autotune(configs, [])(total)[(1,)](X)
    print(fake_gpu.launched[-1][0])
    """
    assert fresh().job(code, SHARED=100_000) == 1024
    assert fresh().job(code, SHARED=0) == 32


def test_timings_of_launches_that_did_not_run_are_not_shared(fresh):
    fresh().job(
        "fake_gpu.plug_in()\n"
        + "triton.autotune(BLOCKS, ['n'], do_bench=lambda *_, **__: [1.0])(fill).run(X, 32, grid=(1,), warmup=True)"
    )
    assert fresh().job(tuning()) == [2, 128]


def test_a_recording_on_a_tuned_node_has_every_config(fresh, tmp_path, cli):
    code = "BLOCKS.append(triton.Config({'BLOCK': 256}))\n"
    node = fresh()
    node.job(code + tuning())
    finished = node.kernelcache("run", "--record", tmp_path / "r.kcb", *node.command(code + tuning()))
    assert finished.stdout == "[0, 128]\n"
    other = TritonNode(tmp_path / "other", strict=True)
    assert other.job(code + tuning(gpu="name='Model B', fastest=64"), KERNELCACHE_BUNDLES=tmp_path / "r.kcb") == [2, 64]


def test_an_autotuner_that_is_not_recognised_runs_as_before_with_one_warning(fresh):
    change = """
import kernelcache, triton
from triton.runtime.autotuner import Autotuner
Autotuner.check_disk_cache = lambda self, something, new: None
kernelcache.install()
"""
    node = fresh()
    words = node.command(tuning(), imports=change + IMPORTS)
    finished = node.kernelcache("run", "--", "env", "_KERNELCACHE_WATCHED=", *words[1:])
    warning, _, table, *_, summary = finished.stderr.splitlines()
    assert table.startswith("kernelcache: origin")
    assert finished.stdout == "[2, 128]\n"
    assert "Autotuner.check_disk_cache of Triton" in warning
    assert "2 misses" in summary


def test_with_several_ranks_a_benchmark_that_runs_the_users_code_is_never_skipped(fresh):
    code = """
    fake_gpu.plug_in()
    def nothing(*args, **kwargs):
        pass
    def bench(launch, quantiles):
        return triton.runtime.driver.active.get_benchmarker()(launch, quantiles)
    hooked = [triton.Config(config.kwargs, num_warps=config.num_warps, pre_hook=nothing) for config in BLOCKS]
    X.zero_ = nothing
    tuners = {
        "plain": triton.autotune(BLOCKS, ["n"]),
        "reset_to_zero": triton.autotune(BLOCKS, ["n"], reset_to_zero=["x"]),
        "cached": triton.autotune(BLOCKS, ["n"], cache_results=True),
        "do_bench": triton.autotune(BLOCKS, ["n"], do_bench=bench),
        "cached do_bench": triton.autotune(BLOCKS, ["n"], do_bench=bench, cache_results=True),
        "pre_hook": triton.autotune(BLOCKS, ["n"], pre_hook=nothing),
        "post_hook": triton.autotune(BLOCKS, ["n"], post_hook=nothing),
        "config hook": triton.autotune(hooked, ["n"]),
        "pre-run hook": lambda kernel: kernel.add_pre_run_hook(nothing) or triton.autotune(BLOCKS, ["n"])(kernel),
    }
    timed = []
    for number, (name, tuner) in enumerate(tuners.items(), 1):
        fake_gpu.timed.clear()
        tuner(fill)[(1,)](X, 32 * number)
        timed += [name] if fake_gpu.timed else []
    print(json.dumps(timed))
    """
    with_users_code = ["do_bench", "cached do_bench", "pre_hook", "post_hook", "config hook", "pre-run hook"]
    assert fresh().job(code, WORLD_SIZE=2) == ["plain", "reset_to_zero", "cached", *with_users_code]
    # The ranks have published none of those, and a single process does.
    assert fresh().job(code, WORLD_SIZE=1) == with_users_code
    # Here only torch.distributed knows of the ranks. Importing the real one would take longer than this whole test.
    group = """
    import types
    sys.modules["torch.distributed"] = types.SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_world_size=lambda: 2
    )
    """
    assert fresh(strict=True).job(group + code) == with_users_code


def test_with_no_sign_of_ranks_only_a_benchmark_in_which_none_can_wait_is_skipped(fresh):
    code = """
    from triton_benchmarks import LOCAL, WAITING
    fake_gpu.plug_in()
    timed = []
    for name, launch in (LOCAL | WAITING).items():
        fake_gpu.timed.clear()
        launch()
        timed += [name] if fake_gpu.timed else []
    print(json.dumps([timed, list(WAITING)]))
    """
    node = fresh()
    node.job(code)
    timed, waiting = node.job(code)
    assert timed == waiting


@pytest.mark.gpu
def test_a_fresh_node_times_nothing_on_a_gpu(cupy_on_gpu, fresh):
    pytest.importorskip("torch")
    code = """
    import torch, triton.testing
    timed = []
    def bench(launch, quantiles):
        timed.append(triton.testing.do_bench(launch, quantiles=quantiles))
        return timed[-1]
    x = torch.zeros(128, device="cuda")
    triton.autotune(BLOCKS, ["n"], do_bench=bench)(fill)[(1,)](x, 32)
    print(json.dumps([len(timed), x[0].item()]))
    """
    assert fresh(with_torch=True).job(code) == [2, 1.0]
    assert fresh(with_torch=True, strict=True).job(code) == [0, 1.0]
