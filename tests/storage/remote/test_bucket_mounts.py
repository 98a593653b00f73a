"""A folder remote on a mount that refuses what Mountpoint for S3 refuses. Each job has `mountpoint.c` preloaded."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.artifacts import entry, key, packed
from tests.processes import PRELUDE, run, start
from tests.servers import connect

CLIENT = f"""{PRELUDE}
from kernelcache.entries.record import encode
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote.backend import open_remote
remote = open_remote(parse_address(os.environ["MOUNT"]), 10)
def fresh_node():
    return kc.Cache(os.environ["KERNELCACHE_DIR"] + os.urandom(4).hex())
"""
with_any_options = pytest.mark.parametrize("allows", ["", "overwrite", "delete", "overwrite delete rename"])


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "mountpoint.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("mountpoint.c"), "-o", library], check=True)
    return library


@pytest.fixture
def allows():
    return ""


@pytest.fixture
def mount(tmp_path):
    (tmp_path / "mount").mkdir()
    (tmp_path / "mount").chmod(0o775)
    return tmp_path / "mount"


@pytest.fixture
def mounted(shim, mount, allows, folder):
    """The options of a process that sees the mount."""
    env = {"LD_PRELOAD": shim, "MOUNT": mount, "MOUNT_ALLOWS": allows, "KERNELCACHE_REMOTE": mount}
    return {"env": env, "prelude": CLIENT}


def files_in(mount):
    return sorted(path.name.replace(key("a").id, "a") for path in mount.rglob("*") if path.is_file())


def test_entries_are_shared_and_no_writer_leaves_a_draft(mount, mounted):
    code = """
    try:
        os.rename(os.environ["MOUNT"], os.environ["MOUNT"] + "2")
    except OSError as error:
        assert error.strerror == "Function not implemented"
    for name, size in (("a", 100), ("b", 9_000_000)):
        kc.Cache().get_or_compile(key(name), lambda: binary(name, size))
    kc.Cache().insert(entry(sys.argv[1]))
    print(json.dumps(kc.stats().remote_hits))
    """
    for node, hits in (("first", 0), ("second", 2)):
        mounted["env"]["KERNELCACHE_DIR"] = mount.with_name(node)
        assert run(code, node, **mounted) == (hits, "")
    assert [name for name in files_in(mount) if not name.endswith(".kce")] == [".rename-test"]
    assert {key(name).id for name in ("a", "b", "first", "second")} <= connect(mount).entries().keys()


@with_any_options
def test_the_latest_replacement_is_the_one_entry(mount, mounted, allows):
    code = """
    records = [encode(kc.Entry(key("a"), b"x" * size)).data for size in range(5)]
    stored = [remote.put(key("a").id, data, replace=number > 1) for number, data in enumerate(records)]
    assert [(each.id, each.bytes) for each in remote.list()] == [(key("a").id, len(records[-1]))]
    assert remote.read_part(key("a").id, 0, 9999) == records[-1].read()
    print(json.dumps([stored, fresh_node().get(key("a")).binary.decode()]))
    """
    assert run(code, **mounted) == ([[True, False, True, True, True], "xxxx"], "")
    records = [name for name in files_in(mount) if name.startswith("a.")]
    assert records == (["a.kce"] if allows else ["a.kce", "a.kce.1", "a.kce.2", "a.kce.3"])
    # From a mount with more rights.
    connect(mount).remove([key("a").id])
    assert not set(records) & set(files_in(mount))


@pytest.mark.parametrize("allows", ["", "overwrite delete"])
@pytest.mark.parametrize("mender", ["a job that misses", "a writer that did not look"])
def test_what_killed_writers_leave_is_never_used_and_blocks_nothing(mount, mounted, mender):
    killed = """
    import resource
    data = encode(entry("a", 100_000)).data
    remote.put(key("other").id, encode(entry("other")).data)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
    remote.put(key("a").id, data)
    """
    for written in (0, 50_000):
        with start(killed, written, **mounted) as writer:
            assert writer.wait() == -signal.SIGXFSZ
    assert {each.id: each.bytes for each in connect(mount).list()}[key("a").id] == 50_000
    code = """
    with fresh_node() as cache:
        if "misses" in sys.argv[1]:
            assert cache.get_or_compile(key("a"), lambda: b"built").binary == b"built"
        else:
            cache.insert(kc.Entry(key("a"), b"built"))
    print(json.dumps(fresh_node().get(key("a")).binary.decode()))
    """
    assert run(code, mender, **mounted)[0] == "built"


@pytest.mark.parametrize("allows", ["", "overwrite delete"])
def test_racing_writers_and_readers_end_with_a_whole_entry(mounted):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    def write_and_read(number):
        name = number // 8
        data = encode(kc.Entry(key(name), binary(number, 100_000))).data
        remote.put(key(name).id, data, replace=number % 2 == 1)
        found = reader.get(key(name))
        return found is None or found.binary in [binary(each, 100_000) for each in range(8 * name, 8 * name + 8)]
    reader = fresh_node()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write_and_read, range(80)))
    last = fresh_node()
    print(json.dumps([last.get(key(name)) is not None for name in range(10)]))
    """
    assert run(code, **mounted)[0] == [True] * 10


def test_a_file_that_is_being_written_is_a_plain_miss(mount, mounted):
    connect(mount).put(key("b").id, packed(entry("b")))
    code = """
    path = f"{os.environ['MOUNT']}/kc-v2/shared/{key('a').id[:2]}/{key('a').id}.kce"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb"):
        print(json.dumps([kc.Cache().get(key(name)) is not None for name in "ab"]))
    """
    assert run(code, **mounted) == ([False, True], "")


def test_runs_keep_their_lists_and_reports_and_rm_names_the_missing_option(mount, mounted):
    code = """
    import subprocess
    def command(*words):
        env = os.environ | {"KERNELCACHE_DIR": os.environ["KERNELCACHE_DIR"] + os.urandom(4).hex()}
        done = subprocess.run([sys.executable, "-m", "kernelcache", *words], env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr
    job = "import kernelcache as kc, sys; kc.Cache().get_or_compile(kc.Key({'name': sys.argv[1]}), bytes)"
    for name in "ab":
        assert command("run", "--job", "train", "--", sys.executable, "-c", job, name)[0] == 0
    print(json.dumps([command("pull", "--job", "train"), command("rm", "--remote", kc.Key({"name": "a"}).id)]))
    """
    ((_, pulled), (status, refusal)), _ = run(code, **mounted)
    assert "2 entries" in pulled
    assert status == 1
    assert "--allow-delete" in refusal
