"""`kernelcache revoke`: what it picks, what jobs then say, and what checking costs them."""

import json
import os
import re
import shlex
import sys
import time

import pytest

import kernelcache as kc
from kernelcache.entries import revocations
from kernelcache.entries.entry import CONTAINS
from kernelcache.entries.revocations import LIST_ID, new_revocation, record_of
from kernelcache.integrations import own_copies
from kernelcache.storage.remote.backends import folder as folder_remote
from tests import servers
from tests.artifacts import entries_in, entry, key, packed_by_0_2, write_bundle
from tests.processes import run as run_code
from tests.remote_fixtures import _as_a_new_process, on_node, running  # noqa: F401

JOB = """
import os, sys
import kernelcache as kc

for name in sys.argv[2:]:
    with kc.Cache().claim(kc.Key({"source": name}, "sm_90", "nvrtc 13.0.88"), name=name, origin="mylib") as claim:
        print(name, (claim.entry or claim.publish(sys.argv[1].encode())).binary.decode(), file=open("got", "a"))
"""


@pytest.fixture
def remote(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(path := tmp_path / "remote"))
    return path


@pytest.fixture
def run(folder, tmp_path, cli, monkeypatch):
    """Runs a job that would build `content` for each name. Returns its report, with its `summary` and what it `got`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)

    def run(node, content, *names, options=(), status=0):
        (got := tmp_path / "got").write_text("")
        command = "--", sys.executable, "job.py", content, *names
        summary = cli("run", "--dir", node, "--report", "report.json", *options, *command, status=status)
        report = json.loads((tmp_path / "report.json").read_text())
        return report | {"summary": summary, "got": dict(map(str.split, got.read_text().splitlines()))}

    return run


def causes(report):
    return {event["name"]: event["cause"] for event in report["events"] if event["outcome"] == "miss"}


def test_a_runs_builds_are_revoked_and_its_hits_are_not(run, remote, cli, monkeypatch):
    run("good", "good", "a")
    bad = run("bad", "bad", "a", "b", "c")
    monkeypatch.setenv("LOGNAME", "owner")
    revoked = cli("revoke", "--run", bad["id"][:8].upper(), "--reason", "bad RAM", "--json")
    assert {each["name"] for each in revoked} == {"b", "c"}
    after = run("bad", "good", "a", "b")
    assert (after["got"], causes(after)) == ({"a": "good", "b": "good"}, {"b": "revoked"})
    assert re.search(r"missed: b .*: it was revoked by owner@\S+ on \S+: bad RAM", after["summary"])
    assert "bad RAM" in cli("why", "--dir", "bad", "b")
    assert causes(run("fresh", "good", "a", "b", "c")) == {"c": "revoked"}
    assert "compiled nothing" in cli("revoke", "--run", run("fresh", "", "a")["id"], status=1)
    cli("rm", "--remote", key("b").id)
    assert causes(run("later", "good", "a", "b", "c")) == {"b": "removed"}


def test_verify_prints_the_command_for_what_differs(run, remote, cli):
    run("first", "bad", "a", "b")
    summary = run("second", "good", "a", options=["--verify"], status=1)["summary"]
    cli(*shlex.split(re.search("kernelcache (revoke .*)", summary)[1]))
    assert run("second", "good", "a", "b")["got"] == {"a": "good", "b": "bad"}


def test_a_node_that_cannot_reach_the_remote_goes_by_the_last_list(remote, cli, tmp_path):
    with kc.Cache(tmp_path / "node") as cache:
        cache.insert(entry("a")), cache.insert(entry("b"))
    cli("revoke", "--name", "a")
    with kc.Cache(tmp_path / "node") as cache:
        assert key("b") in cache
    remote.rename(tmp_path / "away")
    remote.touch()
    for options in ({}, {"remote": ""}):
        with kc.Cache(tmp_path / "node", **options) as cache:
            assert (key("a") in cache, key("b") in cache) == (False, True)


def test_checking_costs_one_request_and_a_hot_call_none(remote, cli, tmp_path, monkeypatch):
    with kc.Cache(tmp_path / "node") as cache:
        for name in "abcd":
            cache.insert(entry(name))
    for name in "ab":
        cli("revoke", key(name).id)
    asked, get = [], folder_remote.connect.get
    monkeypatch.setattr(
        folder_remote.connect, "get", lambda self, it, **more: asked.append(it) or get(self, it, **more)
    )
    with kc.Cache(tmp_path / "node") as cache:
        assert all(cache.get(key(name)) for name in "cdcd")
    assert asked == [LIST_ID]


def test_the_processes_of_a_run_leave_the_request_to_it(remote, cli, tmp_path):
    kc.Cache(remote="").insert(entry("a"))
    code = "import sys, kernelcache as kc; from tests.artifacts import key; assert kc.Cache().get(key('a'))"
    has_not_asked = "; assert 'kernelcache.storage.remote.tier' not in sys.modules"
    script = '"$0" -c "$1" && "$0" -c "$1$2"'
    cli("run", "--", "sh", "-c", script, sys.executable, code, has_not_asked)


def test_an_upload_that_is_owed_is_not_sent(remote, cli, tmp_path):
    remote.touch()
    run_code("kc.Cache(sys.argv[1]).insert(entry('a')); kc.Cache(sys.argv[1]).insert(entry('b'))", tmp_path / "node")
    remote.unlink(), remote.mkdir()
    cli("revoke", key("a").id)
    assert "owed" not in cli("run", "--dir", tmp_path / "node", "--", "true")
    assert [each["name"] for each in cli("ls", "--remote", "--json")] == ["b"]


def test_with_no_remote_it_covers_the_store_and_bundles_and_outlasts_clear(folder, cli, tmp_path, monkeypatch):
    write_bundle(bundle := tmp_path / "k.kcb", [entry("a"), entry("b")])
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(bundle))
    assert "Would revoke 1 entry" in cli("revoke", "--name", "a", "--dry-run")
    assert key("a") in kc.Cache()
    cli("revoke", "--name", "a")
    cli("clear", "--yes")
    assert (key("a") in kc.Cache(), key("b") in kc.Cache()) == (False, True)
    assert "Imported 1 entry; 0 already there, 1 left out as revoked" in cli("import", bundle)
    cli("export", "--bundle", bundle, merged := tmp_path / "merged.kcb")
    assert [each.name for each in entries_in(merged)] == ["b"]
    assert "revoked by" in cli("prewarm", "--target", "sm_90", "--from", bundle, "-o", merged)
    assert [each.name for each in entries_in(merged)] == ["b"]


def test_an_entry_goes_with_a_build_that_it_holds(remote, cli, tmp_path):
    def build(cache, content):
        kernel = cache.get_or_compile(key("kernel"), lambda: content)
        return kc.Entry(key("graph"), kernel.binary, labels={CONTAINS: kernel.stamp})

    def job(node, content):
        with kc.Cache(tmp_path / node) as cache:
            return cache.get_or_compile(key("graph"), lambda: build(cache, content)).binary

    job("first", b"bad")
    cli("revoke", key("kernel").id)
    assert "2 left out as revoked" in cli("push", "--dir", tmp_path / "first")
    assert job("first", b"good") == job("fresh", b"again") == b"good"


def test_a_build_of_format_version_1_is_revoked_too(remote, cli, tmp_path):
    servers.connect(str(remote)).put(key("a").id, packed_by_0_2(entry("a")))
    assert kc.Cache(tmp_path / "node").get(key("a"))
    cli("revoke", "--name", "a")
    assert key("a") not in kc.Cache(tmp_path / "node")


def test_a_damaged_list_is_read_from_its_parts(remote, cli, tmp_path):
    with kc.Cache(tmp_path / "node") as cache:
        cache.insert(entry("a"))
    cli("revoke", "--name", "a")
    servers.connect(str(remote)).put(LIST_ID, b"rubbish", replace=True)
    assert key("a") not in kc.Cache(tmp_path / "node")


@pytest.mark.parametrize("variable", ["PRIVATE", "SIGNING"])
def test_revocations_outlast_a_change_of_key(remote, cli, tmp_path, variable):
    old, new = cli("keygen", "--json"), cli("keygen", "--json")
    as_old, as_new = ({f"KERNELCACHE_{variable}_KEY": pair["private_key"]} for pair in (old, new))
    with kc.Cache(tmp_path / "node", remote="") as cache:
        cache.insert(entry("a")), cache.insert(entry("b"))
    cli("push", "--dir", tmp_path / "node", env=as_old)
    assert "refuses" in cli("revoke", "--name", "a", env=as_new, status=1)
    cli("revoke", "--dir", tmp_path / "owner", "--name", "a", env=as_old)
    cli("pull", env=as_old)
    cli("push", "--repair", env=as_new)
    with kc.Cache(tmp_path / "node", **{f"{variable.lower()}_key": new["private_key"]}) as cache:
        assert (key("a") in cache, key("b") in cache) == (False, True)


def test_the_service_takes_only_a_signers_word_and_its_own_machines(folder, cli, tmp_path, monkeypatch):
    ci, own = cli("keygen", "--json"), cli("keygen", "--json")
    keys = {"KERNELCACHE_PRIVATE_KEY": own["private_key"], "KERNELCACHE_TRUSTED_KEYS": ci["public_key"]}
    with kc.Cache(tmp_path / "node") as cache:
        for name in "abc":
            cache.insert(entry(name))
    with servers.Service(tmp_path / "service", env=keys) as service:
        forged = record_of([new_revocation({key("c").id: 9e9}, 1.0, "nobody", "")]).read()
        assert service.request("PUT", f"/v2/entries/{LIST_ID}", forged)[0] == 403
        url = service.fresh_url()
        cli("revoke", key("a").id, env={"KERNELCACHE_REMOTE": url, "KERNELCACHE_PRIVATE_KEY": ci["private_key"]})
        cli("revoke", "--dir", service.store, key("b").id, env=keys)
        service.request("DELETE", f"/v2/entries/{LIST_ID}")
        service.request("PUT", f"/v2/entries/{LIST_ID}", record_of([]).read())
        with kc.Cache(tmp_path / "node", remote=url, trusted_keys=own["public_key"]) as cache:
            assert [key(name) in cache for name in "abc"] == [False, False, True]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([], 2, "give one of"),
        (["abcd", "--name", "a"], 2, "give one of"),
        (["--name", ""], 2, "empty"),
        (["--run", ""], 2, "empty"),
        (["--run", "ffff"], 1, "no run"),
        (["--name", "absent"], 1, "no entry matches; --force"),
        ([key("a").id[:8], "ffffffff"], 1, "no entry has the id"),
        ([LIST_ID], 2, "no build"),
        (["--name", "a", "--reason", "x" * 301], 2, "300"),
        (["--name", "a", "--undo"], 1, "none of that"),
    ],
)
def test_bad_input_revokes_nothing(folder, cli, arguments, status, said):
    kc.Cache().insert(entry("a"))
    assert said in cli("revoke", *arguments, status=status)
    assert key("a") in kc.Cache()


def test_a_remote_that_cannot_be_changed_revokes_nothing(remote, cli, monkeypatch):
    with kc.Cache() as cache:
        cache.insert(entry("a"))
    assert "READ_ONLY" in cli("revoke", "--name", "a", env={"KERNELCACHE_REMOTE_READ_ONLY": "1"}, status=2)
    monkeypatch.setattr(revocations.merged, "__kwdefaults__", {"limit": 50})
    assert "limit" in cli("revoke", "--name", "a", status=1)
    assert key("a") in kc.Cache()


def test_a_reason_stays_text_and_keeps_no_secret(folder, cli):
    kc.Cache().insert(entry("a"))
    cli("revoke", "--name", "a", "--reason", "\x1b[2J built\nwith -DHF_TOKEN=hf_abcdefghijklmnop")
    listed = cli("revoke", "--list")
    assert "\\x1b[2J built with" in listed
    assert "hf_abcdefghijklmnop" not in listed


def test_a_librarys_folder_for_earlier_revocations_goes_when_it_is_old(folder, cli, monkeypatch):
    monkeypatch.setenv("LIBRARY_FOLDER", "")
    folders = []
    for name in "abc":
        cli("revoke", key(name).id)
        own_copies.move_folder(kc.Adapter("mylib", cache=kc.Cache()), "mylib", "LIBRARY_FOLDER")
        folders.append(os.environ["LIBRARY_FOLDER"])
        if name == "a":
            os.utime(folders[0], (0, 0))
    assert list(map(os.path.isdir, folders)) == [False, True, True]


def test_filters_reach_the_builds_that_only_nodes_hold(run, remote, cli):
    run("node", "bad", "a", "b", "c")
    with kc.Cache("node") as cache:
        cache.insert(kc.Entry(key("graph"), b"", labels={CONTAINS: cache.get(key("a")).stamp}))
    cli("prune", "--remote", "--name", "a", "--name", "b")
    cli("revoke", "--name", "A", "--origin", "mylib", "--target", "H100", "--force")
    cli("revoke", key("b").id[:8])
    assert "Pushed 0 entries" in cli("push", "--dir", "node")
    assert key("graph") not in kc.Cache("node")
    after = run("node", "good", "a", "b", "c")
    assert (after["got"], causes(after)) == ({"a": "good", "b": "good", "c": "bad"}, {"a": "revoked", "b": "revoked"})
    assert run("fresh", "again", "a")["got"] == {"a": "good"}


def test_a_filter_takes_a_target_of_ones_own_that_only_the_remote_knows(remote, cli, tmp_path):
    with kc.Cache(tmp_path / "node") as cache:
        cache.insert(kc.Entry(kc.Key({"source": "a"}, target="npu"), b"code"))
    cli("push", "--dir", tmp_path / "node")
    assert "Revoked 1 entry" in cli("revoke", "--target", "npu")


def test_undoing_gives_a_pinned_release_back(run, remote, cli):
    run("node", "fine", "a", "b")
    cli("pin", "v1", "--name", "a")
    label = re.search(r"--undo (\S+)", cli("revoke", "--name", "*"))[1]
    assert key("a") not in kc.Cache("fresh")
    assert "No copy is left here of 1" in cli("revoke", "--undo", label)
    assert run("fresh", "again", "a", "b")["got"] == {"a": "fine", "b": "again"}
    assert key("b") in kc.Cache("node", remote="")


def test_undoing_one_of_two_says_so_and_one_id_leaves_the_rest_of_a_rule(remote, cli, tmp_path):
    with kc.Cache(tmp_path / "node") as cache:
        cache.insert(entry("a")), cache.insert(entry("b"))
    first, second = (re.search(r"--undo (\S+)", cli("revoke", *it))[1] for it in (["--name", "*"], [key("a").id]))
    assert f"still revoked, by {first}" in cli("revoke", "--undo", second)
    cli("revoke", "--undo", key("a").id[:8])
    assert [key(name) in kc.Cache(tmp_path / "node") for name in "ab"] == [True, False]


def test_a_bundle_or_a_job_names_only_its_own(run, remote, cli, tmp_path):
    run("node", "bad", "a", "b", options=["--job", "first"])
    run("node", "bad", "c", options=["--job", "second"])
    cli("export", "--dir", "node", "--name", "a", "old.kcb")
    assert [each["name"] for each in cli("revoke", "--bundle", "old.kcb", "--name", "*", "--json")] == ["a"]
    assert [each["name"] for each in cli("revoke", "--job", "second", "--json")] == ["c"]
    assert "revoked by" in cli("verify", "--bundle", "old.kcb", status=1)
    assert run("node", "good", "a", "b", "c")["got"] == {"a": "good", "b": "bad", "c": "good"}
    cli("export", "--dir", "node", "new.kcb")
    cli("export", "--bundle", "old.kcb", "--bundle", "new.kcb", "merged.kcb")
    assert {each.name: each.binary for each in entries_in("merged.kcb")}["a"] == b"good"


def test_pulled_revocations_follow_a_push_and_a_folders_own_do_not(remote, cli, tmp_path):
    remote.mkdir()
    cli("revoke", "--dir", tmp_path / "owner", key("a").id)
    cli("revoke", key("b").id, env={"KERNELCACHE_REMOTE": "none"})
    cli("pull")
    cli("push", other := tmp_path / "other")
    listed = cli("revoke", "--list", "--json", "--dir", tmp_path / "fresh", env={"KERNELCACHE_REMOTE": str(other)})
    assert [each["id"] for each in listed] == [key("a").id]


def test_a_lost_or_damaged_list_is_found_and_mended(remote, folder, cli, tmp_path):
    write_bundle(bundle := tmp_path / "old.kcb", [entry("a")])
    remote.mkdir()
    cli("revoke", key("a").id)
    servers.connect(str(remote)).remove([LIST_ID])
    assert "lacks some" in cli("verify", "--remote", "--fix", status=1)
    assert key("a") not in kc.Cache(tmp_path / "fresh", bundles=bundle)
    next(folder.glob("kc-v2/revoked/*.kce")).write_bytes(b"rubbish")
    assert "is damaged" in cli("verify", status=1)


def test_a_revocation_by_a_key_that_nodes_do_not_trust_is_not_silent(remote, cli, tmp_path, caplog):
    ci, owner = cli("keygen", "--json"), cli("keygen", "--json")
    with kc.Cache(tmp_path / "ci", private_key=ci["private_key"]) as cache:
        cache.insert(entry("a"))
    node = {"directory": tmp_path / "node", "trusted_keys": ci["public_key"]}
    assert kc.Cache(**node).get(key("a"))
    keys = {"KERNELCACHE_PRIVATE_KEY": owner["private_key"], "KERNELCACHE_TRUSTED_KEYS": ci["public_key"]}
    assert "another signer" in cli("revoke", "--name", "a", env=keys)
    assert kc.Cache(**node).get(key("a"))
    assert "no trusted key has signed it" in caplog.text


def test_a_new_entry_is_inserted_after_a_build_whose_clock_was_ahead(folder, cli):
    kc.Cache().insert(kc.Entry(key("a"), b"bad", created=time.time() + 9000))
    cli("revoke", key("a").id)
    cache = kc.Cache()
    assert key("a") not in cache
    cache.insert(kc.Entry(key("a"), b"good"), replace=True)
    assert kc.Cache().get(key("a")).binary == b"good"


def test_clearing_a_cache_folder_on_a_network_keeps_its_revocations(on_node, cli):  # noqa: F811
    on_node("first")
    with kc.Cache() as cache:
        cache.insert(entry("a"))
    on_node("second")
    cli("revoke", "--name", "a")
    kc.Cache().clear()
    on_node("first")
    assert key("a") not in kc.Cache()
