"""That a plan's check passes only what a fresh node would hit, and that its build loses nothing."""

import dataclasses
import sys
from pathlib import Path

import pytest

from kernelcache.entries.signing import new_key_pair
from kernelcache.storage.bundle import Bundle
from tests.artifacts import write_bundle
from tests.remote_fixtures import _as_a_new_process, running  # noqa: F401
from tests.workflows.plans.plans import job, states, write_plan

pytestmark = pytest.mark.slow
OTHER_GPU = "kc.Cache().find(kc.Query(kc.Key({'other': '1'}, target='sm_80'), 'other', 'mylib')).obtain(build)"
MEMO = f"""
graph = kc.Query(kc.Key({{'graph': '1'}}, target=target), 'graph', 'mylib', role='memo')
kc.Cache().find(graph).obtain(lambda: [{OTHER_GPU}, b'graph'][1])
"""


@pytest.fixture(autouse=True)
def _in_a_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prewarm(cli, tmp_path):
    """Writes a plan of one job, or a list of them, and runs it."""

    def run(jobs, *options, status=0):
        plan = write_plan(tmp_path, *(jobs if isinstance(jobs, list) else [jobs]))
        return cli("prewarm", "--plan", plan, *options, status=status)

    return run


def names_in(bundle):
    return sorted(row.name for row in Bundle(bundle).rows())


def test_a_bundle_is_checked_without_the_remotes_entries_but_with_its_revocations(cli, prewarm, monkeypatch):
    prewarm(job("a"), "-o", "all.kcb")
    monkeypatch.setenv("KERNELCACHE_REMOTE", "remote")
    prewarm(job("a", MEMO))
    # A hit on the remote's memo would hide the kernel.
    assert "other misses" in prewarm(job("a", MEMO), "--check", "-o", "all.kcb", status=1)

    cli("revoke", "--name", "a", "--reason", "it gives NaN", "--dir", "another machine")
    assert "it gives NaN" in prewarm(job("a"), "--check", "-o", "all.kcb", status=1)
    # This machine has now seen the revocation, and no cell builds that entry again.
    monkeypatch.delenv("KERNELCACHE_REMOTE")
    assert "it gives NaN" in prewarm(job("a"), "--check", "-o", "all.kcb", status=1)
    assert "without 1 revoked" in prewarm(job("b"), "-o", "all.kcb")
    assert names_in("all.kcb") == ["b"]


def test_a_bundle_that_cannot_be_kept_whole_is_refused_before_anything_runs(prewarm, monkeypatch):
    prewarm(job("a"), "-o", "all.kcb")
    Path("builds").unlink()
    Path("cut.kcb").write_bytes((whole := Path("all.kcb").read_bytes())[:-30])
    assert "give another -o" in prewarm(job("b"), "-o", "cut.kcb", status=1)
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", "k" * 32)
    assert "not signed" in prewarm(job("b"), "-o", "all.kcb", status=1)
    assert (Path("all.kcb").read_bytes(), Path("builds").exists()) == (whole, False)


def test_where_entries_are_signed_a_plan_needs_a_key(prewarm, monkeypatch):
    private, public = new_key_pair()
    with monkeypatch.context() as patch:
        patch.setenv("KERNELCACHE_REMOTE", "remote")
        patch.setenv("KERNELCACHE_PRIVATE_KEY", private)
        prewarm(job("a"), "-o", "all.kcb")
    Path("builds").unlink()
    assert "all.kcb are signed" in prewarm(job("b"), "-o", "all.kcb", status=2)
    monkeypatch.setenv("KERNELCACHE_REMOTE", "remote")
    assert "KERNELCACHE_PRIVATE_KEY" in prewarm(job("b"), status=2)
    assert "KERNELCACHE_TRUSTED_KEYS" in prewarm(job("a"), "--check", status=2)
    monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", public)
    assert "KERNELCACHE_PRIVATE_KEY" in prewarm(job("b"), status=2)
    prewarm(job("a"), "--check")
    assert not Path("builds").exists()


def test_what_a_build_passes_its_check_passes_or_says_how_to(prewarm):
    statements = OTHER_GPU, "kc.Cache().bypass('it reads the clock')"
    assert "may_bypass = true" in prewarm(job("a", *statements), "-o", "all.kcb")
    assert names_in("all.kcb") == ["a", "other"]
    assert "may_bypass = true" in prewarm(job("a", *statements), "--check", "-o", "all.kcb", status=1)
    assert "warm, 1 left out" in prewarm(job("a", *statements, may_bypass=True), "--check", "-o", "all.kcb")


def test_a_check_needs_the_very_target_that_a_script_names(cli, prewarm, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", "remote")
    script = """import kernelcache as kc; kc.compile_cuda('extern "C" __global__ void k() {}', target="sm_80")"""
    cuda = {"name": "cuda", "command": [sys.executable, "-c", script]}
    prewarm(cuda, "-o", "all.kcb")
    assert {"sm_80", "sm_90"} <= {row.target for row in Bundle("all.kcb").rows()}
    cli("prune", "--remote", "--target", "sm_80")
    assert "misses: it was removed from the remote" in prewarm(cuda, "--check", status=1)


def test_a_failure_says_what_is_wrong_and_where(prewarm, tmp_path):
    (script := tmp_path / "build.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    commands = {"one word": ["sh build.sh"], "windows": ["./build.sh"], "fails": ["sh", "-c", "pwd; false"]}
    jobs = [{"name": name, "command": command} for name, command in commands.items()]
    one_word, windows, fails = prewarm(jobs, "-o", "all.kcb", "--json", status=1)["cells"]
    assert "each word by itself" in one_word["cause"]
    assert "CRLF" in windows["cause"]
    assert fails["output"] == str(tmp_path)


@pytest.mark.parametrize("kind", ["redis", "service"])
def test_what_a_plan_has_built_on_a_server_is_pinned_and_revoked_by_job(cli, prewarm, monkeypatch, running, kind):  # noqa: F811
    monkeypatch.setenv("KERNELCACHE_REMOTE", running(kind).fresh_url())
    prewarm([job("kept"), job("pruned")])
    cli("pin", "release", "--job", "kept")
    cli("prune", "--remote", "--max-size", "1")
    kept, pruned = prewarm([job("kept"), job("pruned")], "--check", "--json", status=1)["cells"]
    assert (kept["state"], "removed from the remote" in pruned["cause"]) == ("warm", True)
    cli("revoke", "--job", "kept", "--reason", "it gives NaN")
    assert states(prewarm(job("kept"), "--json")) == {("kept", "H100"): "built"}


def test_a_jax_job_fails_the_check_of_a_bundle_from_another_jaxlib(prewarm):
    script = "import jax, numpy; jax.jit(lambda x: x + x)(numpy.ones(3, 'float32'))"
    step = {"name": "step", "command": [sys.executable, "-c", script], "targets": ["cpu"]}
    prewarm(step, "-o", "new.kcb")
    entries = [record.entry for record in Bundle("new.kcb").records()]
    old = [dataclasses.replace(each, key=dataclasses.replace(each.key, toolchain="jaxlib 0.4.1")) for each in entries]
    write_bundle(Path("old.kcb"), old)
    prewarm(step, "--check", "-o", "new.kcb")
    (cell,) = prewarm(step, "--check", "-o", "old.kcb", "--json", status=1)["cells"]
    assert (cell["state"], "jaxlib 0.4.1 ->" in cell["cause"]) == ("cold", True), cell
