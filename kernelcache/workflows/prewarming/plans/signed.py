"""Keeps a machine with no key from building or checking for a fleet whose nodes refuse unsigned entries."""

from kernelcache.entries.signing import Keys, only_trusts
from kernelcache.errors import ArgumentError
from kernelcache.workflows.sharing.transfer import RemoteEntries

_SAMPLES = 8


def is_signed(remote: RemoteEntries) -> bool:
    """Whether at least half of a few of a remote's entries are signed. One stray entry decides nothing."""
    # Ids are digests, so the first are as good as any.
    ids = sorted(remote.ids())[:_SAMPLES]
    signed = [each for each in ids if remote.signers(each)]
    return bool(signed) and 2 * len(signed) >= len(ids)


def check_keys(keys: Keys | None, signed_place: str, *, is_a_check: bool) -> None:
    """Raises ArgumentError if nodes would refuse what is built with these keys, or what a check with them passes."""
    if is_a_check:
        if signed_place and keys is None:
            raise ArgumentError(
                f"entries of {signed_place} are signed, and a check with no key would pass some that nodes refuse; "
                "set KERNELCACHE_TRUSTED_KEYS or KERNELCACHE_SIGNING_KEY as on a node"
            )
    elif only_trusts(keys) or (signed_place and keys is None):
        raise ArgumentError(
            f"entries of {signed_place or 'this fleet'} are signed, so nodes would refuse all that is built here; "
            "set KERNELCACHE_PRIVATE_KEY or KERNELCACHE_SIGNING_KEY"
        )
