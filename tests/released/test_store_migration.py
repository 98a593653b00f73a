"""A store of 0.2 moves at its first open, and nothing that happens meanwhile loses an entry."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import kernelcache as kc
from tests import servers
from tests.artifacts import entry, key, packed_by_0_2, record_file, snapshot, sql
from tests.processes import race, require_privilege, run
from tests.released import job
from tests.released.frozen import HERE, RELEASES, copy_of, records_in

COMMON, ONLY_OLD = job.own_entries("0.2.0")
OLD_RECORDS = records_in(HERE / "0.2.0/store")
COUNT = RELEASES["0.2.0"]
# Four of the ids are in both releases' stores.
COUNT_OF_BOTH = sum(RELEASES.values()) - 4
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def old(folder):
    return copy_of("0.2.0", "store", folder)


def old_database(folder):
    return closing(sqlite3.connect(folder / "kc-v1/store/cache.db", isolation_level=None))


def old_file(folder, entry_id):
    with old_database(folder) as database:
        ((name,),) = database.execute("SELECT filename FROM Cache WHERE key = ?", [entry_id])
    return folder / "kc-v1/store" / name


def add_old_entries(folder, names, size=1000):
    """Adds entries as 0.2 did, but with no index rows."""
    with old_database(folder) as database:
        database.execute("BEGIN")
        for name in names:
            entry_id, data = key(name).id, packed_by_0_2(entry(name, size))
            path = folder / "kc-v1/store" / (file := f"{entry_id[:2]}/{os.urandom(16).hex()}.kce")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
            insert = "INSERT INTO Cache (key, raw, mode, filename, size, store_time) VALUES (?, 1, 2, ?, ?, 0)"
            database.execute(insert, [entry_id, file, len(data)])
        database.execute("COMMIT")


def in_new_process(*words):
    done = subprocess.run([sys.executable, "-m", "kernelcache", *words, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)


def test_the_records_the_times_of_use_and_the_counters_move_and_the_old_folder_goes(old, cli):
    os.utime(old_file(old, ONLY_OLD.id), (1e9, 1e9))
    (old / "kc-v1/toolchains").mkdir()
    (old / "kc-v1/toolchains/memo").touch()
    assert cli("stats", "--json").items() >= {"entries": COUNT, "compiles": COUNT}.items()
    assert os.listdir(old) == ["kc-v2"]
    assert records_in(old) == OLD_RECORDS
    assert [row["name"] for row in cli("ls", "--older-than", "1000d", "--json")] == [ONLY_OLD.name]
    assert "nothing left to move" in cli("migrate")
    cli("stats", "--zero")
    assert cli("stats", "--json")["compiles"] == 0


def test_the_size_limit_takes_the_least_recently_used_of_the_moved_entries(old):
    os.utime(old_file(old, ONLY_OLD.id), (1e9, 1e9))
    with old_database(old) as database:
        database.execute("UPDATE Cache SET store_time = 1e9 WHERE key = ?", [ONLY_OLD.id])
    cache = kc.Cache(max_size=sum(map(len, OLD_RECORDS)) + 200)
    cache.insert(entry("new", 10))
    assert (len(cache), ONLY_OLD.key in cache) == (COUNT, False)


@pytest.mark.parametrize("newer_is_damaged", [False, True])
def test_of_an_entry_that_both_releases_stored_the_newer_stays_unless_it_is_damaged(old, cli, newer_is_damaged):
    copy_of("0.3.0", "store", old)
    if newer_is_damaged:
        record_file(old, COMMON.id).write_bytes(b"rubbish")
    assert kc.Cache().get(COMMON.key).binary == (b"0.2.0" if newer_is_damaged else b"0.3.0")
    assert kc.Cache().get(ONLY_OLD.key).binary == ONLY_OLD.binary
    assert cli("verify", "--json").items() >= {"checked": COUNT_OF_BOTH, "damaged": []}.items()


def test_a_damaged_record_moves_as_it_is_and_holds_up_no_other(old, cli):
    old_file(old, COMMON.id).write_bytes(b"rubbish")
    old_file(old, ONLY_OLD.id).unlink()
    with old_database(old) as database:
        database.execute("INSERT INTO Cache (key, raw, mode, filename) VALUES (?, 1, 2, '../counters')", ["0" * 64])
        database.execute("INSERT INTO Cache (key, raw, mode, value) VALUES ('foreign', 1, 4, 'a pickle')")
    found = cli("verify", "--json", status=1)
    assert (found["checked"], [row["name"] for row in found["damaged"]]) == (COUNT - 1, ["common"])
    assert record_file(old, COMMON.id).read_bytes() == b"rubbish"
    assert kc.Cache().get_or_compile(COMMON.key, lambda: b"again").binary == b"again"


def test_a_ruined_old_database_costs_one_warning_and_none_of_the_newer_entries(old, caplog):
    copy_of("0.3.0", "store", old)
    (old / "kc-v1/store/cache.db").write_bytes(b"rubbish" * 1000)
    assert kc.Cache().get(key("absent")) is None
    assert caplog.text.count("is damaged") == 1
    assert in_new_process("stats")["entries"] == RELEASES["0.3.0"]
    assert os.listdir(old) == ["kc-v2"]


def test_a_remote_in_the_same_folder_and_what_is_not_ours_are_left_alone(old, tmp_path):
    copy_of("0.2.0", "remote", old)
    (old / "kc-v1/notes.txt").touch()
    (mine := tmp_path / "mine").mkdir()
    (mine / "thesis.tex").touch()
    (old / "kc-v1/plans").symlink_to(mine)
    assert len(kc.Cache()) == COUNT
    assert sorted(os.listdir(old / "kc-v1")) == ["notes.txt", "shared"]
    assert records_in(old / "kc-v1") == records_in(HERE / "0.2.0/remote")
    assert os.listdir(mine) == ["thesis.tex"]


def test_a_store_that_0_2_is_making_is_left_to_it_and_an_abandoned_one_goes(old):
    for name in ("a", "b"):
        (old / f"kc-v1/new-{name * 16}").mkdir()
    os.utime(old / f"kc-v1/new-{'b' * 16}", (1e9, 1e9))
    assert len(kc.Cache()) == COUNT
    assert os.listdir(old / "kc-v1") == [f"new-{'a' * 16}"]


def test_a_folder_that_0_2_makes_again_is_moved_again(old):
    assert in_new_process("stats")["entries"] == COUNT
    copy_of("0.2.0", "store", old)
    add_old_entries(old, ["later"])
    assert in_new_process("stats").items() >= {"entries": COUNT + 1, "compiles": 2 * COUNT}.items()
    assert kc.Cache().get(key("later")).binary == entry("later").binary
    assert os.listdir(old) == ["kc-v2"]


def test_while_0_2_is_stopped_in_a_write_its_entries_hit_and_the_one_that_it_adds_is_kept(old, monkeypatch):
    monkeypatch.setattr("kernelcache.storage.local.connection.BUSY_SECONDS", 0.05)
    with old_database(old) as writer:
        writer.execute("BEGIN IMMEDIATE")
        cache = kc.Cache()
        assert cache.get(ONLY_OLD.key).binary == ONLY_OLD.binary
        cache.insert(entry("new"))
    add_old_entries(old, ["later"])
    assert in_new_process("stats")["entries"] == len(cache) == COUNT + 2
    assert cache.get(COMMON.key).binary == COMMON.binary
    assert os.listdir(old) == ["kc-v2"]


def test_a_kill_at_any_step_loses_nothing_and_counts_nothing_twice(tmp_path):
    code = """
    import itertools, pathlib, shutil
    from kernelcache.events.counters import totals
    from kernelcache.settings.folder import Folder
    from kernelcache.storage.local import database, migration, writer
    migration.BATCH = 4
    # Between the commit of the new rows and that of the old ones' removal, no file is touched.
    drop = database.Database.drop
    database.Database.drop = lambda *arguments: (sys.audit("os.drop"), drop(*arguments))

    def die_at(step):
        steps, events = itertools.count(), {"os.link", "os.rename", "os.remove", "os.rmdir", "os.drop"}
        sys.addaudithook(lambda event, _: event in events and next(steps) == step and os.kill(os.getpid(), 9))

    def records(path):
        return sorted(each.read_bytes() for each in pathlib.Path(path).rglob("*.kce"))

    source, states = sys.argv[1], set()
    for step in itertools.count():
        path = shutil.copytree(source, f"{sys.argv[2]}/{step}")
        if not (child := os.fork()):
            die_at(step)
            kc.Cache(path)
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            break
        count, compiles = len(kc.Cache(path)), totals(Folder(path, False)).compiles
        states.add((count, compiles, records(path) == records(source), *os.listdir(path)))
    print(json.dumps([step, [*states]]))
    """
    (steps, states), warnings = run(code, HERE / "0.2.0/store", tmp_path)
    assert steps > 4 * COUNT
    assert (states, warnings) == ([[COUNT, COUNT, True, "kc-v2"]], "")


def test_racing_openers_each_find_every_entry(old):
    add_old_entries(old, range(600))
    code = """
    cache = kc.Cache(strict=True)
    cache.insert(entry(f"process {os.getpid()}"))
    print(sum(cache.get(key(name)).binary == binary(name) for name in reversed(range(600))))
    """
    assert race([code] * 4) == [(600, "")] * 4
    assert in_new_process("stats").items() >= {"entries": COUNT + 604, "errors": 0}.items()
    assert len(list(old.rglob("*.kce"))) == COUNT + 604
    assert os.listdir(old) == ["kc-v2"]
    assert sql(old, "SELECT value FROM Settings WHERE key = 'size'") == sql(old, "SELECT SUM(size) FROM Cache")


def test_the_service_migrates_its_store(tmp_path, node, cli):
    copy_of("0.2.0", "store", tmp_path / "server/store")
    with servers.Service(tmp_path / "server", env={"KERNELCACHE_SIGNING_KEY": "k"}) as service:
        assert node(service.url, signing_key="k").get(ONLY_OLD.key).binary == ONLY_OLD.binary
        assert len(cli("ls", "--remote", service.url, "--origin", "cuda", "--json")) == 2
        assert "Moved 0 entries" in cli("migrate", "--remote", service.url)
    assert os.listdir(service.store) == ["kc-v2"]


ON_A_MOUNT = """
    import shutil, subprocess
    from click.testing import CliRunner
    from kernelcache.cli.commands import doctor
    from kernelcache.cli.main import main
    doctor.check_adapters = lambda _: {}
    folder, wanted = os.environ["KERNELCACHE_DIR"], kc.Key({"source": "only 0.2.0"}, "sm_90", "own 1.0")
    def mount(*words):
        subprocess.run(["mount", *words], check=True)
    def cli(*words):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in words else [result.exit_code, result.output]
"""


def run_on_a_mount(code, *arguments):
    require_privilege(
        shutil.which("unshare") and not subprocess.run([*UNSHARE, "true"]).returncode, "no mount namespaces"
    )
    return run(ON_A_MOUNT + code, *arguments, wrapper=UNSHARE)


def test_a_read_only_store_hits_opens_whole_and_stays_as_it_is(old, tmp_path):
    copy_of("0.3.0", "store", old)
    before = snapshot(old)
    code = """
    mount("--bind", "-o", "ro", folder, folder)
    hits = [kc.Cache(strict=True).get(each).binary.decode() for each in (wanted, key("common", toolchain="own 1.0"))]
    cli("export", sys.argv[1])
    print(json.dumps([hits, cli("verify", "--json"), cli("stats", "--json"), cli("doctor", "--json"), cli("migrate")]))
    """
    (hits, verified, stats, doctor, migrated), warnings = run_on_a_mount(code, tmp_path / "all.kcb")
    assert (hits, warnings) == (["small", "0.3.0"], "")
    assert verified["damaged"] == []
    assert verified["checked"] == stats["entries"] == len(records_in(tmp_path / "all.kcb")) == COUNT_OF_BOTH
    assert stats["compiles"] > COUNT
    assert "read-only" in doctor["warnings"][0]
    assert (migrated[0], "read-only" in migrated[1]) == (1, True)
    assert snapshot(old) == before


def test_on_a_full_disk_entries_hit_and_move_once_there_is_room(folder):
    folder.mkdir()
    code = """
    from kernelcache.storage.local import opening
    mount("-t", "tmpfs", "-o", "size=1m", "none", folder)
    shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True)
    subprocess.run(f"cat /dev/zero > {folder}/filler", shell=True, stderr=subprocess.DEVNULL)
    states = []
    # Each page of room lets the migration get a little further.
    while "kc-v1" in os.listdir(folder):
        with kc.Cache() as cache:
            states.append([cache.get(wanted).binary.decode(), len(cache)])
        opening._stores.clear()
        os.truncate(f"{folder}/filler", os.path.getsize(f"{folder}/filler") - 4096)
    print(json.dumps([states, cli("verify", "--json")]))
    """
    (states, verified), warnings = run_on_a_mount(code, HERE / "0.2.0/store")
    assert len(states) > 10
    assert (states, warnings) == ([["small", COUNT]] * len(states), "")
    assert verified.items() >= {"checked": COUNT, "damaged": [], "leftovers": 0}.items()


def test_on_a_full_disk_unmoved_entries_can_be_removed(folder, tmp_path):
    add_old_entries(source := copy_of("0.2.0", "store", tmp_path / "source"), ["large"], 300_000)
    folder.mkdir()
    code = """
    mount("-t", "tmpfs", "-o", "size=1m", "none", folder)
    shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True)
    subprocess.run(f"cat /dev/zero > {folder}/filler", shell=True, stderr=subprocess.DEVNULL)
    counts = [len(kc.Cache())]
    for command in (["rm", key("large").id], ["clear", "--yes"]):
        counts += [cli(*command)[0], len(kc.Cache())]
    print(json.dumps(counts))
    """
    assert run_on_a_mount(code, source)[0] == [COUNT + 1, 0, COUNT, 0, 0]


def test_where_a_file_cannot_be_linked_it_is_copied(old):
    os.utime(old_file(old, ONLY_OLD.id), (1e9, 1e9))
    code = """
    # No link crosses from one mount to another.
    mount("--bind", f"{folder}/kc-v1", f"{folder}/kc-v1")
    print(json.dumps([row["name"] for row in cli("ls", "--older-than", "1000d", "--json")]))
    """
    assert run_on_a_mount(code) == ([ONLY_OLD.name], "")
    assert records_in(old / "kc-v2") == OLD_RECORDS
    assert not (old / "kc-v1/store").exists()
    assert in_new_process("stats")["compiles"] == COUNT
