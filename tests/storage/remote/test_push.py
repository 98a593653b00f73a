"""`push` sends and reads only what is missing, and still finds what needs replacing."""

import pytest

import kernelcache as kc
from kernelcache.storage.local.store import Store
from tests.artifacts import entry, key, noise, packed
from tests.proxy import Proxy
from tests.remote_fixtures import with_tiers
from tests.servers import connect

SIZE = 50_000


@pytest.fixture
def read(monkeypatch):
    """Lists the ids of the store's records that are opened."""
    opened, get = [], Store.get
    monkeypatch.setattr(Store, "get", lambda self, name, **how: opened.append(name) or get(self, name, **how))
    return opened


def fill(names, role="kernel"):
    with kc.Cache() as cache:
        for name in names:
            cache.insert(kc.Entry(key(name), noise(SIZE), role=role))


@pytest.mark.parametrize("kind", with_tiers(["redis", "s3", "service"]))
@pytest.mark.parametrize("count", [3, 70])
def test_it_moves_and_opens_only_what_is_missing(count, kind, running, url, folder, cli, read):
    fill(range(count)), fill(["tuned"], "tuning")
    cli("push", url)
    fill(["new"])
    with Proxy(running(kind).port) as proxy:
        for missing in ([key("new").id], []):
            read.clear(), proxy.reset_counts()
            assert f"Pushed {len(missing)}" in cli("push", proxy.url(url))
            assert read == missing
            assert proxy.received < SIZE
            assert proxy.sent < SIZE * (len(missing) + 1)


@pytest.mark.parametrize(("variable", "downloads"), [("PRIVATE_KEY", 0), ("SIGNING_KEY", 1)])
def test_signatures_are_checked_by_their_first_bytes(variable, downloads, running, folder, cli, read, monkeypatch):
    monkeypatch.setenv(f"KERNELCACHE_{variable}", cli("keygen", "--json")["private_key"])
    fill(range(5))
    with Proxy(running("redis").port) as proxy:
        url = proxy.url(running("redis").fresh_url())
        cli("push", url)
        read.clear(), proxy.reset_counts()
        assert "Pushed 0" in cli("push", url)
        assert (read, proxy.received // SIZE) == ([], downloads)
        monkeypatch.setenv(f"KERNELCACHE_{variable}", cli("keygen", "--json")["private_key"])
        assert "Pushed 5" in cli("push", url)


def test_another_build_stays_and_a_copy_that_is_cut_short_is_replaced(folder, tmp_path, cli):
    remote, ours = connect(str(tmp_path / "remote")), [entry(name) for name in "ab"]
    for each in ours:
        kc.Cache().insert(each)
    remote.put(key("a").id, theirs := packed(entry("a", 2000)))
    remote.put(key("b").id, packed(ours[1])[:-10])
    assert "Pushed 1" in cli("push", tmp_path / "remote")
    assert [remote.get(each.id) for each in ours] == [theirs, packed(ours[1])]


def test_repair_finds_damage_that_no_listing_shows(folder, tmp_path, cli):
    remote, ours = connect(str(tmp_path / "remote")), kc.Cache().insert(entry("a"))
    remote.put(ours.id, packed(ours)[:-1] + b"!")
    assert "Pushed 1" in cli("push", tmp_path / "remote", "--repair")
    assert remote.get(ours.id) == packed(ours)


def test_what_it_has_sent_is_no_longer_owed(folder, tmp_path, cli):
    (remote := tmp_path / "remote").touch()
    with kc.Cache(remote=remote) as cache:
        cache.insert(entry("a"))
    assert len(list(folder.glob("kc-v2/owed/*/*"))) == 1
    remote.unlink()
    cli("push", remote)
    assert list(folder.glob("kc-v2/owed/*/*")) == []
