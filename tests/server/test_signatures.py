"""What the service signs, and which uploads replace what it has."""

from types import SimpleNamespace

import pytest

import kernelcache as kc
from kernelcache.entries.envelope import is_trusted, sign
from kernelcache.entries.record import decode
from kernelcache.entries.signing import Keys, new_key_pair, parse_private_key, public_key_of
from kernelcache.server.served import Served
from kernelcache.settings.folder import choose_folder
from kernelcache.storage.local.opening import store_in
from kernelcache.support.blob import Blob
from kernelcache.support.units import Secret
from tests.artifacts import key, noise, packed, packed_by_0_2

ID = key("a").id
PAIRS = [Keys(private=parse_private_key(new_key_pair()[0])) for _ in "ab"]
SHARED = [Keys(Secret(name)) for name in (b"old", b"new")]


@pytest.fixture
def service(tmp_path):
    """Starts the service anew, on one store."""
    store = store_in(choose_folder(str(tmp_path / "served")))
    return lambda keys: Served(store, SimpleNamespace(max_size=10**9, signing_key=keys))


def upload(binary, keys, version=2):
    pack = packed if version == 2 else packed_by_0_2
    return sign(Blob(pack(kc.Entry(key("a"), binary))), ID, keys)


def accepted(served, keys):
    """Returns the binary that a node with these keys would run."""
    data = served.get(ID, use=True)
    if served.would_sign(ID, data):
        data = served.signed(ID, data)
    return decode(data, ID).entry.binary if data and is_trusted(data, ID, keys) else None


@pytest.mark.parametrize("stored_as", [1, 2])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("stolen", "new"), [PAIRS, SHARED], ids=["pair", "hmac"])
def test_a_new_key_never_signs_what_a_stolen_one_did(service, stolen, new, version, stored_as):
    assert service(stolen).put(ID, upload(b"evil", stolen, stored_as))
    served = service(new)
    assert accepted(served, new) is None
    assert served.put(ID, upload(b"clean", new, version))
    assert accepted(served, new) == b"clean"
    assert not served.put(ID, upload(b"later", new, version))


@pytest.mark.parametrize("keys", [PAIRS[0], SHARED[0]], ids=["pair", "hmac"])
def test_it_signs_and_keeps_what_is_unsigned_in_its_own_store(service, keys):
    service(None).put(ID, upload(b"its own", None))
    assert not service(keys).put(ID, upload(b"later", keys))
    assert accepted(service(keys), keys) == b"its own"


@pytest.mark.parametrize("signer", [None, PAIRS[0], PAIRS[1]], ids=["unsigned", "its own", "trusted"])
def test_every_reader_of_a_long_record_gets_the_services_signature(service, signer):
    service(None).put(ID, upload(noise(1_000_000), signer))
    served = service(PAIRS[0]._replace(trusted=(public_key_of(PAIRS[1].private),)))
    assert [accepted(served, PAIRS[0]) for _ in range(2)] == [noise(1_000_000)] * 2


def test_it_signs_what_a_key_that_it_still_trusts_has_signed(service):
    service(SHARED[0]).put(ID, upload(b"sound", SHARED[0]))
    assert accepted(service(PAIRS[0]._replace(shared=SHARED[0].shared)), PAIRS[0]) == b"sound"
