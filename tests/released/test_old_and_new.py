"""This version beside the real kernelcache 0.2.0, taken from git's history."""

import subprocess
import sys
import textwrap

import pytest

import kernelcache as kc
from tests import servers
from tests.artifacts import binary, entry, key
from tests.cli.test_run import under_run
from tests.processes import ROOT, require, run

RELEASE = "8e0745a"
# A traced kernel hits only while its source is the same. That of the CPU is not, and is rebuilt from its recipe.
KERNELS = """
    kc.jit(lambda x: x * 2).compile(np.ones((3, 4), "float32"), target="sm_90")
    kc.jit(np.exp).compile(np.ones(3), target="sm_90")
    kc.compile_cuda("__global__ void k() {}", target="sm_90")
    kc.Cache().get_or_compile(key("own"), lambda: entry("own", 300_000))
    print(kc.stats().compiles)
"""


@pytest.fixture(scope="session")
def old_tree(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "kernelcache"], cwd=ROOT, capture_output=True)
    require(archive.returncode == 0, f"git's history does not have {RELEASE}")
    tree = tmp_path_factory.mktemp("0.2.0")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", tree], check=True)
    return tree


@pytest.fixture
def old(old_tree, folder):
    """Runs code with 0.2.0, and returns what it prints."""

    def run_old(code, *args, **variables):
        variables = {f"KERNELCACHE_{name.upper()}": value for name, value in variables.items()}
        code = f"assert kc.__version__ == '0.2.0'\n{textwrap.dedent(code)}"
        result, warnings = run(code, *args, env=variables | {"PYTHONPATH": old_tree}, cwd=old_tree)
        assert warnings == ""
        return result

    return run_old


def old_command(old, *words, **variables):
    code = "from kernelcache.cli.main import main\nsys.stdout = open(os.devnull, 'w')\nmain(sys.argv[1:])"
    return old(code, *words, **variables)


def test_its_recipes_rebuild_into_the_kernels_that_this_version_asks_for(old, tmp_path):
    step = """
        def layernorm(x, gain):
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain

        def step(x, half):
            half **= 2
            return layernorm(np.where(x > 0, x, half), x[1]), x.mean(0)

        arguments = np.arange(12, dtype="float32").reshape(3, 4), np.full(4, 3, "float16")
    """
    old(step + "    print(kc.jit(step).compile(*arguments, target='sm_80').launch_count)")
    old_command(old, "export", tmp_path / "old.kcb")
    cache = kc.Cache(tmp_path / "rebuilt")
    assert not kc.prewarm(["cpu", "sm_90"], from_bundle=tmp_path / "old.kcb", cache=cache).left_out
    use = """
        kc.jit(step).compile(*arguments, target="sm_90")
        expected = step(*[each.copy() for each in arguments])
        print(json.dumps([np.allclose(*pair) for pair in zip(kc.jit(step)(*arguments), expected)]))
    """
    assert run(step + use, env={"KERNELCACHE_DIR": tmp_path / "rebuilt", "KERNELCACHE_STRICT": 1}) == ([True, True], "")


def test_its_store_and_its_signed_bundle_hit_in_strict_mode(old, folder, tmp_path, cli):
    assert old(KERNELS) == 4
    old_command(old, "export", tmp_path / "old.kcb", signing_key="k")
    strict = {"KERNELCACHE_STRICT": 1, "KERNELCACHE_SIGNING_KEY": "k"}
    assert run(KERNELS, env=strict) == (0, "")
    from_bundle = {"KERNELCACHE_DIR": tmp_path / "empty", "KERNELCACHE_BUNDLES": tmp_path / "old.kcb"}
    assert run(KERNELS, env=strict | from_bundle) == (0, "")
    assert sorted(row["origin"] for row in cli("ls", "--json")) == ["", "cuda", "jit", "jit"]
    assert cli("verify", "--json").items() >= {"checked": 4, "damaged": []}.items()
    cli("export", tmp_path / "new.kcb")
    assert "Imported 4" in cli("import", tmp_path / "new.kcb", "--dir", tmp_path / "imported")


def test_on_one_folder_neither_harms_the_other(old, cli):
    kc.Cache().insert(entry("new")), kc.Cache().insert(entry("both"))
    old("[kc.Cache().insert(entry(name)) for name in ('old', 'both')]")
    old_command(old, "verify", "--fix"), old_command(old, "prune")
    cli("verify", "--fix"), cli("prune")
    assert old("print(json.dumps([key(name) in kc.Cache() for name in ('old', 'both')]))") == [True, True]
    assert sorted(row["name"] for row in cli("ls", "--json")) == ["both", "new", "old"]
    assert len(kc.Cache()) == 3
    cli("rm", key("both").id)
    assert key("both") not in kc.Cache()
    old_command(old, "clear", "--yes")
    assert [row["name"] for row in cli("ls", "--json")] == ["new"]


def test_the_size_limit_covers_both_and_takes_the_least_recently_used(old, cli):
    old("[kc.Cache().insert(entry(name, 10_000)) for name in 'abcd']")
    kc.Cache().get(key("a"))
    for name in "ef":
        kc.Cache(max_size=45_000).insert(entry(name, 10_000))
    assert sorted(row["name"] for row in cli("ls", "--json")) == ["a", "d", "e", "f"]


def test_on_one_remote_neither_harms_the_other(old, url, node, uploaded, tmp_path, monkeypatch):
    node(url).insert(entry("both"))
    uploaded()
    old("[kc.Cache().get_or_compile(key(name), lambda: entry(name)) for name in ('old', 'both')]", remote=url)
    look = "print(json.dumps([key(name) in kc.Cache() for name in ('old', 'both')]))"
    assert old(look, remote=url, dir=tmp_path / "fresh") == [True, True]
    assert [node(url, strict=True).get(key(name)).binary for name in ("old", "both")] == [binary("old"), binary("both")]
    assert node(url, toolchain="any").get(key("old", toolchain="other"))
    remote = servers.connect(url)
    assert set(remote.entries()) == {key("old").id, key("both").id}
    remote.remove(remote.entries())
    assert remote.list() == []


@pytest.mark.parametrize(("job_key", "service_key", "hits"), [(None, "", True), ("k", "k", True), ("k", "", False)])
def test_an_old_job_uses_the_new_service(old, node, uploaded, tmp_path, job_key, service_key, hits):
    environment = {"KERNELCACHE_SIGNING_KEY": service_key} if service_key else {}
    job = "kc.Cache().get_or_compile(key('a'), lambda: entry('a', 300_000)); print(kc.stats().remote_hits)"
    with servers.Service(tmp_path / "server", env=environment) as service:
        node(service.url, signing_key=job_key).insert(entry("a", 300_000))
        node(service.url, signing_key=job_key).claim(key("b"), accept=bool).publish(b"a sibling, which it cannot hold")
        uploaded()
        found = [old(job, remote=service.url, signing_key=job_key, dir=tmp_path / each) for each in ("first", "second")]
        assert found == [hits, 1]
        old_command(old, "pull", service.url, signing_key=job_key)
        assert node(service.url, signing_key=job_key).get(key("a"))
        assert service.request("GET", "/v1/entries")[2]["kernelcache-format"] == "1"


def test_a_new_job_uses_the_old_service(old, old_tree, node, uploaded, tmp_path, cli, caplog):
    with servers.Service(
        tmp_path / "server", env={"PYTHONPATH": str(old_tree), "KERNELCACHE_SIGNING_KEY": "k"}
    ) as service:
        assert service.request("GET", "/v2/entries")[0] == 404
        node(service.url, signing_key="k").insert(entry("a", 300_000))
        uploaded()
        assert node(service.url, signing_key="k").get(key("a")).binary == binary("a", 300_000)
        assert old("print(len(kc.Cache().get(key('a')).binary))", remote=service.url) == 300_000
        assert [row["name"] for row in cli("ls", "--remote", service.url, "--json")] == ["a"]
    assert not caplog.records


@pytest.mark.parametrize("place", ["directory", "bundles", "remote"])
def test_on_its_data_strict_mode_only_warns_of_what_it_never_cached(old, folder, tmp_path, caplog, place):
    old("kc.Cache().insert(entry('a'))", remote=tmp_path / "nfs")
    old_command(old, "export", tmp_path / "old.kcb")
    places = {"directory": folder, "bundles": tmp_path / "old.kcb", "remote": tmp_path / "nfs"}
    cache = kc.Cache(**{"directory": tmp_path / "empty", place: places[place]}, strict=True)
    for name in "bc":
        assert cache.claim(key(name)).entry is None
    assert caplog.text.count("kernelcache 0.2") == 1
    with pytest.raises(kc.CacheMissError):
        cache.get_or_compile(key("b"), bytes)
    with pytest.raises(kc.CacheMissError):
        kc.Cache(tmp_path / "no data", strict=True).claim(key("b"))


def test_its_triton_entries_hit_and_a_worker_that_it_missed_may_compile(old, tmp_path, monkeypatch):
    job = [sys.executable, ROOT / "tests/integrations/triton_job.py"]
    worker = f"import os, subprocess, sys; subprocess.run({list(map(str, job))}, check=True, "
    worker += "env=os.environ | {'PYTHONPATH': os.pathsep.join(sys.path), 'TRITON_DEFAULT_FP_FUSION': '0'})"
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "kernelcache.integrations.triton:TritonCacheManager")
    assert not old(f"import runpy; runpy.run_path({str(job[1])!r}, run_name='__main__')")["hit"]
    monkeypatch.delenv("TRITON_CACHE_MANAGER")
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    assert "1 hit, 0 misses" in under_run(*job).stderr
    in_worker = under_run(sys.executable, "-c", worker)
    assert in_worker.returncode == 0
    assert "kernelcache 0.2" in in_worker.stderr
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "no data"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "fresh"))
    assert "CacheMissError" in under_run(sys.executable, "-c", worker).stderr


@pytest.mark.slow
def test_its_kernels_with_headers_hit_and_rebuild_and_what_it_bypassed_still_compiles(old, tmp_path, cli):
    (tmp_path / "large.h").write_text(f"#include <cuda_fp16.h>\n// {'x' * 50_000}\n")
    job = """
    for lines in ("#include <large.h>", "#define NAME <large.h>\\n#include NAME"):
        kc.compile_cuda(lines + "\\n__global__ void k() {}", options=["-I" + sys.argv[1]], target="sm_90")
    print(json.dumps([kc.stats().disk_hits, kc.stats().compiles, kc.stats().bypassed]))
    """
    assert old(job, tmp_path) == [0, 1, 1]
    counts, warnings = run(job, tmp_path, env={"KERNELCACHE_STRICT": 1})
    assert counts == [1, 1, 0]
    assert "kernelcache 0.2" in warnings
    assert cli("verify", "--recompile", "--json").items() >= {"damaged": [], "not_rebuilt": {}}.items()
