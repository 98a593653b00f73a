"""Helion's searches are shared. They run on a simulated card, whose timings differ from node to node."""

import shutil

import pytest

from tests.integrations.stand_in.cuda_nodes import profile_of
from tests.integrations.tuners.tuner_nodes import card_node, check_adapter, prewarm_node, tunings

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A node that has tuned three kernels, what it chose, and its run's report."""
    root = tmp_path_factory.mktemp("helion")
    code = "report(search=tune(), listed=tune(configs=LISTED), vllm=tune_vllms())"
    node = card_node(root / "cold", "helion", code, noise=1, remote=root / "remote")
    (chosen,), report = node.run_with()
    return root / "remote", code, chosen, report


@pytest.fixture
def fresh(tuned, tmp_path):
    """Makes nodes with a copy of that node's remote."""
    remote = shutil.copytree(tuned[0], tmp_path / "remote")
    return lambda code, name="fresh", **options: card_node(tmp_path / name, "helion", code, remote=remote, **options)


def test_the_adapter_conforms(tmp_path):
    newer = (
        "from helion.autotuner.base_search import BaseSearch; old = BaseSearch.autotune\n"
        "BaseSearch.autotune = lambda self, *, skip_cache=False, deep=False: old(self, skip_cache=skip_cache)"
    )
    code = "print(tune(configs=LISTED[:2])['chose'] in [each.config for each in LISTED])"
    check_adapter(tmp_path / "node", "helion", code, newer)


def test_a_fresh_node_times_nothing_and_compiles_nothing(tuned, fresh):
    _, code, cold, cold_report = tuned
    node = fresh(code, noise=2, strict=True)
    node.move_the_environment()
    (warm,), report = node.run_with()
    for name in ("search", "listed", "vllm"):
        assert cold[name]["timed"]
        assert warm[name] == {"timed": False, "chose": cold[name]["chose"]}
    assert (cold_report["timings"], report["timings"], report["misses"], report["errors"]) == (3, 0, 0, 0)
    assert cold_report["tuning_seconds"] > 0
    # Of a search's builds, only the winner is kept.
    assert node.names("--remote").count("_helion_silu_mul_fp8") == 1


def test_helions_folder_does_not_keep_a_revoked_config(fresh):
    node = fresh("""
        folder = os.environ["HOME"]
        timed = [tune(folder=folder)["timed"] for _ in range(2)]
        report(timed=timed, own=helion._utils.counters["autotune"]["cache_hit"])
    """)
    assert node.report().items() >= {"timed": [False, False], "own": 1}.items()
    node.kernelcache("revoke", *(row["id"] for row in tunings(node)))
    assert node.report().items() >= {"timed": [True, False], "own": 1}.items()


def test_a_changed_input_is_timed_again_and_why_names_it(fresh):
    node = fresh("""
        import helion_job, importlib
        timed = {"same": tune(), "seed": tune(autotune_random_seed=5)}
        timed["search"] = tune(count=3)
        timed["list"] = tune(configs=LISTED[:2])
        timed["space"] = tune(autotune_force_persistent=True)
        timed["alignment"] = tune(arguments=(matrix(offset=1),))
        timed["own key"] = tune(key=lambda x: 7)
        helion_job.allocate = lambda x: torch.zeros_like(x)
        timed["host helper"] = tune()
        helion_job.allocate, helion_job.activation = allocate, torch.sigmoid
        timed["helper"] = tune()
        helion_job.activation = activation
        path = Path(helion_job.__file__)
        path.write_text(path.read_text().replace("activation(x[tile])", "activation(x[tile]) + 1"))
        timed["edited"] = tune(importlib.reload(helion_job).activate)
        path.write_text(path.read_text().replace("activation(x[tile]) + 1", "activation(x[tile])"))
        timed["restored"] = tune(importlib.reload(helion_job).activate)
        timed["setting"] = tune(autotune_baseline_atol=0.5)
        report(kept=[name for name, each in timed.items() if not each["timed"]])
    """)
    assert node.report()["kept"] == ["same", "seed", "restored"]
    assert "autotune_baseline_atol None -> 0.5" in node.kernelcache("why", "activate", "--remote")


def test_the_users_choices_keep_their_meaning_and_a_misfit_is_refused(fresh):
    node = fresh("""
        import kernelcache as kc
        results = {"explicit": tune(config=LISTED[2])}
        os.environ["HELION_SKIP_CACHE"] = "1"
        results["skipped"] = tune()
        del os.environ["HELION_SKIP_CACHE"]
        results["own cache"] = tune(autotune_cache="StrictLocalAutotuneCache")
        results["own search"] = tune(autotuner_fn=lambda *given, count: helion.autotuner.FiniteSearch(*given, LISTED))
        results["forced"] = tune(force=True)
        results["after forced"] = tune()

        cache = kc.Adapter('helion').cache
        (entry,) = [cache.get(key) for key in cache.keys_with("search") if "Random" in key.parts["search"]]
        stored = json.loads(entry.binary)
        for name, change in {"indexing": {"indexing": "none such"}, "code": {"block_sizes": [2, 2]}}.items():
            content = json.dumps(stored | {"config": json.dumps(json.loads(stored["config"]) | change)})
            cache.insert(kc.Entry(entry.key, content.encode(), origin="helion", role="tuning"), replace=True)
            results[name] = tune()
        report(**results)
    """)
    results = node.report()
    assert results["explicit"] == {"timed": False, "chose": {"block_sizes": [16, 64]}}
    assert results["after forced"] == results["forced"] | {"timed": False}
    assert not results["own cache"]["timed"]
    assert all(results[name]["timed"] for name in ("skipped", "own search", "forced", "indexing", "code"))


def test_another_model_of_gpu_is_timed_and_a_search_that_ranks_make_together_is_not_shared(fresh):
    code = """
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        def in_group(x, group: "hl.ProcessGroupName"):
            out = torch.empty_like(x)
            for tile in hl.tile(x.size()):
                out[tile] = x[tile]
            return out
        def waiting(x, flags):
            for tile in hl.tile(x.size()):
                hl.atomic_cas(flags, tile, 0, 1)
        import helion.language as hl
        flags = torch.zeros(64, 64, device="cuda", dtype=torch.int32)
        tune(in_group, (matrix(), torch.distributed.group.WORLD.group_name), configs=LISTED[:2])
        tune(waiting, (matrix(), flags), configs=LISTED[:2])
        tune(configs=LISTED)
    """
    node = fresh(code, card=profile_of("H100")._replace(name="NVIDIA H200"))
    _, report = node.run_with()
    assert (report["timings"], [row["name"] for row in tunings(node)]) == (3, ["activate"])
    assert "H200" in node.kernelcache("why", "activate", "--remote")


def test_a_rehearsal_searches_nothing_and_bundles_a_real_choice_and_each_listed_config(tuned, tmp_path):
    code = f"""
        report(search=tune(folder={str(tmp_path / "own")!r}), listed=tune(configs=LISTED[1:]))
        if "KERNELCACHE_REHEARSAL" in os.environ:
            del os.environ["HELION_AUTOTUNER"]
            helion.kernel(activate, autotune_effort="full")(matrix())
    """
    ci = prewarm_node(tmp_path / "ci", "helion", code, remote=shutil.copytree(tuned[0], tmp_path / "remote"))
    assert "still time activate" in ci.prewarm()
    assert (len(tunings(ci, "--bundle", ci.bundle)), len(tunings(ci)), len(tunings(ci, "--remote"))) == (1, 1, 3)
    assert not list(tmp_path.rglob("*.best_config"))
    (result,), report = card_node(tmp_path / "card", "helion", code, bundle=ci.bundle, strict=True).run_with()
    assert result["search"] == tuned[2]["search"] | {"timed": False}
    assert result["listed"]["timed"]
    assert report["misses"] == 0


@pytest.mark.gpu
def test_on_a_card_the_shared_config_gives_the_right_numbers(tmp_path):
    code = """
        # Helion's usual search and workers, which import this script.
        if __name__ == "__main__":
            del os.environ["HELION_AUTOTUNER"]
            kernel, x = helion.kernel(activate, autotune_effort="quick", autotune_max_generations=1), matrix()
            is_right = torch.equal(kernel(x), torch.relu(x))
            report(chose=kernel.autotune((x,), force=False).config, is_right=is_right)
    """
    nodes = (card_node(tmp_path / name, "helion", code, card=None, remote=tmp_path / "remote") for name in "ab")
    ((cold,), first), ((warm,), second) = (node.run_with() for node in nodes)
    assert cold["is_right"]
    assert warm["is_right"]
    assert warm["chose"] == cold["chose"]
    assert (first["timings"], second["timings"], second["misses"]) == (1, 0, 0)
