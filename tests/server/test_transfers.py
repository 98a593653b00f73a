"""What the service does for a fleet: large records, parts of records, searches, and nodes that cannot sign."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.entries.run_entries import list_key, report_key
from kernelcache.entries.signing import new_key_pair
from kernelcache.storage.remote.backends.routes import MAX_USED_IDS
from kernelcache.workflows.sharing import shared_runs
from tests.artifacts import entry, key, noise, packed, record_file
from tests.proxy import Proxy
from tests.servers import Service, connect

PRIVATE, PUBLIC = new_key_pair()


@pytest.fixture
def service(running):
    running("service").fresh_url()
    return running("service")


def test_a_large_record_reaches_many_readers_whole_and_a_damaged_one_is_replaced(service, node, uploaded):
    remote, large = connect(service.url), kc.Entry(key("large"), noise(9_000_000))
    data = packed(large)
    assert remote.put(large.id, data)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: remote.get(large.id) == data, range(8)))
    record_file(service.store, large.id).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert node(service.url).get_or_compile(large.key, lambda: b"rebuilt").binary == b"rebuilt"
    uploaded()
    assert node(service.url).get(large.key).binary == b"rebuilt"
    record_file(service.store, large.id).write_bytes(data[:-1])
    assert remote.get(large.id) is None


def test_a_range_is_a_part_of_the_record(service):
    data, path = packed(entry("a")), f"/v2/entries/{key('a').id}"
    assert service.request("GET", path, headers={"Range": "bytes=0-9"})[0] == 404
    service.request("PUT", path, data)
    status, body, headers = service.request("GET", path, headers={"Range": "bytes=5-99999999"})
    assert (status, body) == (206, data[5:])
    assert headers["content-range"] == f"bytes 5-{len(data) - 1}/{len(data)}"
    assert service.request("GET", path, headers={"Range": f"bytes={len(data)}-99999999"})[0] == 416


def test_uses_must_be_ids_and_not_too_many(service):
    line = f"{key('unknown').id}\r\n"
    for body, status in ((line * MAX_USED_IDS, 204), ("../a", 400), (line * (MAX_USED_IDS + 1), 413)):
        assert service.request("POST", "/v2/entries/used", body.encode())[0] == status


def test_a_strict_miss_has_the_service_search_and_does_not_list_it_all(service, node):
    def gemm(dtype):
        return kc.Key({"source": "gemm", "dtype": dtype}, "sm_90")

    name = "gemm<é> & co"
    with kc.Cache(service.store, remote="") as store:
        store.insert(kc.Entry(gemm("float32"), b"", name=name))
        for number in range(400):
            store.insert(entry(number))
    everything = len(service.request("GET", "/v2/entries")[1])
    with Proxy(service.port) as proxy:
        with pytest.raises(kc.CacheMissError, match="float32 -> float16"):
            node(proxy.url(service.url), strict=True).claim(gemm("float16"), name=name)
        assert proxy.received < everything / 2


def test_a_service_with_keys_takes_reports_and_lists_unsigned_and_nothing_else(tmp_path, folder, cli, monkeypatch):
    with Service(tmp_path / "server", env={"KERNELCACHE_PRIVATE_KEY": PRIVATE}) as service:

        def status_of(offered):
            return service.request("PUT", f"/v2/entries/{offered.id}", packed(offered))[0]

        monkeypatch.setenv("KERNELCACHE_REMOTE", service.url)
        monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", PUBLIC)
        cli("run", "--job", "train", "--", "true")
        assert [each.job for each in shared_runs.SharedRuns(connect(service.url)).summaries(None, 5)] == ["train"]
        a_list = kc.Entry(list_key("train", "sm_90"), b"", role="memo")
        assert status_of(a_list) == 201
        assert connect(service.url).get(a_list.id) == packed(a_list)
        assert status_of(kc.Entry(report_key("train", "a kernel"), b"")) == 400
        assert status_of(kc.Entry(key("a"), b"", role="memo", origin="run")) == 403
        assert len(json.loads(service.request("GET", "/v2/entries")[1])) == 2
        metrics = service.request("GET", "/metrics")[1].decode()
        assert "kernelcache_refused_total 1.0" in metrics
        assert "kernelcache_target_entries{" not in metrics
