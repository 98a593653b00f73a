"""Remotes behind a narrow or a long link. What that costs in seconds is in `tools/bench remote`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.storage.remote import progress, uploads
from kernelcache.storage.remote.tier import RemoteTier
from tests import servers
from tests.artifacts import entry, key, noise, packed
from tests.processes import run, wait_until
from tests.proxy import Proxy
from tests.remote_fixtures import with_tiers
from tests.servers import connect

TIMEOUT = 2
on_servers = pytest.mark.parametrize("kind", with_tiers(servers.KINDS[1:]))


@pytest.fixture
def proxy(running, kind):
    with Proxy(running(kind).port) as started:
        yield started


@on_servers
@pytest.mark.slow
def test_a_transfer_goes_on_past_the_timeout_while_it_moves(url, proxy, node, caplog):
    there, new = (kc.Entry(key(name), noise(3_000_000)) for name in "ab")
    connect(url).put(there.id, packed(there))
    proxy.bandwidth = len(there.binary) / (1.5 * TIMEOUT)
    with ThreadPoolExecutor(1) as pool, node(proxy.url(url), remote_timeout=TIMEOUT) as writer:
        found = pool.submit(node(proxy.url(url), remote_timeout=TIMEOUT).get, there.key)
        writer.insert(new)
    assert found.result().binary == there.binary
    assert connect(url).get(new.id) == packed(new)
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("kind", with_tiers(["s3"]))
def test_so_does_one_through_a_forked_childs_helper(url, proxy, folder, tmp_path):
    code = """
    import obstore, random
    binary = random.Random(0).randbytes(9_000_000)
    if not (child := os.fork()):
        with kc.Cache() as cache:
            cache.insert(kc.Entry(key("a"), binary))
        print(json.dumps(kc.Cache(sys.argv[1]).get(key("a")).binary == binary), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    """
    proxy.bandwidth = 9_000_000 / (1.5 * TIMEOUT)
    env = {"KERNELCACHE_REMOTE": proxy.url(url), "KERNELCACHE_REMOTE_TIMEOUT": TIMEOUT}
    assert run(code, tmp_path / "other", env=env) == (True, "")


@on_servers
@pytest.mark.slow
def test_a_transfer_that_stops_halfway_is_given_up(url, proxy, node, caplog, monkeypatch):
    large, other = (kc.Entry(key(name), noise(2_000_000)) for name in "ab")
    connect(url).put(large.id, packed(large))
    proxy.bandwidth = 1_000_000
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(node(proxy.url(url), remote_timeout=TIMEOUT).get, large.key)
        wait_until(lambda: proxy.received > 300_000)
        proxy.hang()
        assert found.result() is None
    assert f"fell silent for {TIMEOUT} s" in caplog.text
    # As if it still answered reads.
    monkeypatch.setattr(RemoteTier, "revocations", lambda _: [])
    # With another timeout, so that it has a circuit breaker of its own.
    with node(proxy.url(url), remote_timeout=1) as writer:
        writer.insert(other)
    assert "did not take 1 upload in time: it was silent" in caplog.text


@pytest.mark.parametrize("kind", ["redis"])
def test_a_trickle_is_no_progress(url, proxy, node, caplog, monkeypatch):
    monkeypatch.setattr(progress, "GRACE_TIMEOUTS", 0.1)
    connect(url).put(key("a").id, packed(entry("a", 100_000)))
    proxy.bandwidth = 1000
    assert node(proxy.url(url), remote_timeout=TIMEOUT).get(key("a")) is None
    assert "sent only" in caplog.text


@on_servers
def test_a_hit_is_one_round_trip_and_each_thread_keeps_its_connection(url, proxy):
    connect(url).put(key("a").id, packed(entry("a")))
    remote = connect(proxy.url(url))
    remote.get(key("a").id)
    proxy.reset_counts()
    remote.get(key("a").id)
    assert (proxy.requests, proxy.connections) == (1, 0)
    proxy.delay = 0.15
    with ThreadPoolExecutor(64) as pool:
        for _ in range(3):
            assert all(pool.map(remote.get, [key("a").id] * 64))
    assert proxy.connections < 2 * 64


@pytest.mark.parametrize("kind", ["redis"])
def test_a_cold_writer_at_a_distance_uploads_everything(url, proxy, node, caplog):
    proxy.delay = 0.15
    with node(proxy.url(url), remote_timeout=TIMEOUT) as writer:
        for name in range(200):
            writer.insert(entry(name))
    assert len(connect(url).list()) == 200
    assert not caplog.records


@pytest.mark.parametrize("kind", ["redis"])
def test_uploads_that_outlast_the_bound_are_counted(url, proxy, node, caplog, monkeypatch):
    monkeypatch.setattr(uploads, "EXIT_TIMEOUTS", 0.01)
    proxy.bandwidth = 10_000
    with node(proxy.url(url)) as writer:
        for name in range(3):
            writer.insert(kc.Entry(key(name), noise(1_000_000)))
    assert "did not take 3 uploads in time" in caplog.text
