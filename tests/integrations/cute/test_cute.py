"""The CuTe DSL's real compiler on fresh nodes, with no GPU. A job prints digests of the objects that it exports."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import kernelcache as kc
from tests.nodes import FreshNode, script
from tests.processes import TIMEOUT, require

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

JOB = Path(__file__).with_name("cute_job.py")
BITCODE = """
import sys
from llvmlite import binding

text = 'target triple = "nvptx64-nvidia-cuda" define i32 @bump(i32 %x) { %y = add i32 %x, NUMBER ret i32 %y }'
with open(sys.argv[1], "wb") as file:
    file.write(binding.parse_assembly(text.replace("NUMBER", sys.argv[2])).as_bitcode())
"""


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    require(find_spec("nvidia_cutlass_dsl"), "it needs the CuTe DSL; see `make test-cuda-torch`")
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")


@pytest.fixture
def new_node(tmp_path):
    return lambda name: FreshNode(tmp_path / name, JOB, remote=tmp_path / "remote")


def events_in(report):
    return [each for each in report["events"] if each["origin"] == "cute"]


def outcomes(node, *words):
    """Runs the job. Returns the lines that it printed, and the outcome of each compile."""
    output, report = node.run_reported(*words)
    assert not report["errors"], node.stderr
    return output.splitlines(), [each["outcome"] for each in events_in(report)]


def alone(node, *words):
    return node.run(*words, cached=False).splitlines()


def edit(node, old, new):
    script = Path(node.script)
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


def write_library(node, number):
    require(find_spec("llvmlite"), "it needs llvmlite, to write bitcode")
    subprocess.run([sys.executable, "-c", BITCODE, node.root / "job/bump.bc", str(number)], check=True, timeout=TIMEOUT)


def test_the_adapter_conforms():
    newer = (
        "from cutlass.base_dsl.compiler import Compiler; old = Compiler.compile\n"
        "Compiler.compile = lambda self, module, pipeline, *rest, fast=False, **more: old(self, module, pipeline)"
    )
    kc.check_adapter("cute", JOB, unknown_version=newer, timeout=TIMEOUT)


def test_a_fresh_node_exports_the_same_objects(new_node):
    words = "", "--enable-tvm-ffi --opt-level 2", "--gpu-arch sm_100a", "table", "linked"
    first, second = new_node("first"), new_node("second")
    write_library(first, 7)
    write_library(second, 7)
    second.move_the_environment()
    edit(second, "import hashlib", "# Every line has moved.\nimport hashlib")
    cold, missed = outcomes(first, *words)
    assert missed == ["miss"] * 5
    assert len(set(cold)) == 5
    assert outcomes(second, *words) == (cold, ["hit"] * 5)
    assert alone(second, *words) == cold


def test_an_edited_kernel_constant_library_or_option_misses(new_node):
    node = new_node("node")
    write_library(node, 7)
    before, _ = outcomes(node, "", "table", "linked")
    _, report = node.run_reported("--opt-level 1", "--ptxas-options=--maxrregcount=32", "--gpu-arch sm_80")
    options = events_in(report)
    assert [each["outcome"] for each in options] == ["miss"] * 3
    assert "opt-level 3 -> 1" in options[0]["reason"]
    assert "maxrregcount" in options[1]["reason"]

    write_library(node, 8)
    edit(node, "FACTOR = 2.0", "FACTOR = 2.0000002")
    edit(node, "LAST_IN_TABLE = 1.0", "LAST_IN_TABLE = 3.0")
    after, report = node.run_reported("", "table", "linked")
    assert [each["outcome"] for each in events_in(report)] == ["miss"] * 3
    assert after.splitlines() == alone(node, "", "table", "linked")
    assert not set(after.split()) & set(before)
    assert "link-libraries" in node.kernelcache("why", events_in(report)[2]["id"])


def test_a_variable_of_the_native_compiler_misses(new_node):
    node = new_node("node")
    outcomes(node, "")
    node.environment["NVVM_IR_VER_CHK"] = "0"
    assert outcomes(node, "")[1] == ["miss"]


def test_lines_count_where_the_code_holds_them(new_node):
    node, words = new_node("node"), ("--generate-line-info", "--enable-assertions")
    cold, _ = outcomes(node, *words)
    assert outcomes(node, *words) == (cold, ["hit", "hit"])
    edit(node, "import hashlib", "# Every line has moved.\nimport hashlib")
    moved, missed = outcomes(node, *words)
    assert missed == ["miss", "miss"]
    assert moved[0] != cold[0]


def test_a_hit_leaves_the_files_that_were_asked_for(new_node):
    kept = []
    for name, outcome in (("first", "miss"), ("second", "hit")):
        node = new_node(name)
        assert outcomes(node, f"--keep-ptx --keep-cubin --dump-dir={node.root / 'tmp'}")[1] == [outcome]
        kept.append({path.name: path.read_bytes() for path in node.root.glob("tmp/cutlass_scale*")})
    assert kept[0] == kept[1]
    assert sorted(Path(name).suffix for name in kept[0]) == [".cubin", ".ptx"]


def test_what_a_hit_could_not_do_is_bypassed(new_node):
    node = new_node("node")
    (options := node.root / "options").write_text("-O1")
    words = "--ptxas-options=-v", f"--ptxas-options=--options-file={options}", "remarks{ptx}"
    assert outcomes(node, *words)[1] == ["bypass"] * 3
    node.environment |= {"CUTE_DSL_KEEP": "ir,ptx", "CUTE_DSL_DUMP_DIR": str(node.root / "tmp")}
    assert set(outcomes(node, "")[1]) == {"bypass"}
    assert {".mlir", ".ptx"} <= {path.suffix for path in node.root.glob("tmp/*")}


def test_a_compiler_that_was_patched_first_is_bypassed(new_node):
    node = new_node("node")
    patch = """
import functools, kernelcache
from cutlass.base_dsl.compiler import Compiler
old = Compiler.compile
Compiler.compile = functools.wraps(old)(lambda *arguments, **options: old(*arguments, **options))
kernelcache.install()
HERE ="""
    edit(node, "HERE =", patch)
    assert alone(node, "")
    assert json.loads(node.kernelcache("ls", "--json")) == []
    assert "keeps its own cache" not in node.stderr


def test_the_dsls_own_folder_hides_nothing(new_node):
    node = new_node("node")
    assert "42" in alone(node, "called")
    assert list(node.root.glob("tmp/**/*.mlir"))
    for outcome in ("miss", "hit"):
        printed, found = outcomes(node, "called")
        assert "42" in printed
        assert found == [outcome]


def test_prewarm_builds_for_each_target(new_node, tmp_path):
    ci, bundle = new_node("ci"), tmp_path / "kernels.kcb"
    ci.environment |= {"KERNELCACHE_REMOTE": ""}
    del ci.environment["CUTE_DSL_ARCH"]
    ci.kernelcache("prewarm", "--target", "A100,H100", "-o", bundle, "--", ci.python, ci.script, "")
    for target in ("sm_80", "sm_90a"):
        node = new_node(target)
        node.environment |= {"CUTE_DSL_ARCH": target, "KERNELCACHE_BUNDLES": str(bundle)}
        assert outcomes(node, "")[1] == ["hit"]


def test_the_dsl_is_not_named_as_uncovered_where_it_is_only_imported(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, "import cutlass.cute"))
    node.environment["KERNELCACHE_ADAPTERS"] = "none"
    assert node.run_reported()[1]["not_covered"] == []
