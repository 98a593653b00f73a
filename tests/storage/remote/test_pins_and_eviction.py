"""Pins where something other than `prune` evicts: Redis, the service, and a cache folder on a network."""

import pytest
import redis

import kernelcache as kc
from kernelcache.entries.run_entries import PIN_PREFIX, is_run_data
from kernelcache.storage.remote.backend import Refusal
from tests.artifacts import entry, key, noise, packed
from tests.processes import require
from tests.servers import Redis, Service, connect, missing


def put(remote, name, size=100_000):
    return remote.put(key(name).id, packed(kc.Entry(key(name), noise(size), name=str(name))))


def has(remote, *names):
    return [bool(remote.list(key(name).id)) for name in names]


@pytest.fixture
def small_redis(tmp_path, folder, monkeypatch):
    require(not missing("redis"), missing("redis"))
    with Redis(tmp_path / "redis", "--maxmemory", "6mb", "--maxmemory-policy", "volatile-lru") as server:
        monkeypatch.setenv("KERNELCACHE_REMOTE", server.url)
        with redis.Redis.from_url(server.url, protocol=2) as admin:
            yield connect(server.url), admin


def sweep(remote, name):
    """Uploads several times what the server has room for."""
    for number in range(300):
        put(remote, f"{name} {number}")


def test_redis_evicts_all_but_what_is_pinned_or_revoked(small_redis, cli):
    remote, admin = small_redis
    for name in ("kept", "twice", "rebuilt", "old", "bad"):
        put(remote, name)
    assert "volatile-lru" not in cli("pin", "v1", "--name", "kept", "--name", "twice", "--name", "rebuilt")
    cli("pin", "v2", "--name", "twice")
    cli("revoke", key("bad").id)
    cli("rm", "--remote", key("rebuilt").id)
    put(remote, "rebuilt")
    # Another toolchain's build shares the hash.
    remote.put(key("kept", toolchain="other").id, packed(entry("kept", toolchain="other")))
    sweep(remote, "first")
    assert admin.info("stats")["evicted_keys"] > 200
    assert has(remote, "kept", "twice", "rebuilt") == [True] * 3
    assert key("bad").id[:8] in cli("revoke", "--list", "--dir", admin.config_get("dir")["dir"] + "/node")
    cli("unpin", "v1")
    expiring = [admin.ttl(f"kernelcache:v2:{key(name).id[:32]}") > 0 for name in ("kept", "twice", "rebuilt")]
    assert expiring == [True, False, True]


def test_prune_lets_redis_evict_what_an_earlier_release_stored(small_redis, cli):
    remote, admin = small_redis
    admin.hset(name := f"kernelcache:v2:{key('a').id[:32]}", key("a").id[32:], packed(entry("a")))
    cli("prune", "--remote", "--max-size", "1GB")
    assert admin.ttl(name) > 10 * 365 * 86_400
    assert has(remote, "a") == [True]


def test_a_redis_that_evicts_any_key_still_works_and_is_named(small_redis, cli):
    remote, admin = small_redis
    admin.config_set("maxmemory-policy", "allkeys-lru")
    sweep(remote, "first")
    put(remote, "a")
    assert "volatile-lru" not in cli("doctor")
    for command in (("pin", "v1", "--name", "a"), ("pins",), ("doctor",)):
        assert "volatile-lru" in cli(*command)
    admin.execute_command("ACL", "SETUSER", "default", "-info", "-expire")
    assert put(remote, "b")
    assert "volatile-lru" not in cli("pins")


def test_a_redis_that_is_full_of_pins_refuses_uploads(small_redis, cli):
    remote, admin = small_redis
    for number in range(20):
        put(remote, number)
    cli("pin", "v1", "--name", "*")
    admin.config_set("maxmemory", "2mb")
    with pytest.raises(Refusal, match="maxmemory"):
        put(remote, "new")
    assert cli("pins", "--json")[0]["entries"] == 20
    cli("unpin", "v1")
    assert cli("pins", "--json") == []


def test_the_service_spares_what_is_pinned_from_afar_or_on_its_machine(tmp_path, folder, cli):
    with Service(tmp_path / "service", env={"KERNELCACHE_MAX_SIZE": "450kB"}) as service:
        remote = connect(service.url)
        for name in ("far", "near", "old"):
            put(remote, name)
        cli("pin", "v1", "--name", "far", "--remote", service.url)
        cli("pin", "v2", "--name", "near", "--dir", service.store)
        for number in range(5):
            put(remote, number)
        assert has(remote, "far", "near", "old", 2, 3, 4) == [True, True, False, False, True, True]
        with pytest.raises(Refusal, match="507"):
            put(remote, "large", 300_000)
        assert "pinned entries leave no room" in service.log()
        assert has(remote, "large", 3, 4) == [False, True, True]
        cli("unpin", "v2", "--remote", service.url)
        put(remote, "large", 300_000)
        assert has(remote, "far", "near", "large") == [True, False, True]


def test_a_cache_folder_on_a_network_trims_around_its_pins(on_node, tmp_path, uploaded, cli, caplog):
    def insert(names):
        for name in names:
            kc.Cache(max_size=256 * 35_000).insert(entry(name, 10_000))
            uploaded()
        return {each.id for each in shared.list() if not is_run_data(each.id)}

    on_node("one")
    shared = connect(tmp_path / "home/kernelcache")
    first, *others = [name for name in range(9999) if key(name).id.startswith("00")][:10]
    insert([first])
    cli("pin", "v1", "--name", first)
    assert insert(others[:6]) == {key(name).id for name in (first, *others[4:6])}
    shared.put(shared.list(PIN_PREFIX)[0].id, b"rubbish", replace=True)
    assert len(insert(others[6:])) == 6
    assert "cannot be read" in caplog.text
    assert "1 pin" in cli("clear", input="y\n")
    assert shared.list(PIN_PREFIX) == []
