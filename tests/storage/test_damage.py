"""Damaged, edited and vanishing stores. The job always gets a correct kernel."""

import functools
import os
import pickle
import shutil

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.storage.local.record_files import RecordFiles
from tests.artifacts import binary, entry, key, packed, record_file, record_files, sql, store_of, with_binary
from tests.backend import random
from tests.processes import race, run

JOB = """
    assert kc.jit(lambda x: x * 2 + 1)(np.arange(3.0)).tolist() == [1, 3, 5]
    print(json.dumps([kc.stats().compiles, kc.stats().errors]))
"""
LIGHT_JOB = """
    assert kc.Cache().get_or_compile(key("a"), lambda: binary("a")).binary == binary("a")
    print(json.dumps([kc.stats().compiles, kc.stats().errors]))
"""


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.fixture(scope="module")
def after_the_job(tmp_path_factory):
    path = tmp_path_factory.mktemp("warm") / "cache"
    run(JOB, env={"KERNELCACHE_DIR": path})
    return path


@pytest.fixture
def warm(folder, after_the_job):
    """The cache folder, as one run of JOB leaves it."""
    return shutil.copytree(after_the_job, folder)


@functools.cache
def another_kernel():
    return kc.jit(np.negative, cache=kc.Cache(disable=True)).compile(np.ones(3)).entries[0]


DAMAGE = {
    "truncated": lambda file, _: file.write_bytes(file.read_bytes()[:-100]),
    "empty": lambda file, _: file.write_bytes(b""),
    "flipped": lambda file, _: file.write_bytes(flip(file.read_bytes())),
    "missing": lambda file, _: file.unlink(),
    "in a file for a folder": lambda file, _: (shutil.rmtree(file.parent), file.parent.touch()),
    "a pipe": lambda file, _: (file.unlink(), os.mkfifo(file)),
    "huge": lambda file, _: os.truncate(file, 1 << 34),
    "filed under another key": lambda file, _: file.write_bytes(packed(another_kernel())),
    "refused by the loader": lambda file, entry_id: with_binary(file, entry_id, b"not a library"),
    "without its function": lambda file, entry_id: with_binary(file, entry_id, another_kernel().binary),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_rebuild_replaces_a_bad_entry(folder, warm, cli, damage):
    (row,) = cli("ls", "--json")
    DAMAGE[damage](record_file(folder, row["id"]), row["id"])
    counts, warnings = run(JOB)
    assert counts == [1, 1]
    assert warnings.count("\n") == 1
    assert row["id"][:8] in warnings
    assert run(JOB) == ([0, 0], "")
    assert len(record_files(folder)) == 1
    assert "Its stored entry could not be used" in cli("why")


def test_a_cubin_that_the_driver_refuses_is_rebuilt(folder, simulator, counted):
    x = random(4)
    (stored,) = kc.jit(np.negative).compile(x, target="sm_90").entries
    with_binary(record_file(folder, stored.id), stored.id, b"not a cubin")
    result = kc.jit(np.negative, cache=kc.Cache())(simulator.to_device(x))
    assert (simulator.to_host(result) == -x).all()
    assert (counted("compiles"), counted("errors")) == (2, 1)
    assert kc.Cache().get(stored.key).binary == stored.binary


def test_a_fresh_build_that_does_not_load_is_an_error_not_a_loop(folder, monkeypatch, counted):
    monkeypatch.setenv("CC", "cc -fvisibility=hidden")
    with pytest.raises(kc.DeviceError, match="does not load"):
        kc.jit(np.negative)(np.ones(3))
    assert counted("compiles") <= 2


RUIN = {
    "garbage": lambda store: (store / "cache.db").write_bytes(os.urandom(50_000)),
    "garbage after the header": lambda store: (db := store / "cache.db").write_bytes(
        db.read_bytes()[:4096].ljust(50_000, b"?")
    ),
    "empty": lambda store: (store / "cache.db").write_bytes(b""),
    "deleted": lambda store: (store / "cache.db").unlink(),
    "a folder": lambda store: ((store / "cache.db").unlink(), (store / "cache.db").mkdir()),
    "without its table": lambda store: sql(store.parent.parent, "DROP TABLE Cache"),
    "a file for a store": lambda store: (shutil.rmtree(store), store.write_text("?")),
}


@pytest.mark.parametrize("ruin", RUIN)
def test_a_ruined_database_is_made_anew(folder, ruin):
    run(LIGHT_JOB)
    # With its hint, the job would hit and never open the database.
    (store_of(folder) / "hints").unlink()
    RUIN[ruin](store_of(folder))
    counts, warnings = run(LIGHT_JOB)
    assert counts == [1, 1]
    assert warnings.count("\n") == 1
    assert "Starting a new one" in warnings
    assert run(LIGHT_JOB) == ([0, 0], "")
    assert len(record_files(folder)) == 1
    assert not list(folder.glob("kc-v2/old-*"))


def test_processes_that_find_the_same_ruin_end_with_a_warm_store(folder):
    run(LIGHT_JOB)
    RUIN["garbage"](store_of(folder))
    (store_of(folder) / "hints").unlink()
    race([LIGHT_JOB] * 8)
    assert run(LIGHT_JOB) == ([0, 0], "")


def test_a_folder_removed_in_mid_run_is_made_anew(folder, cli):
    code = """
    import shutil
    cache = kc.Cache()
    cache.insert(entry("a"))
    shutil.rmtree(sys.argv[1])
    cache.get_or_compile(key("b"), lambda: binary("b"))
    cache.get_or_compile(key("c"), lambda: shutil.rmtree(sys.argv[1]) or binary("c"))
    """
    assert run(code, folder)[1] == ""
    assert kc.Cache().get(key("c")).binary == binary("c")
    assert cli("stats", "--json")["compiles"] == 1


def test_a_store_cleared_in_the_middle_of_a_read_is_a_plain_miss(folder, monkeypatch, counted):
    kc.Cache().insert(entry("a"))
    real = RecordFiles.fetch

    def fetch(*arguments):
        run("kc.Cache().clear(); kc.Cache().insert(entry('b'))")
        return real(*arguments)

    monkeypatch.setattr(RecordFiles, "fetch", fetch)
    assert kc.Cache().get(key("a")) is None
    assert (counted("errors"), len(kc.Cache())) == (0, 1)


def test_a_job_that_copies_its_own_cache_loses_no_later_write(folder, tmp_path):
    code = """
    import shutil, subprocess
    kc.Cache().insert(entry("a"))
    shutil.copytree(*sys.argv[1:])
    stats = lambda: json.loads(subprocess.check_output([sys.executable, "-m", "kernelcache", "stats", "--json"]))
    stats(), kc.Cache().insert(entry("b"))
    print(stats()["entries"])
    """
    assert run(code, folder, tmp_path / "copy") == (2, "")


def test_a_path_that_starts_with_two_slashes_is_the_same_folder(folder, warm):
    assert run(JOB, env={"KERNELCACHE_DIR": f"/{folder}"}) == ([0, 0], "")


def test_sweeping_removes_only_names_that_the_cache_could_have_made(folder, tmp_path, cli):
    kc.Cache().insert(entry("a"))
    mine = [tmp_path / "mine/thesis.tex", tmp_path / "mine" / f"{'0' * 32}.kce", folder / "kc-v2/old-results"]
    mine[0].parent.mkdir()
    for path in mine:
        path.touch()
        os.utime(path, (0, 0))
    for link in (folder / "kc-v2/locks", store_of(folder) / "00"):
        link.symlink_to(tmp_path / "mine")
    cli("prune"), cli("verify", "--fix"), cli("clear", "--yes")
    assert all(path.exists() for path in mine)


@pytest.mark.parametrize("name", ["counters", "toolchains/*"])
def test_a_damaged_side_file_does_no_harm(folder, warm, cli, name):
    (file,) = folder.glob(f"kc-v2/{name}")
    file.write_bytes(flip(file.read_bytes()))
    assert run(JOB) == ([0, 0], "")
    assert cli("stats", "--json")["disk_hits"] == 1


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def every_command(cli):
    cli("ls"), cli("stats"), cli("why"), cli("doctor"), cli("prune")


def test_no_pickle_in_a_row_is_loaded(folder, tmp_path, cli):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    for name in "ab":
        kc.Cache().insert(entry(name))
    sql(folder, "UPDATE Cache SET mode = 4, value = ?1, tag = ?1, filename = NULL WHERE key = ?2", trap, key("a").id)
    sql(folder, "INSERT INTO Cache (key, raw, mode, value) VALUES (?1, 0, 4, ?1)", trap)
    record_file(folder, key("b").id).write_bytes(trap)
    (store_of(folder) / "hints").unlink()
    assert kc.Cache().get(key("a")) is kc.Cache().get(key("b")) is None
    every_command(cli)
    assert len(cli("verify", "--fix", "--json", status=1)["damaged"]) == 2
    assert len(kc.Cache()) == 0
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("way", ["absolute", "relative", "link"])
def test_no_file_outside_the_store_is_read_or_removed(folder, tmp_path, cli, way):
    outside = tmp_path / "outside"
    outside.write_bytes(packed(kc.Entry(key("a"), b"from outside")))

    def plant():
        kc.Cache().insert(entry("a"))
        if way == "link":
            (file := record_file(folder, key("a").id)).unlink()
            file.symlink_to(outside)
        else:
            sql(folder, "UPDATE Cache SET filename = ?", str(outside) if way == "absolute" else "../../../outside")

    plant()
    assert kc.Cache().get_or_compile(key("a"), lambda: binary("a")).binary == binary("a")
    for command in (["rm", key("a").id], ["prune", "--max-size", "0"], ["clear", "--yes"]):
        plant()
        cli(*command)
    assert outside.exists()


def test_no_edited_setting_is_applied(folder, tmp_path, cli):
    run("kc.Cache().insert(entry('a'))")
    edits = {"_directory": str(tmp_path / "elsewhere"), "sqlite_journal_mode": "off", "sqlite_user_version": 7}
    edits |= {"size_limit": 1, "cull_limit": 100, "statistics": 1, "eviction_policy": "bogus", "size": -(10**12)}
    for name, value in edits.items():
        sql(folder, "INSERT OR REPLACE INTO Settings VALUES (?, ?)", name, value)
    code = "[kc.Cache(max_size=5500).insert(entry(name)) for name in 'bcdefg']; print(len(kc.Cache()))"
    assert run(code) == (4, "")
    every_command(cli)
    assert not (tmp_path / "elsewhere").exists()
    assert sql(folder, "PRAGMA user_version") + sql(folder, "PRAGMA journal_mode") == [(0,), ("wal",)]
