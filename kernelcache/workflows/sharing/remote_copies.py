"""Tells whether a remote's copy of an entry can stay, without downloading it or opening the store's."""

from contextlib import suppress
from functools import partial

from kernelcache.entries.entry import TUNING
from kernelcache.entries.envelope import signature_in
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.signing import Keys, only_trusts, signers_of
from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote.backend import Listed, Remote
from kernelcache.storage.remote.headers import read_length

# A record's signature ends within this many bytes of its start.
_SIGNATURE_BYTES = 192
# What a signature adds to a record's length: none, an HMAC, Ed25519's, or both.
_SIGNATURES = (0, 33, 97, 129)
_DIFFERENCES = frozenset(one - other for one in _SIGNATURES for other in _SIGNATURES)


def seems_sound(remote: Remote, there: Listed, ours: IndexRow, keys: Keys | None) -> bool:
    """Whether a listed record seems whole, up to date and signed as it should be. Damage within it does not show."""
    if keys and not _seems_signed(remote, there, keys):
        return False
    # Another build may have any length, so its header must say whether that is all of it.
    if there.bytes - ours.bytes not in _DIFFERENCES and not _is_whole(remote, there):
        return False
    return ours.role != TUNING or remote.row(there).created >= ours.created


def _is_whole(remote: Remote, there: Listed) -> bool:
    with suppress(DamagedRecord):
        return read_length(partial(remote.read_part, there.id)) == there.bytes
    return False


def _seems_signed(remote: Remote, there: Listed, keys: Keys) -> bool:
    signers = signers_of(signature_in(lambda *_: remote.read_part(there.id, 0, _SIGNATURE_BYTES)))
    if only_trusts(keys):
        return any(key.endswith(signer.hex()) for key in keys.trusted for signer in signers)
    return keys.signers() <= signers
