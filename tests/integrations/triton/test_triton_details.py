"""What `why`, `ls`, `show` and a strict miss say of Triton's kernels."""

import pytest

from tests.integrations.triton.triton_nodes import IS_TRITON_3_4, TritonNode

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]

LAUNCH = "fake_gpu.plug_in()\nscale[(1,)](X, 32, 128)\n"


@pytest.fixture
def node(tmp_path):
    return TritonNode(tmp_path / "node")


def differences(explanation):
    return [(each["part"], each["old"], each["new"]) for each in explanation["differences"]]


def test_why_names_each_change_of_a_launch_and_ls_tells_the_variants_apart(node, cli):
    node.job(
        LAUNCH + "scale[(1,)](X, 32, 256)\n"
        "scale[(1,)](X, 32, 256, num_warps=8)\n"
        "scale[(1,)](X, 33, 256, num_warps=8)\n"
        "os.environ['TRITON_DISABLE_LINE_INFO'] = '1'\n"
        "scale.device_caches.clear()\n"
        "scale[(1,)](X, 33, 256, num_warps=8)\n"
    )
    said = [line.split(None, 1) for line in cli("why", *node.store).splitlines() if line.startswith("  ")]
    assert said == [
        ["environment", "(none) -> TRITON_DISABLE_LINE_INFO: true"],
        ["signature", "n i32, divisible by 16 -> i32"],
        ["options", "num_warps 4 -> 8"],
        ["constexprs", "BLOCK 128 -> 256"],
    ]
    variants = [row["variant"] for row in cli("ls", *node.store, "--json")]
    assert len(set(variants)) == 5
    assert "BLOCK=128 num_warps=4 n=i32:16" in variants
    assert all(variant in cli("ls", *node.store) for variant in variants)


def test_why_names_an_edit_of_a_helper_a_global_or_the_position(node, cli):
    def after(old, new):
        node.edit(old, new)
        node.job(LAUNCH)
        return differences(cli("why", "scale", *node.store, "--json")[0])

    node.job(LAUNCH)
    assert after("values * FACTOR", "values + FACTOR") == [
        ("called source", "    return values * FACTOR", "    return values + FACTOR")
    ]
    part = "other globals" if IS_TRITON_3_4 else "globals"
    assert after("constexpr(2)", "constexpr(30)") == [(part, "FACTOR: 2", "FACTOR: 30")]
    assert after("@triton.jit\ndef scale(", "\n@triton.jit\ndef scale(") == [("first line", "16", "17")]


def test_ls_marks_a_tuning_result_and_shortens_a_long_name_only_in_its_table(node, cli):
    name = "start_" + "x" * 120 + "_end"
    node.edit("def fill(", f"def {name}(")
    node.job(f"fake_gpu.plug_in()\ntriton.autotune(BLOCKS, ['n'])({name})[(1,)](X, 32)")
    rows = cli("ls", *node.store, "--json")
    assert [row["name"] for row in rows] == [name] * 3
    _, *lines = cli("ls", *node.store).splitlines()
    assert {line.split()[1] for line in lines} == {f"{name[:37]}...{name[-20:]}"}
    (marked,) = [line.split()[0] for line in lines if line.endswith("(tuning)")]
    assert [row["role"] for row in rows if row["id"].startswith(marked)] == ["tuning"]


def test_an_edit_of_a_source_too_long_for_the_index_is_still_a_line(node, cli):
    node.edit(
        "    offsets = tl.arange(0, BLOCK)\n", f"    # {'-' * 97}\n" * 200 + "    offsets = tl.arange(0, BLOCK)\n"
    )
    node.job(LAUNCH)
    node.edit("offsets < n", "offsets <= n")
    node.job(LAUNCH)
    (explanation,) = cli("why", "scale", *node.store, "--json")
    ((_, old, new),) = differences(explanation)
    assert new == old.replace("<", "<=")
    assert cli("show", explanation["id"], *node.store, "--json")["sources"]["scale.py"].count("\n") == 203


def test_show_has_the_source_the_registers_and_the_shared_memory_of_the_launch(node, cli):
    shared = node.job("fake_gpu.plug_in(80)\nprint(total[(1,)](X, 1024).metadata.shared)")
    (row,) = cli("ls", *node.store, "--json")
    (used,) = cli("show", row["id"], *node.store, "--json")["resources"]
    assert used["shared_bytes"] == shared > 0
    assert used["registers"] > 0
    shown = cli("show", row["id"], *node.store)
    assert shown.count("tl.store(x, tl.sum(") == 1
    assert "BLOCK: 1024" in shown


def test_a_strict_miss_names_the_constexpr_or_the_gpu(node, tmp_path):
    node.kernelcache("run", "--record", tmp_path / "r.kcb", *node.command(LAUNCH))
    fresh = TritonNode(tmp_path / "fresh", strict=True)

    def error(code):
        return fresh.kernelcache("run", *fresh.command(code), status=1, KERNELCACHE_BUNDLES=tmp_path / "r.kcb").stderr

    assert "constexprs  BLOCK 128 -> 256\nSearched" in error(LAUNCH.replace("128", "256"))
    elsewhere = error(LAUNCH.replace("plug_in()", "plug_in(80)"))
    assert "scale missed for sm_80" in elsewhere
    assert "sm_90 -> sm_80" in elsewhere
    assert f"--target sm_80,sm_90 --from {tmp_path}/r.kcb --import MODULE" in elsewhere
