"""All that decides a Triton kernel is in its key, and an entry that may lack some of it does not hit."""

import dataclasses
import json
import random

import pytest

from tests.artifacts import entries_in, write_bundle
from tests.integrations.triton.triton_nodes import TritonNode
from tools.vary import triton_settings

pytestmark = pytest.mark.slow

START = """
import re, types
fake_gpu.plug_in()
def stored(kernel, *arguments):
    built = kernel[(1,)](triton.MockTensor(tl.int32), *arguments)
    return int(re.search(r"arith.constant (\\d+)", built.asm["ttir"])[1])
"""
SCALED = (
    START
    + """
cfg = types.ModuleType("cfg")
cfg.SCALE = int(os.environ["SCALE"])
@triton.jit
def kernel(x):
    tl.store(x, cfg.SCALE)
print(stored(kernel))
"""
)
# Its digest is the same whichever function the name stands for.
BY_NAME = (
    START
    + """
maximum = getattr(tl, os.environ["FUNCTION"])
@triton.jit
def kernel(x):
    tl.store(x, maximum(3, 7))
print(stored(kernel))
"""
)


def recorded(node, code, bundle, **variables):
    node.kernelcache("run", "--record", bundle, *node.command(code), **variables)
    (kernel,) = (each for each in entries_in(bundle) if each.role == "kernel")
    return kernel


def as_without_globals(entry):
    """The entry as kernelcache 0.3.0 stored it on Python 3.13."""
    parts = {name: entry.key.parts[name] for name in ("triton key", "file")}
    return dataclasses.replace(entry, key=dataclasses.replace(entry.key, parts=parts), details={}, recipe=None)


@pytest.mark.interpreter
def test_a_kernel_that_reads_an_attribute_gets_each_value_and_never_an_entry_without_globals(fresh, tmp_path):
    write_bundle(
        old := tmp_path / "old.kcb", [as_without_globals(recorded(fresh(), SCALED, tmp_path / "r.kcb", SCALE=111))]
    )
    node = fresh()
    finished = node.kernelcache("run", *node.command(SCALED), SCALE=222, KERNELCACHE_BUNDLES=old)
    assert finished.stdout == "222\n"
    assert "adapter" not in finished.stderr
    assert fresh(strict=True).job(SCALED, SCALE=111) == 111


@pytest.mark.interpreter
def test_an_entry_without_globals_does_not_serve_a_kernel_whose_names_could_have_stood_for_others(fresh, tmp_path):
    wrong = as_without_globals(recorded(fresh(None), BY_NAME, tmp_path / "r.kcb", FUNCTION="minimum"))
    write_bundle(old := tmp_path / "old.kcb", [wrong])
    assert fresh().job(BY_NAME, FUNCTION="maximum", KERNELCACHE_BUNDLES=old) == 7
    for bundles in (old, ""):
        assert fresh(strict=True).job(BY_NAME, FUNCTION="maximum", KERNELCACHE_BUNDLES=bundles) == 7


def test_constexprs_that_print_alike_and_a_function_that_is_bound_again_have_their_own_entries(fresh):
    code = """
@triton.jit
def is_one(x, GIVEN: tl.constexpr):
    tl.store(x, 3 if GIVEN == 1 else 7)
@triton.jit
def three():
    return 3
@triton.jit
def seven():
    return 7
@triton.jit
def calls(x, UNUSED: tl.constexpr):
    tl.store(x, helper())
helper = three
if os.environ["FIRST"]:
    stored(calls, 1)
    helper = seven
print([stored(is_one, "1" if os.environ["FIRST"] else 1), stored(calls, 2)])
"""
    assert fresh().job(START + code, FIRST="yes") == [7, 7]
    assert fresh().job(START + code, FIRST="") == [3, 3]


def test_verify_passes_at_another_path_and_names_a_wrong_kernel(fresh, tmp_path):
    # An assertion puts the source's path in the cubin.
    code = SCALED.replace("    tl.store", "    tl.device_assert(tl.load(x) > 0, 'positive')\n    tl.store")
    entries = {scale: recorded(fresh(), code, tmp_path / "r.kcb", SCALE=scale, TRITON_DEBUG=1) for scale in (111, 222)}
    write_bundle(tmp_path / "wrong.kcb", [dataclasses.replace(entries[111], binary=entries[222].binary)])

    def verify(status, **variables):
        node = TritonNode(tmp_path / f"a longer path {status}", remote=tmp_path / "remote")
        words = "run", "--verify", "--report", "r.json", *node.command(code)
        finished = node.kernelcache(*words, status=status, SCALE=111, TRITON_DEBUG=1, **variables)
        assert finished.stdout == "111\n"
        report = json.loads((node.folder / "r.json").read_text())["verify"]
        return [report[name] for name in ("same", "different", "not_compared")], finished.stderr

    assert verify(0)[0] == [1, 0, 0]
    counts, printed = verify(1, KERNELCACHE_BUNDLES=tmp_path / "wrong.kcb")
    assert counts == [0, 1, 0]
    assert "differs: kernel (triton" in printed


def test_the_later_assembler_counts_only_for_a_gpu_that_uses_it(fresh, tmp_path):
    # FlashInfer's import sets this variable to the ptxas on PATH.
    code = """
        from kernelcache.integrations.triton.switches import compiler_conditions
        from triton.backends.compiler import GPUTarget
        fake_gpu.plug_in(80)
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        hits, signature = [], {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}
        for arch in (80, 100):
            triton.compile(triton.compiler.ASTSource(scale, signature, {"BLOCK": 128}), GPUTarget("cuda", arch, 32))
        print(json.dumps([hits, compiler_conditions()]))
    """
    hits, conditions = fresh().job(code)
    assert hits == [False, False]
    (script := tmp_path / "ptxas").write_text(f'#!/bin/sh\nexec {triton_settings.TOOLS / "ptxas-blackwell"} "$@"\n')
    script.chmod(0o755)
    assert fresh().job(code, TRITON_PTXAS_BLACKWELL_PATH=script) == [[True, False], conditions]


def test_no_setting_of_a_seeded_sample_changes_the_code_under_a_hit(tmp_path):
    everything = [each for each in triton_settings.variations() if each.target == ("cuda", "90")]
    chosen = [*random.Random(3).sample(everything, 3), *(each for each in everything if each.name == "a patched stage")]
    bench = triton_settings.Bench(tmp_path)
    verdicts = [bench.verdict(each) for each in chosen]
    assert not [each for each in verdicts if each.startswith("WRONG")]
    assert verdicts[-1] == "other code, and it was compiled"


def test_the_varying_tool_catches_a_knob_that_is_taken_out_of_the_key(tmp_path):
    (knob,) = (each for each in triton_settings.variations() if "disable_ptxas_opt" in each.name)
    assert triton_settings.Bench(tmp_path, without="nvidia.disable_ptxas_opt").verdict(knob) == "WRONG: the kernel hit"
