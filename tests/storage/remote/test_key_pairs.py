"""Ed25519: CI signs with a private key, and nodes trust public keys."""

import hashlib
import os
import subprocess
import sys
from contextlib import nullcontext

import msgpack
import pytest
import xxhash
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from hypothesis import given
from hypothesis import strategies as st

import kernelcache as kc
from kernelcache.entries.envelope import sign
from kernelcache.entries.record import decode
from kernelcache.entries.signing import Keys, new_key_pair, parse_private_key
from kernelcache.errors import DamagedRecord
from kernelcache.support.blob import Blob
from kernelcache.support.units import Secret
from tests import servers
from tests.artifacts import binary, entry, key, packed, taken_apart
from tests.processes import run
from tests.servers import connect

(PRIVATE, PUBLIC), (OTHER_PRIVATE, OTHER_PUBLIC) = new_key_pair(), new_key_pair()


def signed(stored, private=PRIVATE):
    return sign(Blob(packed(stored)), stored.id, Keys(private=parse_private_key(private))).read()


def with_signature(data, change):
    magic, version, checksum, signature, header, files = taken_apart(data)
    return msgpack.packb([magic, version, checksum, change(signature), header]) + files


def altered(stored):
    """Has other files, right checksums and the first signature."""
    magic, version, _, signature, header, files = taken_apart(signed(stored))
    files = files.replace(b"====", b"evil", 1)
    header = msgpack.packb(msgpack.unpackb(header) | {"checksum": xxhash.xxh3_128_digest(files)})
    return msgpack.packb([magic, version, xxhash.xxh3_128_digest(header), signature, header]) + files


UNTRUSTED = {
    "is not signed": packed,
    "was altered": altered,
    "is not in KERNELCACHE_TRUSTED_KEYS": lambda stored: signed(stored, OTHER_PRIVATE),
    "altered after": lambda stored: with_signature(
        signed(stored, OTHER_PRIVATE), lambda its: bytes.fromhex(PUBLIC[-64:]) + its[32:]
    ),
    "after it was signed": lambda _: signed(entry("b")),
    "none is set here": lambda stored: sign(Blob(packed(stored)), stored.id, Keys(Secret(PUBLIC.encode()))).read(),
}


@pytest.fixture
def shared(tmp_path):
    return str(tmp_path / "shared")


def test_keygen_prints_a_new_pair_that_works_as_it_stands(cli, shared, node, monkeypatch):
    printed = dict(line.split("=") for line in cli("keygen").splitlines())
    assert list(printed) == ["KERNELCACHE_PRIVATE_KEY", "KERNELCACHE_TRUSTED_KEYS"]
    private, public = printed.values()
    assert cli("keygen", "--json")["private_key"] != private
    with node(shared, private_key=private) as ci:
        ci.insert(entry("a"))
    assert node(shared, trusted_keys=public).get(key("a"))
    assert "needs KERNELCACHE_PRIVATE_KEY" in cli("keygen", "--public", status=2)
    monkeypatch.setenv("KERNELCACHE_PRIVATE_KEY", private)
    assert cli("keygen", "--public") == f"KERNELCACHE_TRUSTED_KEYS={public}\n"


def test_the_signature_is_the_one_that_the_schema_gives():
    *_, signature, header, files = taken_apart(signed(entry("a")))
    assert signature[:32].hex() == PUBLIC.removeprefix("kc-public-")
    message = b"kernelcache record 2\0" + key("a").id.encode() + hashlib.sha256(header + files).digest()
    Ed25519PublicKey.from_public_bytes(signature[:32]).verify(signature[32:], message)


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_no_changed_byte_gets_past_the_check(place, flip):
    data = bytearray(signed(entry("a", 50)))
    data[place % len(data)] ^= flip
    with pytest.raises(DamagedRecord):
        decode(Blob(bytes(data)), key("a").id, Keys(trusted=(PUBLIC,)))


def test_what_ci_signs_passes_through_every_back_end(url, node):
    with node(url, private_key=PRIVATE) as ci:
        ci.insert(entry("a"))
    assert node(url, trusted_keys=[OTHER_PUBLIC, PUBLIC]).get(key("a")).binary == binary("a")
    assert node(url, private_key=PRIVATE).get(key("a"))
    assert node(url).get(key("a"))
    assert node(url, trusted_keys=OTHER_PUBLIC).get(key("a")) is None


@pytest.mark.parametrize("cause", UNTRUSTED)
def test_a_node_refuses_what_it_cannot_verify_and_only_ci_replaces_it(shared, cause, node, counted, caplog):
    connect(shared).put(key("a").id, there := UNTRUSTED[cause](entry("a")))
    with node(shared, trusted_keys=PUBLIC) as trusting:
        assert trusting.get_or_compile(key("a"), lambda: b"built").binary == b"built"
        trusting.insert(entry("its own"))
    assert (counted("refused"), counted("remote_hits"), counted("uploads")) == (1, 0, 0)
    assert cause in caplog.text
    assert [each.id for each in connect(shared).list()] == [key("a").id]
    assert connect(shared).get(key("a").id) == there
    with node(shared, private_key=PRIVATE) as ci:
        ci.get_or_compile(key("a"), lambda: b"by CI")
    assert node(shared, trusted_keys=PUBLIC).get(key("a")).binary == b"by CI"


@pytest.mark.parametrize("role", ["memo", "tuning", "sibling"])
@pytest.mark.parametrize("route", ["remote", "bundle"])
def test_no_role_reaches_a_library_unverified(role, route, shared, tmp_path, node, cli):
    offered = []

    def claim(cache):
        if role == "sibling":
            return cache.claim(key("a"), accept=lambda each: offered.append(each.binary) is None)
        return cache.claim(key("a"), role=role)

    with kc.Cache(tmp_path / "stranger", remote=shared) as stranger:
        claim(stranger).publish(b"a pickle")
    cli("export", tmp_path / "a.kcb", "--dir", tmp_path / "stranger")
    source = {"remote": shared} if route == "remote" else {"remote": "", "bundles": tmp_path / "a.kcb"}
    with claim(node(**source, trusted_keys=PUBLIC)) as refused:
        assert refused.entry is None
    assert offered == []
    assert claim(node(**source)).entry.binary == b"a pickle"


def test_a_node_that_only_trusts_pushes_what_ci_signed_and_nothing_else(folder, shared, tmp_path, cli, monkeypatch):
    mirror = str(tmp_path / "mirror")
    for name in "ab":
        connect(shared).put(key(name).id, signed(entry(name)))
    connect(mirror).put(key("b").id, under_a_newer_key := signed(entry("b"), OTHER_PRIVATE))
    monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", PUBLIC)
    cli("pull", shared)
    kc.Cache().insert(entry("its own"))
    printed = cli("push", mirror, status=1)
    assert "Pushed 1 entry" in printed
    assert "2 failed" in printed
    assert connect(mirror).get(key("its own").id) is None
    assert connect(mirror).get(key("b").id) == under_a_newer_key


@pytest.mark.parametrize("kind", ["folder", "service"])
def test_a_key_is_rotated_with_no_miss(kind, tmp_path, folder, node, cli, monkeypatch):
    def start(*trusted):
        if kind == "folder":
            return servers.SharedFolder(tmp_path)
        return servers.Service(tmp_path / "server", env={"KERNELCACHE_TRUSTED_KEYS": ",".join(trusted)})

    with start(PUBLIC) as server, kc.Cache(remote=getattr(server, "url", tmp_path / "nfs"), private_key=PRIVATE) as ci:
        ci.insert(entry("a"))
    with start(OTHER_PUBLIC) as server:
        url = getattr(server, "url", tmp_path / "nfs")
        assert node(url, trusted_keys=[PUBLIC, OTHER_PUBLIC]).get(key("a"))
        monkeypatch.setenv("KERNELCACHE_PRIVATE_KEY", OTHER_PRIVATE)
        assert "Pushed 1 entry" in cli("push", url)
        monkeypatch.delenv("KERNELCACHE_PRIVATE_KEY")
        assert node(url, trusted_keys=OTHER_PUBLIC).get(key("a"))
        assert node(url, trusted_keys=PUBLIC).get(key("a")) is None


def test_with_both_kinds_of_key_an_entry_serves_nodes_of_either(shared, node):
    with node(shared, private_key=PRIVATE, signing_key="shared") as ci:
        ci.insert(entry("a"))
    assert node(shared, signing_key="shared").get(key("a"))
    assert node(shared, trusted_keys=PUBLIC).get(key("a"))
    assert node(shared, signing_key="another", trusted_keys=PUBLIC).get(key("a"))
    assert node(shared, signing_key="another", trusted_keys=OTHER_PUBLIC).get(key("a")) is None


def test_signing_with_the_shared_key_keeps_the_signature_of_ci():
    again = sign(Blob(signed(entry("a"))), key("a").id, Keys(Secret(b"shared")))
    assert decode(again, key("a").id, Keys(trusted=(PUBLIC,))).entry == entry("a")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff{other}\r\n{public}\r\n",
        "{other}, {public},",
        "# until May\n{other}  # CI\n{public}",
        '["{other}", "{public}"]',
        "'{other}:{public}'",
    ],
)
def test_keys_are_read_as_people_save_them(text, shared, node, monkeypatch):
    with node(shared, private_key=f'\ufeff "{PRIVATE.upper()}"\r\n'.encode()) as ci:
        ci.insert(entry("a"))
    monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", text.format(other=OTHER_PUBLIC, public=PUBLIC.upper()))
    assert node(shared).get(key("a"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("trusted_keys", f"{PUBLIC},{PRIVATE}", "key 2 is a private key"),
        ("trusted_keys", PUBLIC[:-1], "key 1 is not from `kernelcache keygen`"),
        ("trusted_keys", ",", "names no key"),
        ("private_key", PUBLIC, "it is a public key"),
        ("private_key", PRIVATE[:-1], "not a key from `kernelcache keygen`"),
    ],
    ids=range(5),
)
def test_a_bad_key_is_named_never_shown_and_turns_no_check_off(
    name, value, cause, shared, node, cli, monkeypatch, caplog
):
    with pytest.raises(kc.ArgumentError, match=cause) as error:
        kc.Cache(**{name: value})
    connect(shared).put(key("a").id, packed(entry("a")))
    monkeypatch.setenv(f"KERNELCACHE_{name.upper()}", value)
    with node(shared) as cache:
        assert cache.get(key("a")) is None
        cache.insert(entry("b"))
    assert connect(shared).get(key("b").id) is None
    assert cause in caplog.text
    assert PRIVATE[-40:-1] not in str(error.value) + caplog.text + cli("ls", status=2)


def test_doctor_does_not_show_the_private_key(folder, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_PRIVATE_KEY", PRIVATE)
    monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", OTHER_PUBLIC)
    shown = cli("doctor", "--json")["settings"]
    assert shown["KERNELCACHE_PRIVATE_KEY"]["value"] == "(hidden)"
    assert OTHER_PUBLIC in shown["KERNELCACHE_TRUSTED_KEYS"]["value"]
    assert shown["KERNELCACHE_SIGNING_KEY"]["value"] == "not set"


def test_a_hit_in_the_store_imports_no_cryptography_and_without_it_nothing_is_trusted(folder, shared):
    kc.Cache().insert(entry("local"))
    connect(shared).put(key("a").id, signed(entry("a")))
    code = """
        is_light = bool(kc.Cache().get(key("local"))) and "cryptography" not in sys.modules
        sys.modules["cryptography"] = None
        print(json.dumps([is_light, kc.Cache().get(key("a")) is None]))
    """
    env = {"KERNELCACHE_REMOTE": shared, "KERNELCACHE_TRUSTED_KEYS": PUBLIC}
    result, warnings = run(code, env=env)
    assert result == [True, True]
    assert "needs the package cryptography" in warnings


@pytest.mark.parametrize("kind", ["folder", "service"])
def test_push_adds_each_signature_that_it_can_make(kind, tmp_path, folder, cli, monkeypatch):
    # This service serves every entry under the last key, whichever it has stored.
    env = {"KERNELCACHE_SIGNING_KEY": "shared", "KERNELCACHE_PRIVATE_KEY": OTHER_PRIVATE}
    with servers.Service(tmp_path / "server", env=env) if kind == "service" else nullcontext() as service:
        url = service.url if service else str(tmp_path / "nfs")
        kc.Cache().insert(entry("a"))
        # From HMAC to a key pair, and on to another pair while the first is trusted.
        for name, value, keys in [
            ("SIGNING_KEY", "shared", Keys(Secret(b"shared"))),
            ("PRIVATE_KEY", PRIVATE, Keys(trusted=(PUBLIC,))),
            ("PRIVATE_KEY", OTHER_PRIVATE, Keys(trusted=(OTHER_PUBLIC,))),
        ]:
            monkeypatch.setenv(f"KERNELCACHE_{name}", value)
            monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", PUBLIC)
            assert "Pushed 1 entry" in cli("push", url)
            stored = Blob(connect(url).read_part(key("a").id, 0, 10**6))
            assert decode(stored, key("a").id, keys).entry == entry("a")
            assert "Pushed 0" in cli("push", url)


@pytest.mark.parametrize("options", [{}, {"accept": lambda _: True}], ids=["kernel", "sibling"])
def test_why_says_that_an_entry_was_refused(options, shared, folder, node, cli):
    with node(shared, private_key=OTHER_PRIVATE) as stranger:
        stranger.claim(key("a"), **options).publish(b"theirs")
    kc.Cache(remote=shared, trusted_keys=PUBLIC).claim(key("a"), **options).publish(b"ours")
    assert f"it was refused, as it is signed by {OTHER_PUBLIC[:18]}" in cli("why")


def test_a_refused_manifest_is_the_reason_for_a_compiler_commands_miss(shared, tmp_path, folder, cli, monkeypatch):
    (tmp_path / "a.c").write_text("int a;\n")
    command = [sys.executable, "-m", "kernelcache.integrations.launcher", "gcc", "-c", "a.c"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELCACHE_REMOTE", shared)
    stranger = {"KERNELCACHE_DIR": str(tmp_path / "stranger"), "KERNELCACHE_PRIVATE_KEY": OTHER_PRIVATE}
    subprocess.run(command, env=os.environ | stranger, check=True)
    monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", PUBLIC)
    for printed in (cli("run", "--", *command), cli("why", "--remote")):
        assert f"it was refused, as it is signed by {OTHER_PUBLIC[:18]}" in printed
