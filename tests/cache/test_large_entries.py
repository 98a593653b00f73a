"""Entries that are too large to hold in memory."""

import filecmp
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing

import pytest

import kernelcache as kc
from kernelcache.entries import record
from kernelcache.settings.folder import choose_folder
from kernelcache.storage.local.opening import store_in
from kernelcache.support.blob import Blob
from tests.artifacts import entry, key, noise, packed_by_0_2, record_file, store_of
from tests.processes import run

# With 100 MB of address space to spare, any whole copy of the entry is a MemoryError.
CONFINED = """
    import resource, numpy, zstandard
    from pathlib import Path
    from kernelcache.cli.main import main
    def confine():
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 100_000_000,) * 2)
    def command(*words):
        try:
            main(list(map(str, words)))
        except SystemExit as ending:
            assert not ending.code
    threading.stack_size(1 << 20)
    here = Path(sys.argv[1])
"""


def run_confined(code, here):
    return run(CONFINED + code, here, env={"MALLOC_ARENA_MAX": 1, "KERNELCACHE_REMOTE_TIMEOUT": 120})


def test_files_stream_through_the_store_a_bundle_and_a_folder_remote(folder, tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.writelines(noise(10_000_000, seed) for seed in range(13))
    code = """
    confine()
    with kc.Cache(remote=here / "nfs") as cache:
        cache.claim(key("a")).publish(here / "large", files={"notes": b"n"}).write_to(here / "published")
    command("export", here / "b.kcb"), command("verify"), command("show", key("a").id, "-o", here / "shown")
    kc.Cache(here / "node", remote=here / "nfs").get(key("a")).write_to(here / "remote")
    kc.Cache(here / "empty", bundles=here / "b.kcb").get(key("a")).write_to(here / "bundle")
    assert not kc.Cache().find(kc.Query(key("a"), accept=lambda _: False, sibling=None)).entry
    print(json.dumps(kc.Cache().get(key("a")).files["notes"].decode()))
    """
    assert run_confined(code, tmp_path) == ("n", "")
    for name in ("published", "shown", "remote", "bundle"):
        assert filecmp.cmp(tmp_path / "large", tmp_path / name, shallow=False)
    shutil.rmtree(tmp_path)


def test_large_bytes_and_many_small_files_are_stored_without_a_copy(folder, tmp_path):
    (tmp_path / "part").write_bytes(bytes(5_000_000))
    code = """
    data = bytes(300_000_000)
    confine()
    kc.Cache().get_or_compile(key("a"), lambda: data)
    kc.Cache().claim(key("b")).publish(b"", files={str(number): here / "part" for number in range(40)})
    print(len(kc.Cache()))
    """
    assert run_confined(code, tmp_path) == (2, "")


def test_an_entry_past_the_limit_is_refused_unread_and_names_the_limit(folder, tmp_path, caplog, monkeypatch):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate((8 << 30) + 1)
    monkeypatch.setattr(
        os, "pread", lambda *arguments, real=os.pread: real(*arguments) if arguments[1] < 4096 else 1 / 0
    )
    cache = kc.Cache(max_size="100GB")
    assert cache.claim(key("a"), name="huge").publish(tmp_path / "sparse").name == "huge"
    assert "limit of 8 GiB" in caplog.text
    assert "KERNELCACHE_MAX_SIZE" not in caplog.text
    assert key("a") not in cache


@pytest.mark.parametrize("options", [{}, {"disable": True}, {"max_size": 1000}])
def test_a_published_entry_does_not_change_with_its_file(folder, tmp_path, options):
    (tmp_path / "built").write_bytes(data := noise(9_000_000))
    cache = kc.Cache(**options)
    published = cache.claim(key("a")).publish(tmp_path / "built")
    (tmp_path / "built").write_bytes(bytes(9_000_000))
    assert published.binary == cache.get(key("a")).binary == data


def test_a_large_entry_outlasts_its_eviction_and_damage_is_found_before_use(folder, tmp_path):
    kc.Cache().insert(kc.Entry(key("a"), data := noise(9_000_000)))
    held = kc.Cache().get(key("a"))
    kc.Cache().clear()
    held.write_to(tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == data
    kc.Cache().insert(held)
    with open(record_file(folder, held.id), "r+b") as file:
        file.seek(8_000_000)
        file.write(b"flipped")
    assert kc.Cache().get(key("a")) is None


def test_no_record_is_written_under_the_write_lock(folder, monkeypatch):
    kc.Cache().insert(entry("first"))
    real, free = Blob.write_to, []

    def write_to(blob, file):
        with closing(sqlite3.connect(store_of(folder) / "cache.db", timeout=0)) as other:
            free.append(other.execute("BEGIN IMMEDIATE"))
        real(blob, file)

    monkeypatch.setattr(Blob, "write_to", write_to)
    kc.Cache().insert(entry("second"))
    assert free
    assert len(kc.Cache()) == 2


def test_the_table_holds_at_most_256_mb(counted):
    cache, data = kc.Cache(disable=True), bytes(10_000_000)
    for name in range(60):
        cache.insert(kc.Entry(key(name), data))
        assert 0 < len(cache) <= 25


def test_recipes_count_against_the_table_too(folder):
    cache, recipe = kc.Cache(), kc.Recipe("headers", 1, {"a.h": bytes(10_000_000)})
    for name in range(27):
        cache.insert(kc.Entry(key(name), b"", recipe=recipe))
    assert len(cache._tiers.table) < 26
    cache.clear()


def test_a_file_that_has_been_read_is_not_read_again(folder):
    kc.Cache().insert(kc.Entry(key("a"), bytes(9_000_000), files={"b": b"b"}))
    held = kc.Cache().get(key("a"))
    assert held.binary is held.binary
    assert held.files["b"] is held.files["b"]


def test_an_entry_that_there_is_no_memory_for_is_not_taken_for_damaged(folder, tmp_path):
    old = record.decode(Blob(packed_by_0_2(kc.Entry(key("a"), bytes(120_000_000)))), key("a").id)
    store_in(choose_folder(str(folder))).put(old, 10**9)
    code = """
    confine()
    try:
        main(["verify", "--fix"])
    except SystemExit as ending:
        print(json.dumps([ending.code, kc.Cache().get(key("a")) is None, len(kc.Cache())]))
    """
    result, said = run_confined(code, tmp_path)
    assert result == [1, True, 1]
    assert "was not checked, and nothing was removed" in said
    kc.Cache().clear()


def test_a_bundle_needs_no_room_and_a_remote_none_in_tmpdir(folder, tmp_path, monkeypatch, cli):
    with kc.Cache(remote=tmp_path / "nfs", remote_timeout=30) as cache:
        cache.insert(kc.Entry(key("a"), data := noise(9_000_000)))
    cli("export", tmp_path / "b.kcb")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert kc.Cache(tmp_path / "b.kcb/no folder", bundles=tmp_path / "b.kcb").get(key("a")).binary == data
    assert kc.Cache(tmp_path / "node", remote=tmp_path / "nfs", remote_timeout=30).get(key("a")).binary == data
