import hashlib
import hmac
import sys

import msgpack
import pytest
import xxhash

import kernelcache as kc
from kernelcache.cache import tiers
from kernelcache.entries.envelope import sign
from kernelcache.entries.signing import Keys
from kernelcache.support.blob import Blob
from kernelcache.support.units import Secret
from tests import servers
from tests.artifacts import entry, key, packed, taken_apart
from tests.remote_fixtures import with_tiers
from tests.servers import connect

KEY = "the team's key"


def signed(stored, signing_key=KEY):
    return sign(Blob(packed(stored)), stored.id, Keys(Secret(signing_key.encode()))).read()


def altered(stored):
    """With right checksums, as someone would make it on purpose."""
    magic, version, _, signature, header, files = taken_apart(signed(stored))
    files = files.replace(b"====", b"evil", 1)
    header = msgpack.packb(msgpack.unpackb(header) | {"checksum": xxhash.xxh3_128_digest(files)})
    return msgpack.packb([magic, version, xxhash.xxh3_128_digest(header), signature, header]) + files


FORGERIES = {
    "unsigned": packed,
    "altered": altered,
    "another key": lambda stored: signed(stored, "another"),
    "another entry": lambda _: signed(entry("b")),
}


def test_the_signature_is_the_one_that_the_schema_gives():
    *_, signature, header, files = taken_apart(signed(entry("a")))
    assert signature == hmac.digest(
        KEY.encode(), b"kernelcache record 2\0" + key("a").id.encode() + header + files, hashlib.sha256
    )


@pytest.mark.parametrize("forgery", FORGERIES)
@pytest.mark.parametrize("kind", with_tiers(servers.KINDS[:3]))
def test_a_forged_entry_is_refused_counted_and_replaced(url, forgery, node, uploaded, counted, caplog):
    connect(url).put(key("a").id, FORGERIES[forgery](entry("a")))
    assert node(url, signing_key=KEY).get_or_compile(key("a"), lambda: b"built").binary == b"built"
    assert (counted("refused"), counted("remote_hits")) == (1, 0)
    assert "KERNELCACHE_SIGNING_KEY" in caplog.text
    uploaded()
    assert node(url, signing_key=KEY).get(key("a")).binary == node(url).get(key("a")).binary == b"built"


def test_signed_entries_pass_through_every_back_end(url, node, uploaded, monkeypatch):
    node(url, signing_key=KEY).insert(entry("a"))
    uploaded()
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", f"\ufeff {KEY}\r\n")
    assert node(url).get(key("a"))
    assert node(url, signing_key="another").get(key("a")) is None


def test_a_service_with_the_key_takes_only_signed_uploads_and_signs_its_store(tmp_path, node):
    with servers.Service(tmp_path / "server", env={"KERNELCACHE_SIGNING_KEY": KEY}) as service:
        statuses = [
            service.request("PUT", f"/v2/entries/{key('a').id}", make(entry("a")))[0]
            for make in (*FORGERIES.values(), signed)
        ]
        assert statuses == [403] * 4 + [201]
        assert b"kernelcache_refused_total 4.0" in service.request("GET", "/metrics")[1]
        kc.Cache(service.store).insert(entry("its own"))
        assert node(service.url, signing_key=KEY).get(key("its own"))


def test_pull_refuses_and_push_signs(folder, tmp_path, cli, monkeypatch):
    kc.Cache().insert(entry("a"))
    cli("push", tmp_path / "nfs")
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", KEY)
    other = ("--dir", tmp_path / "other")
    assert "not signed" in cli("pull", tmp_path / "nfs", *other, status=1)
    assert cli("stats", "--json", *other).items() >= {"entries": 0, "refused": 1}.items()
    assert "Pushed 1" in cli("push", tmp_path / "nfs")
    assert "Pulled 1" in cli("pull", tmp_path / "nfs", *other)


def test_an_unsigned_bundle_is_refused_wherever_it_could_run_or_be_signed(
    folder, tmp_path, cli, node, monkeypatch, counted
):
    kc.Cache().insert(entry("a"))
    plain, sound = tmp_path / "plain.kcb", tmp_path / "signed.kcb"
    cli("export", plain)
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", KEY)
    cli("export", sound)
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "other"))
    assert node("", bundles=plain).get(key("a")) is None
    assert counted("refused") == 1
    for words in (["import"], ["verify", "--bundle"], ["prewarm", "--target", "sm_90", "--from"]):
        assert "not signed" in cli(*words, plain, status=1)
    before = plain.read_bytes()
    failing = "import kernelcache as kc; kc.Cache().insert(kc.Entry(kc.Key({}), b'')); raise SystemExit(3)"
    assert "nothing recorded" in cli("run", "--record", plain, "--", sys.executable, "-c", failing, status=3)
    assert plain.read_bytes() == before
    assert key("a").id in cli("show", key("a").id, "--bundle", plain)
    assert node("", bundles=[plain, sound]).get(key("a"))
    assert "Imported 1" in cli("import", sound)
    monkeypatch.setattr(tiers, "added_bundles", {})
    monkeypatch.setattr(kc.cache.cache, "added_bundles", tiers.added_bundles)
    kc.add_bundle(sound)
    assert node("").get(key("a"))
    assert node("", signing_key="another").get(key("a")) is None


def test_recordings_and_prewarmed_bundles_are_signed(folder, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", KEY)
    job = "import kernelcache as kc, numpy as np; kc.jit(np.negative)(np.ones(2))"
    cli("run", "--record", tmp_path / "a.kcb", "--", sys.executable, "-c", job)
    cli("prewarm", "--target", "sm_90", "--from", tmp_path / "a.kcb", "-o", tmp_path / "b.kcb")
    assert cli("verify", "--bundle", tmp_path / "b.kcb", "--json").items() >= {"checked": 1, "damaged": []}.items()


def test_an_empty_key_is_warned_of(folder, monkeypatch, caplog):
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", "")
    kc.Cache()
    assert "set but empty" in caplog.text
    with pytest.raises(kc.ArgumentError, match="signing_key: it is empty"):
        kc.Cache(signing_key=" ")
