"""Revoking, on every back end and against its real server."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.entries.revocations import LIST_ID, new_revocation
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote import revocation_log
from kernelcache.storage.remote.backend import open_remote
from tests.artifacts import key, packed, write_bundle
from tests.remote_fixtures import with_tiers
from tests.servers import CONTRACT_KINDS, connect


@pytest.fixture(params=with_tiers(CONTRACT_KINDS))
def kind(request):
    return request.param


@pytest.fixture
def job(url, tmp_path, folder, monkeypatch):
    """Starts a job on a node, and returns the binary that it gets. Commands run on another machine."""
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    connect(url).put(key("other").id, packed(kc.Entry(key("other"), b"")))

    def job(node, builds=b"good", **options):
        with kc.Cache(tmp_path / node, **options) as cache:
            return cache.get_or_compile(key("a"), lambda: kc.Entry(key("a"), builds, name="a")).binary

    return job


def test_a_revoked_build_is_compiled_again_and_shared(job, url, cli, tmp_path):
    assert job("first", b"bad") == job("second") == b"bad"
    cli("export", "--dir", tmp_path / "first", bundle := tmp_path / "old.kcb")
    assert "Revoked 1 entry" in cli("revoke", key("a").id[:8], "--reason", "it overflows")
    assert "1 left out as revoked" in cli("push", "--dir", tmp_path / "first")
    assert connect(url).get(key("a").id) is None
    with pytest.raises(kc.CacheMissError, match=r"revoked by \S+@\S+ on 20.*: it overflows"):
        job("third", bundles=bundle, strict=True)
    assert job("second") == b"good"
    assert [job(node, b"again", bundles=bundle) for node in ("first", "second", "third", "fresh")] == [b"good"] * 4


def test_a_copy_that_an_earlier_job_puts_back_is_replaced(job, url, cli, tmp_path):
    bad = kc.Entry(key("a"), b"bad")
    cli("revoke", bad.id)
    connect(url).put(bad.id, packed(bad))
    assert job("first") == job("second", b"again") == b"good"


def test_undoing_lets_the_copies_that_are_left_hit(job, cli):
    job("first", b"fine")
    label = cli("revoke", "--name", "A").split()[-1]
    assert [each["id"] for each in cli("revoke", "--list", "--json")] == [None, key("a").id]
    cli("revoke", "--undo", label)
    assert cli("revoke", "--list", "--json") == []
    assert job("first") == b"fine"


def test_those_who_revoke_at_once_lose_nothing(url):
    revocations = [new_revocation({key(number).id: 1.0}, 1.0, "someone", "") for number in range(6)]
    with ThreadPoolExecutor(len(revocations)) as pool:
        list(pool.map(lambda each: revocation_log.add(open_remote(parse_address(url), 30), [each]), revocations))
    assert sorted(revocation_log.read(open_remote(parse_address(url), 30))) == sorted(revocations)


def test_only_a_signer_revokes_or_undoes(job, url, cli, monkeypatch, tmp_path):
    pair = cli("keygen", "--json")
    signer, node = {"private_key": pair["private_key"]}, {"trusted_keys": pair["public_key"]}
    assert job("ci", b"bad", **signer) == job("node", **node) == b"bad"
    assert "only a signer" in cli("revoke", key("a").id, status=1)
    remote = open_remote(parse_address(url), 30)
    revocation_log.add(remote, [new_revocation({key("a").id: 9e9}, 1.0, "nobody", "")])
    assert job("node", **node) == b"bad"

    as_signer = {"KERNELCACHE_PRIVATE_KEY": pair["private_key"]}
    cli("revoke", key("a").id, env=as_signer)
    assert "only a signer" in cli(
        "revoke", "--undo", key("a").id, status=1, env={"KERNELCACHE_DIR": str(tmp_path / "x")}
    )
    names = [each.name for each in revocation_log.read(remote)]
    revocation_log.add(remote, [new_revocation({key("a").id: 0.0}, 2.0, "nobody", "", names)])
    with kc.Cache(tmp_path / "node", **node) as cache:
        assert key("a") not in cache
        cli("revoke", "--undo", key("a").id, env=as_signer)
        cache.close()
        assert cache.get(key("a")).binary == b"bad"


def test_a_lost_list_takes_nothing_back_and_a_push_restores_it(job, url, cli, tmp_path):
    write_bundle(bundle := tmp_path / "old.kcb", [bad := kc.Entry(key("a"), b"bad")])
    cli("revoke", bad.id)
    remote = connect(url)
    remote.remove([each.id for each in remote.list(LIST_ID[:32])] + [LIST_ID])
    assert job(kc.Cache().folder.path, bundles=bundle) == b"good"
    cli("push")
    assert job("fresh", b"again", bundles=bundle) == b"good"


def test_clocks_do_not_matter(job, url, cli, tmp_path):
    now = kc.Entry(key("a"), b"")
    ahead, behind = (dataclasses.replace(now, binary=b"%d" % by, created=now.created + by) for by in (9000, -9000))
    with kc.Cache(tmp_path / "ahead") as cache:
        cache.insert(ahead)
    cli("revoke", ahead.id)
    with kc.Cache(tmp_path / "behind") as cache:
        cache.get_or_compile(key("a"), lambda: behind)
    assert job("ahead") == behind.binary
    cli("rm", "--remote", ahead.id)
    cli("revoke", ahead.id)
    assert job("ahead") == job("behind") == b"good"
