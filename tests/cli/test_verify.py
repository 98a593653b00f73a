"""`run --verify`, on a user's own claims and on CUDA source."""

import json
import os
import sys

import pytest

import kernelcache as kc
from tests.artifacts import entries_in, record_files, write_bundle
from tests.nodes import FreshNode, script

PRELUDE = """
import os, pathlib, sys, tempfile
import kernelcache as kc

cache = kc.Cache()
# The key leaves it out, as a key with a hole does.
VALUE = os.environ.get("VALUE", "1")

def use(name, built=None, **options):
    with cache.claim(kc.Key({"kernel": name}), name=name, origin="mylib", **options) as claim:
        return (claim.entry or claim.publish(built or f"first\\nvalue {VALUE}\\nlast\\n".encode())).binary
"""


@pytest.fixture
def run(folder, tmp_path, cli, monkeypatch):
    """Runs code under `run`, and returns what `run` printed and its report."""
    monkeypatch.chdir(tmp_path)

    def run(code, *options, value="1", status=0):
        (tmp_path / "job.py").write_text(PRELUDE + code)
        monkeypatch.setenv("VALUE", value)
        printed = cli("run", "--report", "r.json", *options, "--", sys.executable, "job.py", status=status)
        return printed, json.loads((tmp_path / "r.json").read_text())

    return run


def verdicts(report):
    return {each["name"]: each["verdict"] for each in report["verify"]["entries"]}


def counts(report):
    return [report["verify"][name] for name in ("same", "different", "not_compared")]


def test_an_unchanged_job_passes_warm_and_strict_and_what_missed_is_stored(run, monkeypatch):
    code = "use('a'), use('a'), cache.get_or_compile(kc.Key({}), lambda: b'b')\nassert kc.stats().compiles == 2"
    _, cold = run(code, "--verify")
    assert (cold["misses"], counts(cold)) == (2, [0, 0, 0])
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    printed, warm = run(code, "--verify", "--require-warm")
    assert (warm["hits"], warm["misses"], warm["saved_seconds"], counts(warm)) == (2, 0, 0, [2, 0, 0])
    assert "verified: 2 same, 0 different, 0 not compared" in printed
    assert run("use('a')")[1]["verify"] is None


@pytest.mark.parametrize("options", ["", "accept=lambda entry: True", "lock=False"])
def test_a_wrong_entry_is_named_and_stays_while_the_job_gets_the_new_build(run, folder, cli, options):
    code = f"use('right', b'same'); assert all(VALUE.encode() in use('wrong', {options}) for _ in range(3))"
    run(code)
    before = [path.read_bytes() for path in record_files(folder)]
    printed, report = run(code, "--verify", "--record", "all.kcb", value="2\x1b[2J", status=1)
    assert verdicts(report) == {"wrong": "different", "right": "same"}
    assert "differs: wrong (mylib, " in printed
    assert "kernelcache:   -value 1\nkernelcache:   +value 2\\x1b[2J\n" in printed
    assert "-value 1" in cli("report")
    assert cli("runs", "--json")[0]["verify"] == {"same": 1, "different": 1, "not_compared": 0}
    assert [path.read_bytes() for path in record_files(folder)] == before
    assert not os.path.exists("all.kcb")
    run(f"{code}; sys.exit(7)", "--verify", value="2", status=7)


def test_what_cannot_be_compared_is_said_and_fails_nothing(run, monkeypatch):
    names = ("random", "bypassed", "retraced", "failed", "read")
    stamped = "use('stamped', b'code' + os.urandom(8), comparable=lambda entry: {'code': entry.binary[:4]})\n"
    others = "use('timed', role='tuning'), use('memo', role='memo')\n"
    old = "cache.insert(kc.Entry(kc.Key({}, '', 'old'), b'', name='old'))"
    run(f"[use(name) for name in {names}]\n{stamped}{others}{old}")
    code = """
def claim(name):
    return cache.claim(kc.Key({"kernel": name}), name=name)
use("random", comparable=lambda entry: None)
claim("bypassed").bypass("it read a clock"), claim("retraced").retrace("a collective ran"), claim("failed").release()
assert cache.get(kc.Key({"kernel": "read"})) and cache.claim(kc.Key({}, "", "new")).entry
assert b"value 1" in use("timed", role="tuning") and b"value 1" in use("memo", role="memo")
"""
    monkeypatch.setenv("KERNELCACHE_TOOLCHAIN", "any")
    printed, report = run(stamped + code, "--verify", "--require-warm", value="2")
    assert verdicts(report) == dict.fromkeys((*names, "timed", "old"), "not compared") | {"stamped": "same"}
    for cause in ("not repeatable", "it read a clock", "a collective ran", "given up", "looked up", "toolchain, old"):
        assert cause in printed


def test_a_stored_entry_that_the_comparison_cannot_read_differs(run):
    code = "use('a', VALUE.encode(), comparable=lambda entry: {'number': b'%d' % int(entry.binary)})"
    run(code, value="garbage")
    assert "cannot be read" in run(code, "--verify", status=1)[0]


def test_a_large_file_is_compared_and_the_new_build_outlives_its_file(run):
    code = """
with tempfile.TemporaryDirectory() as scratch, cache.claim(kc.Key({}), name="large") as claim:
    (path := pathlib.Path(scratch, "out")).write_bytes(bytes(20_000_000) + VALUE.encode())
    entry = claim.publish(path)
    path.write_bytes(b"")
assert entry.binary.endswith(VALUE.encode())
"""
    run(code)
    assert counts(run(code, "--verify")[1]) == [1, 0, 0]
    assert "first differ at offset 20000000" in run(code, "--verify", value="2", status=1)[0]


RANKS = """
import multiprocessing

def rank(number, barrier):
    with cache.claim(kc.Key({}), name="shared") as claim:
        assert claim.entry is None
        barrier.wait(60)
        claim.publish(b"2" if str(number) == VALUE else b"1")

if __name__ == "__main__":
    barrier = multiprocessing.get_context("spawn").Barrier(3)
    methods = enumerate(("fork", "spawn", "fork"))
    ranks = [multiprocessing.get_context(how).Process(target=rank, args=(at, barrier)) for at, how in methods]
    [each.start() for each in ranks], [each.join() for each in ranks]
    assert not any(each.exitcode for each in ranks)
"""


def test_ranks_compile_side_by_side_and_one_that_differs_is_enough(run):
    kc.Cache().insert(kc.Entry(kc.Key({}), b"1"))
    assert counts(run(RANKS, "--verify", value="none")[1]) == [1, 0, 0]
    assert counts(run(RANKS, "--verify", value="1", status=1)[1]) == [0, 1, 0]


def test_a_fresh_node_verifies_what_it_prefetches_from_a_remote(tmp_path):
    job = script(tmp_path, PRELUDE + "use('a'), use('b', b'same')")
    FreshNode(tmp_path / "first", job, remote=tmp_path / "remote").run()
    second = FreshNode(tmp_path / "second", job, remote=tmp_path / "remote")
    second.environment["VALUE"] = "2"
    with pytest.raises(AssertionError, match="differs: a "):
        second.kernelcache("run", "--verify", "--", second.python, second.script)
    assert "verified: 1 same, 1 different" in second.stderr
    assert "2 hits, 0 misses" in second.stderr


CUDA = """
from cuda.core import Program, ProgramOptions
from kernelcache.integrations.cuda_core import ProgramCache

def source(name):
    return '__device__ int n; extern "C" __global__ void %s(int* p) { *p = n++; }' % name

kc.compile_cuda(source("ours"), target="sm_90")
for kind in ("cubin", "ltoir"):
    options = ProgramOptions(arch="sm_90", link_time_optimization=kind == "ltoir" or None)
    Program(source("theirs"), "c++", options).compile(kind, cache=ProgramCache())
"""


def test_cuda_source_passes_and_a_wrong_cubin_in_a_bundle_is_named(run, tmp_path, monkeypatch):
    run(CUDA, "--record", "right.kcb")
    assert counts(run(CUDA, "--verify", "--require-warm")[1]) == [2, 0, 1]
    wrong = [kc.Entry(each.key, each.binary[:9] + b"?" + each.binary[10:]) for each in entries_in("right.kcb")]
    write_bundle("wrong.kcb", wrong)
    monkeypatch.setenv("KERNELCACHE_BUNDLES", "wrong.kcb")
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "empty"))
    printed, report = run(CUDA, "--verify", status=1)
    assert counts(report) == [0, 2, 1]
    assert "differs: ours (cuda, " in printed
    assert "first differ at offset 9" in printed
