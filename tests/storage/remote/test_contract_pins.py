"""What every back end must do with pins, and for the commands that take --remote, against its real server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.entries.run_entries import PIN_PREFIX, is_run_data
from kernelcache.storage.remote.pins import Pins
from tests.artifacts import SOURCE, entry, key, packed, record_file
from tests.remote_fixtures import with_tiers
from tests.servers import CONTRACT_KINDS, connect

JOB = f"""
import sys, kernelcache as kc
{SOURCE}
for name in sys.argv[1:]:
    with kc.Cache().claim(key(name), name=name, role=name if name in ("memo", "tuning") else "kernel") as claim:
        if not claim.entry:
            claim.publish(binary(name))
"""


@pytest.fixture(params=with_tiers(CONTRACT_KINDS))
def kind(request):
    return request.param


@pytest.fixture
def remote(url, folder, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    remote = connect(url)
    yield remote
    # Tests share servers, and Redis has marks beside the records.
    remote.remove([each.id for each in remote.list()])
    remote.sweep()


@pytest.fixture
def damage(kind, running, remote):
    """The service takes no bad record, so its disk is where one comes from."""

    def cut_short(entry_id):
        data = remote.read_part(entry_id, 0, 1 << 20)[:-1]
        if kind == "service":
            record_file(running(kind).store, entry_id).write_bytes(data)
        else:
            remote.put(entry_id, data, replace=True)

    return cut_short


def put(remote, *names):
    for name in names:
        remote.put(key(name).id, packed(entry(name)))


def held_by(remote):
    return {each.id for each in remote.list() if not is_run_data(each.id)}


def ids(*names):
    return {key(name).id for name in names}


def test_prune_spares_a_pin_and_what_it_needs_until_it_is_dropped(remote, cli):
    put(remote, "b", "headers")
    remote.put(key("a").id, packed(kc.Entry(key("a"), b"", name="a", labels={"(needs)": key("headers").id})))
    size = sum(each.bytes for each in remote.list() if each.id != key("b").id)
    assert "Pinned 2 entries" in cli("pin", "v1", "--name", "a")
    (listed,) = cli("pins", "--json")
    assert [listed[name] for name in ("name", "entries", "bytes", "missing")] == ["v1", 2, size, 0]
    stats = cli("stats", "--remote", "--json")
    assert [stats[name] for name in ("entries", "pins", "pinned_entries", "pinned_bytes")] == [3, 1, 2, size]
    assert cli("prune", "--remote", "--name", "a", "--json") == []
    said = cli("prune", "--remote", "--max-size", 1)
    assert "Removed 1 entry" in said
    assert "Spared 2 entries" in said
    assert held_by(remote) == ids("a", "headers")
    cli("unpin", "v1")
    assert cli("pins", "--json") == []
    cli("prune", "--remote", "--max-size", 1)
    assert held_by(remote) == set()


def test_a_fresh_node_is_warm_after_all_else_is_pruned(remote, cli, tmp_path):
    def run(node, job, *arguments):
        command = ("--", sys.executable, "-c", JOB, *arguments)
        cli("run", "--dir", tmp_path / node, "--job", job, *command)
        return cli("runs", "--dir", tmp_path / node, "--json")[0]

    put(remote, "other")
    first = run("first", "train", "a", "memo", "tuning")
    assert {row["name"] for row in cli("ls", "--job", "train", "--json")} == {"a", "tuning"}
    for name, *source in (("by run", "--run", first["id"][:8]), ("by job", "--job", "train")):
        cli("pin", name, *source)
        assert {row["id"] for row in cli("ls", "--pin", name, "--all", "--json")} == ids("a", "memo", "tuning")
    cli("prune", "--remote", "--max-size", 1)
    assert held_by(remote) == ids("a", "memo", "tuning")
    assert run("fresh", "train", "a")["verdict"] == "warm"
    assert [cli("stats", "--remote", "--json")[name] for name in ("runs", "cold_runs", "hits")] == [2, 1, 1]


def test_pinning_a_name_again_adds_to_it_unless_it_replaces(remote, cli):
    put(remote, *"abc")
    cli("pin", "Release 1", "--name", "a")
    assert "earlier set" in cli("pin", " release  1\r", "--name", "b")
    cli("pin", "release 1", "--name", "b")
    (listed,) = cli("pins", "--json")
    assert (listed["entries"], len(listed["history"])) == (2, 2)
    assert "no longer holds 1 entry" in cli("pin", "release 1", "--name", "b", "--name", "c", "--replace")
    cli("prune", "--remote", "--name", "*")
    assert held_by(remote) == ids("b", "c")


def test_those_who_pin_at_once_lose_nothing(remote, url):
    def pin(number):
        Pins(connect(url)._remote).add(f"v{number % 2}", ids(number), by="ci", source="a test")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(pin, range(8)))
    assert {each.name: each.ids for each in Pins(remote).all()} == {"v0": ids(0, 2, 4, 6), "v1": ids(1, 3, 5, 7)}


def test_a_pin_that_cannot_be_read_stops_prune(remote, cli, damage):
    put(remote, *"ab")
    cli("pin", "v1", "--name", "a")
    damage(remote.list(PIN_PREFIX)[0].id)
    assert "the pin v1" in cli("verify", "--remote", "--fix", status=1)
    assert cli("pins", "--json", status=1)[0]["damage"]
    assert "the pin v1" in cli("prune", "--remote", "--max-size", 1, status=1)
    assert held_by(remote) == ids("a", "b")
    cli("pin", "v1", "--name", "a", "--replace")
    cli("prune", "--remote", "--max-size", 1)
    assert held_by(remote) == ids("a")


def test_verify_removes_a_damaged_entry_and_its_next_build_is_still_pinned(remote, cli, damage):
    put(remote, *"ab")
    cli("pin", "v1", "--name", "a")
    assert cli("show", "a", "--remote", "--json")["id"] == key("a").id
    assert cli("verify", "--remote", "--json")["checked"] == 2
    damage(key("a").id)
    assert "The pin v1 has lost 1 entry" in cli("verify", "--remote", "--fix", status=1)
    assert cli("verify", "--remote", "--json")["checked"] == 1
    assert cli("pins", "--json")[0]["missing_ids"] == [key("a").id]
    put(remote, "a")
    cli("prune", "--remote", "--max-size", 1)
    assert held_by(remote) == ids("a")
