"""A global that Triton's digest leaves out is in the key, or else the kernel is bypassed."""

import json

import pytest

from tests.integrations.triton.triton_nodes import IS_TRITON_3_4

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]

START = "from triton_globals import *\nfake_gpu.plug_in()\n"
ONE = START + "print(stored(module_int))"
needs_constexpr_functions = pytest.mark.skipif(IS_TRITON_3_4, reason="its constexpr functions are of another kind")


def counts(cli, node):
    stats = cli("stats", *node.store, "--json")
    return [stats["compiles"], stats["bypassed"]]


@needs_constexpr_functions
def test_each_way_to_read_a_global_gives_its_own_value_on_a_warm_and_a_fresh_node(fresh, cli):
    code = START + "print(json.dumps([stored(*each) for each in KNOWABLE]))"
    node = fresh()
    assert node.job(code, VALUE=3) == [3] * 15
    assert node.job(code, VALUE=7) == [7] * 15
    assert counts(cli, node) == [30, 0]
    other = fresh(strict=True)
    assert other.job(code, VALUE=3) == [3] * 15
    assert counts(cli, other) == [0, 0]


def test_a_strict_miss_why_and_ls_name_the_global_and_a_recording_has_the_new_value(fresh, cli, tmp_path):
    node = fresh()
    node.job(ONE, VALUE=3)
    strict = fresh(strict=True)
    error = strict.kernelcache("run", *strict.command(ONE), status=1, VALUE=7).stderr
    assert "other globals  cfg.PLAIN 3 -> 7\nSearched" in error
    node.kernelcache("run", "--record", tmp_path / "r.kcb", *node.command(ONE), VALUE=7)
    assert "other globals  cfg.PLAIN 3 -> 7" in cli("why", "module_int", *node.store)
    assert {row["variant"] for row in cli("ls", *node.store, "--json")} == {"cfg.PLAIN=3", "cfg.PLAIN=7"}
    assert fresh(remote=None, strict=True).job(ONE, VALUE=7, KERNELCACHE_BUNDLES=tmp_path / "r.kcb") == 7


def test_tritons_folder_never_gives_another_values_build_and_has_each_where_inductor_looks(fresh):
    code = """
    from triton.runtime.cache import FileCacheManager, _base32
    kernel = module_int[(1,)](X)
    usual = FileCacheManager(_base32(kernel.hash)).get_group("module_int.json")
    print(json.dumps([stored(module_int), open(usual["module_int.cubin"], "rb").read() == kernel.kernel]))
    """.replace("\n    ", "\n")
    node = fresh()
    assert node.job(START + code, VALUE=3, KERNELCACHE_ADAPTERS="-triton") == [3, True]
    assert node.job(START + code, VALUE=7) == [7, True]
    assert node.job(START + code, VALUE=3) == [3, True]


@needs_constexpr_functions
def test_a_value_that_cannot_be_known_is_bypassed_with_its_reason(fresh, cli):
    code = START + "print(json.dumps([stored(*each) for each in UNKNOWABLE]))"
    node = fresh(strict=True)
    for value in (3, 7):
        (node.folder / "value").write_text(str(value))
        finished = node.kernelcache("run", *node.command(code), VALUE=value, KERNELCACHE_LOG="info")
        assert json.loads(finished.stdout) == [value] * 3
    assert "it reads what open gives" in finished.stderr
    assert "it reads the whole module cfg through cfg" in finished.stderr
    assert "it reads the module os by an import in from_import" in finished.stderr
    assert counts(cli, node) == [0, 6]
    assert cli("ls", *node.store, "--json") == []


def test_a_kernel_whose_globals_triton_hashes_keeps_the_released_key(fresh, cli):
    node = fresh()
    # A variable of the script that a kernel's own variable hides is not read.
    node.edit("FACTOR = ", "offsets = open(__file__)\nFACTOR = ")
    node.job("fake_gpu.plug_in()\nscale[(1,)](X, 32, 128)")
    (row,) = cli("ls", *node.store, "--json")
    parts = cli("show", row["id"], *node.store, "--json")["parts"]
    assert parts.keys() - {"triton key", "file"} == ({"other globals"} if IS_TRITON_3_4 else set())


def test_a_tuning_result_serves_one_value(fresh):
    code = (
        START + "configs = [triton.Config({}, num_warps=count) for count in (1, 2)]\n"
        "triton.autotune(configs, [])(module_int)[(1,)](X)\nprint(len(fake_gpu.timed))"
    )
    node = fresh()
    assert [node.job(code, VALUE=value) for value in (3, 7)] == [2, 2]


def test_a_rebuild_says_that_a_global_is_not_as_recorded(fresh, tmp_path):
    node = fresh(remote=None)
    node.kernelcache("run", "--record", tmp_path / "r.kcb", *node.command(ONE), VALUE=3)
    words = "--target", "sm_80", "--from", tmp_path / "r.kcb", "--import", "triton_globals", "-o", tmp_path / "o.kcb"
    finished = node.kernelcache("prewarm", *words, VALUE=7)
    assert "not as recorded: module_int" in finished.stdout + finished.stderr
