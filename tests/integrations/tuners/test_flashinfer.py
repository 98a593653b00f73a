"""FlashInfer's timings are shared. They are taken on a simulated card, and differ from node to node."""

import shutil

import pytest

from tests.integrations.stand_in.cuda_nodes import profile_of
from tests.integrations.tuners.tuner_nodes import card_node, check_adapter, prewarm_node, tunings

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

ALL = "report(own=tune(), gemm=tune_gemm(), managed=tune(context=managed()))"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The remote of a node that has tuned, what it chose, and its run's report."""
    root = tmp_path_factory.mktemp("flashinfer")
    (chosen,), report = card_node(root / "cold", "flashinfer", ALL, noise=1, remote=root / "remote").run_with()
    return root / "remote", chosen, report


@pytest.fixture
def fresh(tuned, tmp_path):
    """Makes a node with a copy of that remote."""
    remote = shutil.copytree(tuned[0], tmp_path / "remote")
    return lambda code, **options: card_node(tmp_path / "fresh", "flashinfer", code, remote=remote, noise=2, **options)


def test_the_adapter_conforms(tmp_path):
    newer = (
        "from flashinfer.autotuner import AutoTuner; old = AutoTuner.clear_cache\n"
        "AutoTuner.clear_cache = lambda self, deep=False: old(self)"
    )
    check_adapter(tmp_path / "node", "flashinfer", "print(tune()['chose'] in range(len(BLOCKS)))", newer)


def test_a_fresh_node_times_nothing_and_chooses_the_same(tuned, fresh):
    _, cold, cold_report = tuned
    (warm,), report = fresh(ALL).run_with()
    for name in ("own", "gemm", "managed"):
        assert cold[name]["timed"]
        assert warm[name] == {"timed": False, "chose": cold[name]["chose"]}
    assert (report["timings"], report["errors"]) == (0, 0)
    assert cold_report["timings"] >= 12
    assert cold_report["tuning_seconds"] > 0


def test_flashinfers_own_files_do_not_keep_a_revoked_result(fresh):
    node = fresh("""
        path = os.environ["HOME"] + "/results.json"
        file = tune(context=lambda: autotune(cache=path), dtype=torch.float16)
        results = {"folder": tune(context=managed()), "file": file}
        report(timed=[name for name, each in results.items() if each["timed"]])
    """)
    assert node.report()["timed"] == ["file"]
    node.kernelcache("revoke", *(row["id"] for row in tunings(node)))
    assert node.report()["timed"] == ["folder", "file"]
    assert "results.json has a revoked result" in node.stderr


def test_a_changed_input_is_timed_again_and_a_failing_winner_is_refused(tuned, fresh):
    winner = tuned[1]["gemm"]["chose"]
    node = fresh(
        f"""
        import flashinfer, flashinfer_job, importlib, pathlib, kernelcache as kc
        from kernelcache.integrations import flashinfer as adapter, tuning_inputs
        timed = {{"same": tune(), "fewer sizes": tune_gemm(rows=(16,))}}
        timed["no cache"] = tune(context=managed(persistent_cache=False))
        timed["more sizes"] = tune_gemm(rows=(16, 64))
        timed["runner's setting"] = tune_gemm(enable_pdl=False)
        BLOCKS.reverse()
        timed["tactics"] = tune()
        BLOCKS.reverse()
        flashinfer_job.block_of = lambda tactic: 64
        timed["helper"] = tune()
        flashinfer_job.block_of = block_of
        os.environ["FLASHINFER_EXTRA_CUDAFLAGS"] = "-O1"
        timed["variable"] = tune_gemm()
        del os.environ["FLASHINFER_EXTRA_CUDAFLAGS"]
        AutoTuner.get().clear_cache()
        timed["cleared"] = tune(is_new=False)
        timed["after cleared"] = tune()
        # The default tile, which FlashInfer builds before it times any, has to work.
        gemm._select_bf16_fp4_tile_shape = lambda *_: ((8, 64, 64), (2, 2, 1))
        broken.add({winner})
        other = tune_gemm(rows=(16,))["chose"]
        path = pathlib.Path(flashinfer_job.__file__)
        for name, old, new in ("edited", "* 2,", "* 2 + 1,"), ("restored", "* 2 + 1,", "* 2,"):
            path.write_text(path.read_text().replace(old, new))
            timed[name] = tune(importlib.reload(flashinfer_job).Doubling())
        # FlashInfer is for a while a checkout with other files.
        for name, flashinfer.__file__ in ("build", str(path)), ("first build", flashinfer.__file__):
            tuning_inputs.build_of.cache_clear(), adapter._libraries.cache_clear()
            timed[name] = tune()
        for key in adapter.ADAPTER.cache.keys_with("runners"):
            entry = kc.Entry(key, b'{{"0 0 #1": NaN}}', origin="flashinfer", role="tuning")
            adapter.ADAPTER.cache.insert(entry, replace=True)
        timed["damaged"], timed["replaced"] = tune(), tune()
        timed["dtype"] = tune(dtype=torch.float16)
        report(kept=[name for name, each in timed.items() if not each["timed"]], other=other)
    """
    )
    result = node.report()
    assert result["kept"] == ["same", "fewer sizes", "after cleared", "restored", "first build", "replaced"]
    assert result["other"] not in (winner, 8)
    assert "float16" in node.kernelcache("why", "doubling", "--remote")


def test_another_model_of_gpu_is_timed_and_a_runner_that_may_wait_is_not_shared(fresh):
    code = """
        class Meeting(Doubling):
            def forward(self, inputs, tactic=-1):
                if torch.distributed.is_initialized():
                    torch.distributed.barrier()
        report(own=tune(), meeting=[tune(Meeting())["timed"] for _ in range(2)])
    """
    result = fresh(code, card=profile_of("H100")._replace(name="NVIDIA H200")).report()
    assert result["own"]["timed"]
    assert result["meeting"] == [True, True]


def test_one_set_of_inputs_is_freed_before_the_next_is_made(fresh):
    code = """
        import weakref
        made, alive, prepare = [], [], AutoTuner._prepare_input_tensors
        def noting(*arguments):
            alive.append(sum(each() is not None for each in made))
            tensors = prepare(*arguments)
            made.append(weakref.ref(tensors[0]))
            return tensors
        AutoTuner._prepare_input_tensors = noting
        report(timed=tune()["timed"], alive=alive)
    """
    assert fresh(code).report() == {"timed": False, "alive": [0, 0]}


def test_ranks_agree_when_only_one_of_them_has_the_timings(tmp_path):
    code = f"""
        import subprocess
        rank = len(sys.argv) - 1
        other = None if rank else subprocess.Popen([sys.executable, __file__, 'second'])
        os.environ["KERNELCACHE_DIR"] = {str(tmp_path)!r} + f"/store {{rank}}"
        join_group(rank, {str(tmp_path / "meeting")!r})
        cold, warm = tune(), tune()
        nested = [tune(Nesting())["timed"] for _ in range(2)]
        if rank:
            os.environ["KERNELCACHE_DIR"] += " again"
        report(rank=rank, cold=cold, warm=warm, nested=nested, mixed=tune())
        torch.distributed.barrier()
        sys.exit(other and other.wait())
    """
    results, _ = card_node(tmp_path / "ranks", "flashinfer", code, noise=3).run_with()
    first, second = sorted(results, key=lambda each: each["rank"])
    assert first["warm"] == second["warm"] == first["cold"] | {"timed": False}
    assert (first["mixed"]["timed"], second["mixed"]["timed"]) == (False, True)
    assert first["nested"] == second["nested"] == [True, True]
    assert first["mixed"]["chose"] == second["mixed"]["chose"]


def test_a_rehearsal_builds_each_tactic_and_leaves_no_result(tmp_path):
    code = f"""
        tune(context=lambda: autotune(cache={str(tmp_path / "own/configs.json")!r}))
        tune(context=managed(cache_root={str(tmp_path / "own")!r}))
    """
    ci = prewarm_node(tmp_path / "ci", "flashinfer", code)
    assert "doubling" in ci.prewarm()
    assert [row["name"] for row in ci.bundled()].count("double") == 3
    assert not tunings(ci)
    assert not [row for row in ci.bundled() if row["role"] == "tuning"]
    assert not list(tmp_path.glob("own/**/*.json"))


@pytest.mark.gpu
def test_on_a_card_the_shared_tactic_gives_the_right_numbers(tmp_path):
    code = """
        own, x = tune(), torch.randn(512, device="cuda")
        report(own=own, is_right=torch.equal(Doubling()([x], tactic=own["chose"]), x * 2))
    """
    nodes = (card_node(tmp_path / name, "flashinfer", code, card=None, remote=tmp_path / "remote") for name in "ab")
    cold, warm = (node.report() for node in nodes)
    assert cold["own"]["timed"]
    assert warm["own"] == cold["own"] | {"timed": False}
    assert cold["is_right"]
    assert warm["is_right"]
