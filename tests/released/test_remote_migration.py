"""`kernelcache migrate --remote` moves what 0.2 put on a remote, on every back end."""

import signal

import pytest

import kernelcache as kc
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote.backend import open_remote
from kernelcache.support.blob import Blob
from tests.artifacts import entry, key, noise, packed, packed_by_0_2, snapshot
from tests.processes import race, start
from tests.released import job
from tests.released.frozen import HERE, copy_of, records_in
from tests.remote_fixtures import with_tiers
from tests.servers import BUCKET, SECRET, connect
from tests.storage.remote.mock_cloud import MockCloud

COMMON, ONLY_OLD = job.own_entries("0.2.0")
FROZEN = {path.stem: path.read_bytes() for path in (HERE / "0.2.0/remote").rglob("*.kce")}
EVERY_KIND = with_tiers(["folder", "redis", "cluster", "s3", "azure"])


@pytest.fixture(autouse=True)
def _signed(folder, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", job.SHARED_KEY)


@pytest.fixture
def kind():
    return "folder"


def old_names(url):
    return open_remote(parse_address(url)._replace(layout=1), 10)


def put_as_0_2(url, records):
    old = old_names(url)
    for entry_id, data in records.items():
        old.put(entry_id, Blob(data), replace=True)


def held_by(url):
    remote = connect(url)
    return {each.id: remote.get(each.id) for each in remote.list()}


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_doctor_says_that_it_is_due_and_the_signed_records_move_unchanged(url, cli, node, monkeypatch):
    put_as_0_2(url, FROZEN)
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    (warning,) = cli("doctor", "--json")["warnings"]
    assert "6 entries" in warning
    assert "`kernelcache migrate --remote`" in warning
    assert SECRET not in warning
    assert node(url).get(ONLY_OLD.key) is None
    assert "Moved 6 entries" in cli("migrate", "--remote")
    assert (held_by(url), old_names(url).list()) == (FROZEN, [])
    # A node that may write would list its hit there later, during another test.
    assert node(url, remote_read_only=True).get(ONLY_OLD.key).binary == ONLY_OLD.binary
    assert len(cli("ls", "--remote", "--origin", "cuda", "--json")) == 2
    assert cli("doctor", "--json")["warnings"] == []
    assert "Moved 0 entries" in cli("migrate", "--remote")


def test_the_old_names_are_those_of_0_2_in_redis_and_in_a_bucket(running, cli, monkeypatch):
    url, entry_id = running("redis").fresh_url(), ONLY_OLD.id
    connect(url)._client.each([("HSET", f"kernelcache:v1:{entry_id[:32]}", entry_id[32:], FROZEN[entry_id])])
    cli("migrate", "--remote", url)
    assert held_by(url) == {entry_id: FROZEN[entry_id]}
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy")
    with MockCloud() as cloud:
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{cloud.server_port}")
        cloud.objects |= {f"team/kc-v1/shared/{each[:2]}/{each}.kce": data for each, data in FROZEN.items()}
        cli("migrate", "--remote", f"gs://{BUCKET}/team?endpoint={cloud.endpoint}")
        assert cloud.objects == {f"team/kc-v2/shared/{each[:2]}/{each}.kce": data for each, data in FROZEN.items()}


@pytest.mark.parametrize("newer", ["sound", "damaged", "unsigned"])
def test_a_record_under_the_new_name_stays_unless_only_the_old_one_can_be_used(tmp_path, cli, node, newer):
    remote = copy_of("0.2.0", "remote", copy_of("0.3.0", "remote", tmp_path / "remote"))
    if newer != "sound":
        (path,) = remote.glob(f"kc-v2/**/{COMMON.id}.kce")
        path.write_bytes(b"rubbish" if newer == "damaged" else packed(COMMON))
    assert f"{4 if newer == 'sound' else 3} already there" in cli("migrate", "--remote", remote)
    assert node(remote).get(COMMON.key).binary == (b"0.3.0" if newer == "sound" else b"0.2.0")
    assert records_in(remote / "kc-v1") == set()


def test_records_move_without_their_key_and_a_damaged_one_is_moved_or_left_but_never_dropped(url, cli, monkeypatch):
    monkeypatch.delenv("KERNELCACHE_SIGNING_KEY")
    large = packed_by_0_2(kc.Entry(key("large"), noise(9_000_000)))
    movable = FROZEN | {key("large").id: large, key("rubbish").id: b"rubbish"}
    put_as_0_2(url, movable | {key("cut").id: large[:100_000]})
    said = cli("migrate", "--remote", url, status=1)
    assert f"Not moved: {key('cut').id[:8]}: it is cut short" in said
    assert held_by(url) == movable
    assert [each.id for each in old_names(url).list()] == [key("cut").id]


@pytest.mark.parametrize("kind", ["folder", "redis"])
@pytest.mark.parametrize("step", ["put", "remove"])
def test_a_kill_loses_nothing_and_a_second_run_finishes(url, cli, step):
    put_as_0_2(url, FROZEN)
    code = """
    import itertools
    from kernelcache.cli.main import main
    from kernelcache.settings.address import parse_address
    from kernelcache.storage.remote.backend import open_remote
    url, step = sys.argv[1:]
    back_end, calls = type(open_remote(parse_address(url), 10)), itertools.count()
    method = getattr(back_end, step)
    setattr(back_end, step, lambda *given: os.kill(os.getpid(), 9) if next(calls) == 3 else method(*given))
    main(["migrate", "--remote", url])
    """
    with start(code, url, step) as process:
        assert process.wait() == -signal.SIGKILL
    left = {each.id for each in old_names(url).list()}
    assert left
    assert left | held_by(url).keys() == FROZEN.keys()
    cli("migrate", "--remote", url)
    assert (held_by(url), old_names(url).list()) == (FROZEN, [])


@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_racing_migrations_all_succeed(url):
    records = {key(name).id: packed_by_0_2(entry(name)) for name in range(100)}
    put_as_0_2(url, records)
    code = f"""
    from kernelcache.cli.main import main
    sys.stdout = open(os.devnull, "w")
    main(["migrate", "--remote", {url!r}])
    """
    assert race([code] * 3) == [(None, "")] * 3
    assert (held_by(url), old_names(url).list()) == (records, [])


@pytest.mark.parametrize(("refused", "cause"), [("hsetnx", "refused"), ("hdel", "its old copy stays")])
def test_a_remote_that_refuses_keeps_every_record(running, cli, refused, cause):
    server = running("redis")
    put_as_0_2(url := server.fresh_url(), FROZEN)
    connect(url)._client.each([("ACL", "SETUSER", refused, "on", ">pw", "~*", "+@all", f"-{refused}")])
    said = cli("migrate", "--remote", f"redis://{refused}:pw@127.0.0.1:{server.port}", status=1)
    assert cause in said
    assert "6 failed" in said
    assert len(old_names(url).list()) == 6
    cli("migrate", "--remote", url)
    assert held_by(url) == FROZEN


def test_doctor_names_a_cache_folder_on_the_network(folder, tmp_path, cli, monkeypatch):
    copy_of("0.2.0", "remote", folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("kernelcache.settings.mounts.file_system", lambda path: "nfs4" * (path == str(folder)))
    (warning,) = cli("doctor", "--json")["warnings"]
    assert f"`kernelcache migrate --remote {folder}`" in warning
    cli("migrate", "--remote")
    assert kc.Cache().get(ONLY_OLD.key).binary == ONLY_OLD.binary


def test_a_remote_that_is_not_named_not_there_or_not_to_be_changed_is_an_error(tmp_path, cli, monkeypatch):
    assert "no remote is named" in cli("migrate", "--remote", status=2)
    assert "there is no folder" in cli("migrate", "--remote", tmp_path / "typo", status=1)
    before = snapshot(remote := copy_of("0.2.0", "remote", tmp_path / "remote"))
    monkeypatch.setenv("KERNELCACHE_REMOTE_READ_ONLY", "1")
    assert "KERNELCACHE_REMOTE_READ_ONLY" in cli("migrate", "--remote", remote, status=2)
    assert snapshot(remote) == before
