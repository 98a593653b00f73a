"""pin, unpin and pins on a store, what they choose, and what the other commands do with a pin."""

import sys
import time

import pytest

import kernelcache as kc
from kernelcache.cli.commands import upkeep
from kernelcache.entries.pin_parts import MAX_IDS, entry_for
from kernelcache.entries.record import encode
from kernelcache.entries.run_entries import PIN_PREFIX, list_key
from kernelcache.events.report import ReportedEvent, RunReport, Totals
from kernelcache.storage.local import eviction
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import job_lists
from kernelcache.workflows.run import reporting
from kernelcache.workflows.sharing import report_entries
from tests.artifacts import SOURCE, entry, key, packed, record_file, sql
from tests.servers import connect

JOB = f"""
import sys, kernelcache as kc
{SOURCE}
for name in sys.argv[1:]:
    with kc.Cache().claim(key(name), name=name, role="memo" if name == "memo" else "kernel") as claim:
        if not claim.entry:
            claim.publish(binary(name))
"""

pytestmark = pytest.mark.usefixtures("folder")


def insert(*names, size=10_000, **settings):
    with kc.Cache(**settings) as cache:
        for name in names:
            cache.insert(entry(name, size))


def ids(*names):
    return {key(name).id for name in names}


@pytest.fixture
def names(cli):
    return lambda *options: {row["name"] for row in cli("ls", "--all", "--json", *options)}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "remote"))
    remote = connect(tmp_path / "remote")
    for name in "abcd":
        remote.put(key(name).id, packed(entry(name)))
    return remote


def pin_file(folder):
    ((part_id,),) = sql(folder, "SELECT key FROM Cache WHERE key LIKE ?", PIN_PREFIX + "%")
    return record_file(folder, part_id)


def share_report(remote, run_id, *names, **fields):
    events = tuple(ReportedEvent(name, "", "hit", "remote", 1.0, "", key(name).id, "", 0) for name in names)
    report = RunReport(run_id, "train", f"host-{run_id}", time.time(), 1.0, 0, Totals(), 0, {}, events, also_used=())
    remote.upload(encode(report_entries.entry_for(report._replace(**fields))), None)


def test_eviction_spares_pinned_entries_and_takes_them_once_unpinned(cli, names):
    insert(*"abc")
    cli("pin", "v1", "--name", "a", "--name", "b")
    cli("pin", "v2", "--name", "b")
    insert(*"defg", max_size=45_000)
    assert names() == set("abfg")
    cli("unpin", "V1")
    insert("h", max_size=45_000)
    assert names() == set("bfgh")


def test_more_pinned_entries_than_one_write_parks(cli, names, monkeypatch):
    monkeypatch.setattr(eviction, "_PARKED_AT_ONCE", 3)
    insert(*range(10), "a")
    cli("pin", "v1", *(word for number in range(10) for word in ("--name", number)))
    insert("b", "c", max_size=115_000)
    assert names() == {*map(str, range(10)), "c"}


def test_a_store_that_is_full_of_pins_takes_only_pinned_entries(cli, names, caplog, monkeypatch):
    insert(*"abc")
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "25kB")
    assert "no room" in cli("pin", "v1", "--name", "*")
    assert "The pin v1 has lost 1 entry" in cli("rm", key("a").id)
    with kc.Cache() as cache:
        assert cache.get_or_compile(key("d"), lambda: bytes(10_000)).binary == bytes(10_000)
    assert "pinned entries leave no room" in caplog.text
    insert("a")
    assert names() == set("abc")


def test_a_pin_that_cannot_be_read_stops_eviction_and_prune_and_growth(cli, names, folder, caplog):
    insert(*"ab")
    cli("pin", "v1", "--name", "a")
    pin_file(folder).unlink()
    insert("c", max_size=25_000)
    assert "the pin v1" in caplog.text
    assert cli("verify", "--fix", "--json", status=1)["pins"]
    assert "the pin v1" in cli("prune", "--max-size", 1, status=1)
    assert names() == set("ab")
    cli("unpin", "v1")
    insert("c", max_size=25_000)
    assert names() == set("bc")


def test_a_pin_whose_name_is_lost_can_be_dropped(cli, remote):
    cli("pin", "v1", "--name", "a")
    remote.put(remote.list(PIN_PREFIX)[0].id, b"", replace=True)
    cli("unpin", cli("pins", "--json", status=1)[0]["name"])
    assert cli("pins", "--json") == []


def test_prune_spares_what_is_pinned_while_it_works(cli, names, monkeypatch):
    def pin_meanwhile(store, entry_ids, remove=Store.remove):
        remove(store, entry_ids)
        store.put(encode(entry_for("v1", ids("b"), "ci", "a test")), 10**6)

    insert(*"ab")
    monkeypatch.setattr(upkeep, "_STEP", 1)
    monkeypatch.setattr(Store, "remove", pin_meanwhile)
    assert "Spared 1 entry" in cli("prune", "--max-size", 1)
    assert names() == {"b"}


def test_clear_says_that_it_takes_the_pins(cli):
    insert("a")
    cli("pin", "v1", "--name", "a")
    assert "and 1 pin" in cli("clear", input="y\n")
    assert cli("pins", "--json") == []


@pytest.mark.parametrize(
    "arguments, status, word",
    [
        (["pin", "v1"], 2, "one of"),
        (["pin", "v1", "--job", "train", "--name", "a"], 2, "one of"),
        (["pin", " ", "--name", "a"], 2, "name"),
        (["pin", "v\x1b[2J", "--name", "a"], 2, "printed"),
        (["pin", "v1", "--run", ""], 2, "empty"),
        (["pin", "v1", "--name", "b"], 1, "no entry"),
        (["pin", "v1", "--job", "train"], 1, "train"),
        (["pin", "v1", "--run", "abc"], 1, "no run"),
        (["pin", "v1", "--name", "a", "--remote", "/no/such/folder"], 1, "no folder"),
        (["unpin", "v1"], 1, "no pin"),
        (["ls", "--pin", "v1"], 1, "no pin"),
        (["ls", "--job", "train"], 1, "train"),
        (["stats", "--zero", "--remote", "/tmp"], 2, "--zero"),
    ],
)
def test_bad_input_pins_nothing(cli, arguments, status, word):
    insert("a")
    assert word in cli(*arguments, status=status)
    assert cli("pins", "--json") == []


def test_too_many_ids_are_refused():
    with pytest.raises(kc.ArgumentError, match="limit"):
        entry_for("v1", range(MAX_IDS + 1), "", "")


def test_a_read_only_remote_gets_no_pin(cli, remote, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE_READ_ONLY", "1")
    assert "READ_ONLY" in cli("pin", "v1", "--name", "a", status=2)


def test_with_no_remote_the_log_knows_a_job_and_all_of_a_long_run(cli, names, monkeypatch):
    monkeypatch.setenv("USER", "ci")
    monkeypatch.delenv("LOGNAME", raising=False)
    monkeypatch.setattr(reporting, "MAX_LISTED", 1)
    insert("a", "b", "other")
    cli("run", "--job", "train", "--", sys.executable, "-c", JOB, "first")
    cli("run", "--job", "train", "--", sys.executable, "-c", JOB, "a", "b", "c", "memo")
    assert cli("report", "--json")["events_left_out"] == 2
    assert names("--job", "train") == {"first", "a", "b", "c", "memo"}
    cli("pin", "v1", "--run", "train")
    assert "  ci@" in cli("pins")
    assert "Would spare 4 entries" in cli("prune", "--max-size", 1, "--dry-run")
    cli("prune", "--max-size", 1)
    assert names() == {"a", "b", "c", "memo"}


def test_a_run_stands_for_all_the_nodes_of_its_launch(cli, remote, names):
    share_report(remote, "aa", "a", launch="slurm 1")
    share_report(remote, "bb", "b", "lost", launch="slurm 1")
    share_report(remote, "cc", "c", launch="slurm 2")
    assert "Missing: 1 entry" in cli("pin", "v1", "--run", "AA")
    assert names("--pin", "v1") == {"a", "b"}


@pytest.mark.parametrize("fields", [{"also_used": None}, {"state": "running", "status": None}])
def test_a_run_that_is_known_only_in_part_is_refused(cli, remote, fields):
    share_report(remote, "aa", "a", launch="slurm 1")
    share_report(remote, "bb", "b", launch="slurm 1", **fields)
    assert "host-bb" in cli("pin", "v1", "--run", "aa", status=1)
    assert cli("pins", "--json") == []


def test_a_job_has_all_its_machines_and_the_earlier_entries_that_are_left(cli, remote, names):
    now, long_ago = time.time(), time.time() - 30 * 86_400
    uses = {"sm_90": {"a": now, "b": long_ago, "pruned": long_ago}, "sm_80": {"c": now, "owed": now}}
    for machine, times in uses.items():
        its_uses = [job_lists.Use(key(name).id, 0, moment) for name, moment in times.items()]
        job_lists.add_uses(remote._remote, "train", machine, its_uses, now)
    cli("pin", "v1", "--job", "train")
    assert names("--pin", "v1") == set("abc")
    assert cli("pins", "--json")[0]["missing_ids"] == [key("owed").id]
    remote.put(list_key("train", "sm_80").id, b"rubbish", replace=True)
    assert "cannot be read" in cli("pin", "v2", "--job", "train")


def test_a_filter_brings_what_serves_its_kernels(cli):
    stored = [
        ("gemm", "triton", "kernel", "sm_90", True),
        ("gemm", "triton", "tuning", "", True),
        ("__triton_launcher", "triton", "kernel", "", True),
        ("triton_key", "triton", "memo", "", True),
        ("scan", "triton", "kernel", "sm_90", False),
        ("scan", "triton", "tuning", "", False),
        ("gemm.cu", "cc", "kernel", "", True),
        ("gemm.cu", "cc", "memo", "", True),
        ("scan.cu", "cc", "kernel", "", False),
        ("scan.cu", "cc", "memo", "", False),
        ("avx2 probe", "inductor", "memo", "", False),
    ]
    with kc.Cache() as cache:
        for number, (name, origin, role, target, _) in enumerate(stored):
            cache.insert(kc.Entry(key(number, target), b"", name=name, origin=origin, role=role))
    cli("pin", "v1", "--name", "gemm*")
    pinned = {(row["name"], row["role"]) for row in cli("ls", "--pin", "v1", "--all", "--json")}
    assert pinned == {(name, role) for name, _, role, _, is_needed in stored if is_needed}


def test_verify_checks_a_remotes_signatures_and_wrong_keys_remove_nothing(cli, remote, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", "k" * 32)
    assert len(cli("verify", "--remote", "--json", status=1)["damaged"]) == 4
    assert "signed" in cli("show", "a", "--remote", status=1)
    insert("signed")
    assert "(4) stay" in cli("verify", "--remote", "--fix", status=1)
    assert len(cli("ls", "--remote", "--json")) == 5


def test_stats_of_a_remote_in_each_form(cli, remote):
    cli("pin", "v1", "--name", "a")
    assert "sm_90" in cli("stats", "--remote")
    assert "kernelcache_remote_pinned_entries 1\n" in cli("stats", "--prometheus", "--remote")
    assert cli("stats", "--json", "--by", "target", "--remote")["by_target"][0]["entries"] == 4


def test_ls_and_show_mark_a_revoked_build(cli, tmp_path):
    insert(*"ab")
    cli("export", tmp_path / "all.kcb")
    cli("revoke", key("a").id, "--reason", "wrong sums")
    bundle = ("--bundle", tmp_path / "all.kcb")
    assert [" a " in line for line in cli("ls", *bundle).splitlines() if "(revoked)" in line] == [True]
    assert {row["name"] for row in cli("ls", *bundle, "--json") if row["revoked"]} == {"a"}
    assert "wrong sums" in cli("show", "a", *bundle)
