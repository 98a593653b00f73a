"""Batches: many records in one answer, and the prefetch that reads them."""

import itertools
import threading
import time

import msgpack
import pytest

import kernelcache as kc
from kernelcache.compilers.machine_kind import gpu_targets, machine_kind
from kernelcache.entries.envelope import open_envelope
from kernelcache.entries.signing import new_key_pair
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local.fetch_lock import FetchLock
from kernelcache.storage.local.locks_ahead import AHEAD
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.local.prefetched import Prefetched
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backends.http_batches import BatchReader
from kernelcache.storage.remote.backends.routes import MAX_BATCHED_BYTES, MAX_USED_IDS
from kernelcache.support.blob import Blob
from kernelcache.workflows.run.prefetch import Prefetch
from kernelcache.workflows.sharing.shared_runs import breakers_for
from tests.artifacts import binary, entry, key, noise, packed, record_file
from tests.processes import TIMEOUT
from tests.proxy import Proxy
from tests.servers import Service, connect

BATCH = "/v2/entries/batch"


@pytest.fixture
def service(running):
    running("service").fresh_url()
    return running("service")


def stored(url, *entries):
    remote = connect(url)
    for each in entries:
        remote.put(each.id, packed(each))
    return [each.id for each in entries]


def fetched(url, ids):
    """Returns what a batch brought for each id, and the ids that it left."""
    taken = []
    left = connect(url).get_many(ids, lambda _, data: taken.append(data and data.read()) or True)
    return taken, list(left)


def prefetch_of(folder, url, ids):
    uses = [job_lists.Use(each, 0, now) for now in [time.time()] for each in ids]
    job_lists.add_uses(connect(url)._remote, "train", machine_kind(gpu_targets()), uses, since=0)
    settings, store = read_settings(directory=folder, remote=url), store_in(choose_folder(str(folder)))
    return Prefetch("train", *breakers_for(store.folder, settings), settings, store, list)


def test_a_missing_damaged_or_long_record_spoils_no_other(service):
    long, wide = kc.Entry(key("long"), noise(MAX_BATCHED_BYTES)), kc.Entry(key("wide"), noise(400_000))
    good = entry("good")
    ids = stored(service.url, entry("damaged"), long, wide, good)
    record_file(service.store, ids[0]).write_bytes(b"not a record")
    asked = [key("absent").id, *ids, good.id]
    assert fetched(service.url, asked) == ([None, None, None, packed(wide), packed(good), packed(good)], [long.id])


def test_a_batch_has_what_the_store_has_now(service, cli):
    ids = stored(service.url, entry("removed"), entry("replaced"))
    assert all(fetched(service.url, ids)[0])
    cli("rm", *ids, "--dir", service.store)
    stored(service.url, later := kc.Entry(key("replaced"), b"later"))
    assert fetched(service.url, ids)[0] == [None, packed(later)]


def test_a_batch_takes_a_bounded_number_of_ids_and_the_client_splits_more(service):
    line = f"{key('unknown').id}\r\n"
    for body, status in (("", 200), (line * MAX_USED_IDS, 200), ("../a", 400), (line * (MAX_USED_IDS + 1), 413)):
        assert service.request("POST", BATCH, body.encode())[0] == status
    ids = [key("unknown").id] * MAX_USED_IDS + stored(service.url, last := entry("last"))
    assert fetched(service.url, ids) == ([None] * MAX_USED_IDS + [packed(last)], [])


def test_a_reader_gets_records_signed_as_by_get_and_none_counts_as_a_hit(tmp_path):
    env = {"KERNELCACHE_PRIVATE_KEY": new_key_pair()[0], "KERNELCACHE_SERVE_READ_TOKEN": "reader"}
    with Service(tmp_path / "server", env=env) as service:
        with kc.Cache(service.store, remote="") as store:
            entry_id = store.insert(entry("a")).id
        assert service.request("POST", BATCH, entry_id.encode(), token=None)[0] == 401
        record = msgpack.unpackb(service.request("POST", BATCH, entry_id.encode(), token="reader")[1])
        assert "kernelcache_disk_hits_total 0.0" in service.request("GET", "/metrics")[1].decode()
        assert open_envelope(Blob(record)).signature
        assert record == connect(service.url).get(entry_id)


def test_other_remotes_leave_every_id_for_get(tmp_path):
    ids = stored(url := str(tmp_path / "shared"), entry("a"))
    assert fetched(url, ids) == ([], ids)


@pytest.mark.parametrize(
    "chunks",
    [[], [b"\xc4\x09cut"], [b"\xc0\xc0"], [b"\x01"], [b"\x91\xc0"], itertools.repeat(b"\xc6\xff\xff\xff\xff" * 9999)],
    ids=["empty", "cut short", "too many", "a number", "an array", "endless"],
)
def test_a_malformed_answer_is_a_fault(chunks):
    with pytest.raises(OSError, match="malformed"):
        BatchReader(["a"], lambda *_: True).read(iter(chunks), None)


def test_an_answer_that_is_sent_again_hands_on_no_record_twice():
    taken = []
    reader = BatchReader("ab", lambda *each: taken.append(each[0]) or True)
    with pytest.raises(OSError, match="cut short"):
        reader.read(iter([b"\xc0"]), None)
    reader.read(iter([b"\xc0\xc0"]), None)
    assert taken == ["a", "b"]


def test_the_runs_of_a_node_share_one_batch_and_fetch_a_long_record_alone(service, folder):
    entries = [*map(entry, range(20)), kc.Entry(key("long"), noise(MAX_BATCHED_BYTES))]
    ids = stored(service.url, *entries)
    with Proxy(service.port) as proxy:
        ranks = [prefetch_of(folder, proxy.url(service.url), ids) for _ in range(2)]
        proxy.reset_counts()
        for rank in ranks:
            rank.start()
        assert all(rank.has_fetched.wait(TIMEOUT) for rank in ranks)
        # Two lists, a batch and the long record. The second rank's batch has at most that one id.
        assert proxy.requests <= 6
        assert proxy.received < sum(len(packed(each)) for each in entries) + 15_000
        connect(service.url).remove(ids)
        with kc.Cache(folder, remote=proxy.url(service.url)) as cache:
            assert [cache.get(each.key) for each in entries] == entries
        for rank in ranks:
            rank.stop()


def test_a_lookup_waits_only_for_the_next_few_records_of_a_batch(service, folder, monkeypatch):
    ids = stored(service.url, *map(entry, range(AHEAD + 2)))
    is_stuck, may_go_on, add = threading.Event(), threading.Event(), Prefetched.add
    monkeypatch.setattr(Prefetched, "add", lambda *given: (is_stuck.set(), may_go_on.wait(TIMEOUT), add(*given)))
    ahead = prefetch_of(folder, service.url, ids)

    def are_free():
        locks = [FetchLock(choose_folder(str(folder)), ahead._prefetched.place, each) for each in ids]
        return [(lock.take_if_free(), lock.release())[0] for lock in locks]

    ahead.start()
    try:
        assert is_stuck.wait(TIMEOUT)
        assert are_free() == [False] * AHEAD + [True] * 2
        with kc.Cache(folder, remote=service.url) as cache:
            assert cache.get(key(AHEAD)).binary == binary(AHEAD)
    finally:
        may_go_on.set()
    assert ahead.has_fetched.wait(TIMEOUT)
    assert all(are_free())
    assert [ahead._prefetched.has(each) for each in ids] == [True] * AHEAD + [False, True]
    ahead.stop()
