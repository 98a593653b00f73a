"""Folders that are full, read-only, shared, foreign, remote or not there at all."""

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.settings import mounts
from kernelcache.settings.folder import choose_folder
from tests.artifacts import entry, key, snapshot, store_of
from tests.processes import require_privilege, run, start

ALICE, BOB, TEAM = 61_001, 61_002, 61_000
# What the job will need is imported first, as the interpreter may be in a folder that only root can read.
BECOME = "import encodings.ascii; os.setgroups([{team}]); os.setgid({uid}); os.setuid({uid}); os.umask(0o022)\n"
JOB = """
for name in sys.argv[1:]:
    assert kc.jit(getattr(np, name))(np.array([1.5])) == getattr(np, name)(1.5)
print(json.dumps([kc.stats().disk_hits, kc.stats().compiles]))
"""


def as_user(uid):
    require_privilege(os.geteuid() == 0, "to be another user")
    return BECOME.format(uid=uid, team=TEAM)


@pytest.fixture
def place(monkeypatch):
    """A folder that other users can reach, with a temporary folder and no home in it."""
    path = Path(tempfile.mkdtemp())
    path.chmod(0o755)
    (path / "tmp").mkdir()
    (path / "tmp").chmod(0o1777)
    monkeypatch.setenv("TMPDIR", str(path / "tmp"))
    monkeypatch.setenv("KERNELCACHE_DIR", str(path / "cache"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    yield path
    subprocess.run(["chmod", "-R", "u+w", path], check=True)
    shutil.rmtree(path)


def test_importing_touches_no_file(place):
    assert run("print(kc.stats().misses)", env={"HOME": place, "KERNELCACHE_DIR": None}) == (0, "")
    assert [path.name for path in place.rglob("*")] == ["tmp"]


def test_looking_creates_nothing(place, cli):
    for command in ("ls", "stats", "why", "verify", "doctor", "prune", "clear --yes", "stats --zero"):
        cli(*command.split())
    assert key("a") not in kc.Cache()
    assert not (place / "cache").exists()


def test_a_full_disk(place):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require_privilege(
        shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode, "no mount namespaces"
    )
    code = f"""
    import subprocess
    disk = os.environ["TMPDIR"]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], check=True)
    os.environ["KERNELCACHE_DIR"] = disk + "/cache"
    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        return done.returncode, done.stdout.strip(), done.stderr.splitlines()
    def job(*names):
        return python("-c", {"import json, sys, numpy as np, kernelcache as kc" + JOB!r}, *names)
    def fill():
        subprocess.run(f"cat /dev/zero >> {{disk}}/filler", shell=True, stderr=subprocess.DEVNULL)
    job("floor"), kc.Cache().insert(kc.Entry(key("large"), os.urandom(300_000), name="large")), os.fork() or os._exit(0)
    fill()
    results = [job("floor", "ceil", "rint"), python("-m", "kernelcache", "prune", "--name", "large")]
    results.append(job("floor", "ceil"))
    kc.Cache().insert(kc.Entry(key("large"), os.urandom(150_000))), os.fork() or os._exit(0)
    fill()
    print(json.dumps([*results, python("-m", "kernelcache", "clear", "--yes"), job("floor"), job("floor")]))
    """
    full, pruned, after_prune, cleared, _, after_clear = run(code, wrapper=unshare)[0]
    assert full[:2] == [0, "[1, 2]"]
    assert len(full[2]) == 1
    assert "full" in full[2][0]
    assert pruned[0] == cleared[0] == 0
    assert after_prune == [0, "[1, 1]", []]
    assert after_clear[:2] == [0, "[1, 0]"]


@pytest.mark.parametrize("writer_was_killed", [False, True])
def test_a_read_only_folder_hits_and_stays_byte_identical(place, writer_was_killed):
    start(JOB + "os.kill(os.getpid(), 9)" * writer_was_killed, "floor").communicate()
    assert (store_of(place / "cache") / "cache.db-wal").exists() is writer_was_killed
    subprocess.run(["chmod", "-R", "a+rX,a-w", place / "cache"], check=True)
    before = snapshot(place / "cache")
    counts, warnings = run((as_user(ALICE) if os.geteuid() == 0 else "") + JOB, "floor", "ceil", "rint")
    assert counts == [1, 2]
    assert warnings.count("\n") == 1
    assert "read-only" in warnings
    assert "KERNELCACHE_DIR" in warnings
    after = snapshot(place / "cache")
    # Marking an entry as used needs no write permission for its owner, and changes no byte.
    assert {path: data for path, (data, _) in after.items()} == {path: data for path, (data, _) in before.items()}
    assert after == before or os.geteuid() != 0


def test_a_folder_that_cannot_be_made_is_one_warning(place):
    (place / "file").touch()
    counts, warnings = run(JOB, "floor", "ceil", env={"KERNELCACHE_DIR": place / "file/cache"})
    assert counts == [0, 2]
    assert warnings.count("\n") == 1
    assert "Not a directory" in warnings


@pytest.mark.parametrize("home", [None, "/nonexistent"])
def test_with_no_home_or_passwd_entry_a_private_folder_is_used(place, home):
    env = {"HOME": home, "KERNELCACHE_DIR": None}
    (cold, warnings), (warm, _) = (run(as_user(ALICE) + JOB, "floor", env=env) for _ in range(2))
    (fallback,) = (place / "tmp").iterdir()
    assert (cold, warm) == ([0, 1], [1, 0])
    assert warnings.count("\n") == 1
    assert str(fallback) in warnings
    assert (stat.S_IMODE(fallback.stat().st_mode), fallback.stat().st_uid) == (0o700, ALICE)


def test_the_default_folder_is_private(place):
    assert run("os.umask(0)" + JOB, "floor", env={"HOME": place, "KERNELCACHE_DIR": None}) == ([0, 1], "")
    assert stat.S_IMODE((place / ".cache/kernelcache").stat().st_mode) == 0o700


def test_a_default_folder_that_is_open_to_others_is_closed(place):
    (place / ".cache/kernelcache").mkdir(parents=True)
    (place / ".cache/kernelcache").chmod(0o777)
    run("key('a') in kc.Cache()", env={"HOME": place, "KERNELCACHE_DIR": None})
    assert stat.S_IMODE((place / ".cache/kernelcache").stat().st_mode) == 0o700


def test_a_run_as_root_leaves_a_users_folder_theirs(place):
    become = as_user(ALICE)
    (place / "cache").mkdir()
    os.chown(place / "cache", ALICE, ALICE)
    run(JOB, "floor")
    assert run(become + JOB, "floor", "ceil") == ([1, 1], "")
    assert {path.stat().st_uid for path in (place / "cache").rglob("*")} == {ALICE}


def test_a_default_folder_that_someone_else_owns_is_refused(place):
    become, default = as_user(ALICE), place / ".cache/kernelcache"
    run(JOB, "floor", env={"KERNELCACHE_DIR": default})
    subprocess.run(f"chown -R {BOB} {default} && chmod -R a+rwX {default}", shell=True, check=True)
    before = snapshot(default)
    counts, warnings = run(become + JOB, "floor", env={"HOME": place, "KERNELCACHE_DIR": None})
    assert counts == [0, 1]
    assert f"belongs to another user (uid {BOB})" in warnings
    assert snapshot(default) == before


def test_a_fallback_folder_that_someone_else_owns_is_refused(place):
    become, taken = as_user(ALICE), place / f"tmp/kernelcache-{ALICE}-default"
    run(JOB, "floor", env={"KERNELCACHE_DIR": taken})
    subprocess.run(f"chown -R {BOB} {taken} && chmod -R a+rwX {taken}", shell=True, check=True)
    before = snapshot(taken)
    only_tmpdir = "from kernelcache.settings import folder; folder._TEMPORARY_FOLDERS = ()"
    counts, warnings = run(become + only_tmpdir + JOB, "floor", env={"HOME": None, "KERNELCACHE_DIR": None})
    assert counts == [0, 1]
    assert "belongs to another user" in warnings
    assert snapshot(taken) == before


@pytest.mark.parametrize("mode", [0o2770, 0o770])
def test_two_users_share_a_group_writable_folder(place, cli, mode):
    alice, bob = as_user(ALICE), as_user(BOB)
    (place / "cache").mkdir()
    os.chown(place / "cache", 0, TEAM)
    (place / "cache").chmod(mode)
    first = start(alice + JOB + "sys.stdout.flush(), sys.stdin.readline()", "floor")
    first.stdout.readline()
    assert run(bob + JOB, "floor", "ceil") == ([1, 1], "")
    assert first.communicate("\n")[1] == ""
    assert run(alice + JOB, "ceil", "rint") == ([1, 1], "")
    assert run(bob + "kc.Cache(max_size=1500).insert(entry('a')); print(kc.stats().evictions)") == (3, "")
    assert cli("stats", "--json").items() >= {"compiles": 3, "disk_hits": 2, "entries": 1, "errors": 0}.items()
    assert cli("verify", "--json")["leftovers"] == 0


def mount_table(path, mounts_by_point):
    points = {str(point).replace(" ", "\\040"): kind for point, kind in mounts_by_point.items()}
    lines = [
        f"{at} 1 0:{at} / {point} rw shared:1 - {kind} src rw\n" for at, (point, kind) in enumerate(points.items())
    ]
    path.write_text("".join(lines))
    return str(path)


@pytest.mark.parametrize("kind", ["lustre", "gpfs", "fuse.sshfs"])
def test_a_clusters_file_system_is_no_place_for_the_store(place, monkeypatch, kind):
    monkeypatch.setattr(mounts, "MOUNT_TABLE", mount_table(place / "mountinfo", {"/": "ext4", place / "cache": kind}))
    assert Path(choose_folder(str(place / "cache")).path).parent == place / "tmp"


def test_on_a_network_file_system_the_store_moves_to_the_node(place, cli, monkeypatch):
    home = place / "net home"
    home.mkdir()
    (place / "link").symlink_to(home)
    table = mount_table(place / "mountinfo", {"/": "ext4", home: "nfs4", f"{home}2": "ext4"})
    monkeypatch.setenv("KERNELCACHE_DIR", str(place / "link/cache"))
    monkeypatch.setattr(mounts, "MOUNT_TABLE", table)
    code = f"from kernelcache.settings import mounts; mounts.MOUNT_TABLE = {table!r}" + JOB
    (cold, warnings), (warm, _) = run(code, "floor"), run(code, "floor")
    (local,) = (place / "tmp").iterdir()
    assert (cold, warm, warnings) == ([0, 1], [1, 0], "")
    assert [path.suffix for path in home.rglob("*") if path.is_file()] == [".kce"]
    assert stat.S_IMODE(local.stat().st_mode) == 0o700
    store = cli("doctor", "--json")["store"]
    assert store["folder"] == str(local)
    assert "network file system (nfs4)" in store["moved_because"]
    assert len(cli("ls", "--json")) == 1


def test_the_real_mount_table_is_read(tmp_path):
    found = subprocess.run(["findmnt", "-no", "FSTYPE", "-T", tmp_path], capture_output=True, text=True, check=True)
    assert mounts.file_system(str(tmp_path / "not/there")) == found.stdout.split()[-1]
    assert mounts.file_system("/proc/self") == "proc"


def test_two_names_for_one_folder_lose_nothing(folder, tmp_path, cli):
    kc.Cache().insert(entry("a"))
    (tmp_path / "alias").symlink_to(folder)
    for name in "bc":
        kc.Cache(tmp_path / "alias").get_or_compile(key(name), bytes)
        kc.Cache().get(key(name))
    assert cli("stats", "--json").items() >= {"entries": 3, "compiles": 2, "disk_hits": 2}.items()
