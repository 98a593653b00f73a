"""A hit finds its record without the database, and never one that the database would not have given."""

import os

import pytest

import kernelcache as kc
from kernelcache.storage.local.record_files import RecordFiles
from tests.artifacts import binary, entry, key, record_file, record_files, store_of
from tests.processes import run

HIT = """
    opened = []
    sys.addaudithook(lambda event, args: event == "sqlite3.connect" and opened.append(event))
    assert kc.Cache().get(key("a")).binary == binary("a")
    print(json.dumps([len(opened), kc.stats().disk_hits, kc.stats().errors]))
"""


@pytest.fixture
def hints(folder):
    for name in "ab":
        kc.Cache().insert(entry(name))
    return store_of(folder) / "hints"


def test_the_first_hit_opens_no_database_and_counts_as_a_use(folder, hints):
    os.utime(file := record_file(folder, key("a").id), (1, 1))
    assert run(HIT) == ([0, 1, 0], "")
    assert file.stat().st_mtime > 1


def test_a_store_without_hints_gets_them_from_its_hits(hints):
    hints.unlink()
    assert [run(HIT)[0] for _ in range(2)] == [[1, 1, 0], [0, 1, 0]]


def test_hits_outlast_a_ruined_database_until_a_miss_makes_it_anew(folder, hints):
    kc.Cache().close()
    (store_of(folder) / "cache.db").write_bytes(os.urandom(50_000))
    assert run(HIT) == ([0, 1, 0], "")
    found, warnings = run("print(json.dumps([kc.Cache().get(key(name)) is None for name in 'ca']))")
    assert found == [True, True]
    assert "Starting a new one" in warnings


def point_at_another_record(hints, folder):
    ours, other = (record_file(folder, key(name).id) for name in "ab")
    (ours.parent / other.name).write_bytes(other.read_bytes())
    hints.write_bytes(hints.read_bytes().replace(bytes.fromhex(ours.stem), bytes.fromhex(other.stem)))


DAMAGE = {
    "noise": lambda hints, _: hints.write_bytes(os.urandom(hints.stat().st_size)),
    "cut short": lambda hints, _: os.truncate(hints, hints.stat().st_size - 5),
    "a pipe": lambda hints, _: (hints.unlink(), os.mkfifo(hints)),
    "a folder": lambda hints, _: (hints.unlink(), hints.mkdir()),
    "another record": point_at_another_record,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_hints_cost_no_hit(folder, hints, counted, damage):
    DAMAGE[damage](hints, folder)
    assert [kc.Cache().get(key(name)).binary for name in "ab"] == [binary("a"), binary("b")]
    assert counted("errors") == 0


def test_hints_are_not_written_through_a_link(hints, tmp_path):
    hints.unlink()
    hints.symlink_to(mine := tmp_path / "mine")
    mine.write_text("my own")
    assert kc.Cache().get(key("a")).binary == binary("a")
    assert mine.read_text() == "my own"


REMOVALS = {
    "removed": lambda: kc.Cache().remove([key("a")]),
    "evicted": lambda: kc.Cache(max_size=2000).insert(entry("c")),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_an_entry_is_gone_with_its_row_though_a_kill_has_left_its_file(folder, hints, monkeypatch, removal):
    file = record_file(folder, key("a").id)
    monkeypatch.setattr(RecordFiles, "remove", lambda *_: None)
    REMOVALS[removal]()
    assert file in record_files(folder)
    assert kc.Cache().get(key("a")) is None


def test_a_replacement_is_served_though_a_kill_has_left_the_old_file(hints, monkeypatch):
    monkeypatch.setattr(RecordFiles, "remove", lambda *_: None)
    kc.Cache().insert(kc.Entry(key("a"), b"new"), replace=True)
    assert kc.Cache().get(key("a")).binary == b"new"
