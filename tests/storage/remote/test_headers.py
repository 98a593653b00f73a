"""Listing and explaining read headers, and leave binaries where they are."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelcache as kc
from kernelcache.entries.entry import Recipe
from kernelcache.entries.index_row import encode_index
from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote.headers import read_description
from tests import servers
from tests.artifacts import entry, key, noise, packed, packed_by_0_2
from tests.proxy import Proxy
from tests.remote_fixtures import with_tiers
from tests.servers import connect

LARGE = 3_000_000


def described(data, entry_id):
    """The description of a record, and the length of each read that it took."""
    reads = []

    def read(start, stop):
        reads.append(len(data[start:stop]))
        return data[start:stop]

    return read_description(read, entry_id), reads


SIZES = st.sampled_from([0, 1, 255, 256, 3900, 4000, 4096, 70_000]) | st.integers(3800, 4100)


@given(SIZES, SIZES, SIZES, SIZES, st.sampled_from([1, 2]))
def test_a_description_has_all_that_an_index_row_does(part, binary, other, recipe, version):
    stored = kc.Entry(
        kc.Key({"source": "s" * part}, "sm_90", "nvrtc"),
        noise(binary),
        files={"other": noise(other + 200_000)},
        recipe=Recipe("cuda", 1, {"source": bytes(recipe)}),
        name="naïve",
        labels={"source": "label"},
        compile_seconds=2.5,
    )
    found, reads = described((packed if version == 2 else packed_by_0_2)(stored), stored.id)
    assert encode_index(found) == encode_index(stored)
    assert found.key == stored.key
    assert version == 1 or sum(reads) <= part + recipe + 4096
    assert len(reads) <= 2


@given(st.sampled_from([packed, packed_by_0_2]), st.integers(0, 400), st.none() | st.binary(min_size=1, max_size=5))
def test_a_damaged_header_is_refused_or_still_has_its_key(pack, at, change):
    data = pack(entry("a", 10))
    data = data[:at] if change is None else data[:at] + change + data[at + len(change) :]
    try:
        assert described(data, key("a").id)[0].key == key("a")
    except DamagedRecord:
        assert data != pack(entry("a", 10))


def test_a_header_under_another_id_is_refused():
    with pytest.raises(DamagedRecord, match="another key"):
        described(packed(entry("a")), key("b").id)


@pytest.mark.parametrize("kind", with_tiers(servers.KINDS[1:]))
def test_ls_why_filters_and_a_strict_miss_download_no_binary(running, kind, url, folder, cli, monkeypatch):
    def gemm(last_line, binary=b""):
        # So long a part stands in an index row as a digest, and has to be read in full to be explained.
        return kc.Entry(kc.Key({"source": "x\n" * 9000 + last_line}, "sm_90"), binary, name="gemm")

    held, old = gemm("held", noise(LARGE)), kc.Entry(key("old", target="sm_80"), b"", name="old")
    connect(url).put(held.id, packed(held))
    connect(url).put(old.id, packed_by_0_2(old))
    with Proxy(running(kind).port) as proxy:
        monkeypatch.setenv("KERNELCACHE_REMOTE", proxy.url(url))
        assert sorted(row["name"] for row in cli("ls", "--remote", "--json")) == ["gemm", "old"]
        assert [row["name"] for row in cli("prune", "--remote", "--target", "sm_80", "--dry-run", "--json")] == ["old"]
        with pytest.raises(kc.CacheMissError, match="held -> wanted"):
            kc.Cache(strict=True).claim(gemm("wanted").key, name="gemm")
        kc.Cache(remote="").insert(gemm("built"))
        assert "held -> built" in cli("why", "--remote")
        assert proxy.received < LARGE / 5


def test_a_redis_user_who_may_not_run_scripts_can_still_list(running, folder, cli):
    server = running("redis")
    remote = connect(server.fresh_url())
    remote.put(key("a").id, packed(entry("a")))
    remote._client.each([("ACL", "SETUSER", "reader", "on", ">pw", "~kernelcache:*", "+@read")])
    (row,) = cli("ls", "--remote", f"redis://reader:pw@127.0.0.1:{server.port}", "--json")
    assert row["name"] == "a"
