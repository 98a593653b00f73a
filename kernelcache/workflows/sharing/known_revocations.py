"""Revocations as commands see them. Unlike a job, a command fails if it cannot read a remote's."""

from collections.abc import Iterable
from contextlib import suppress

from kernelcache.entries.revocations import Revoked, merged
from kernelcache.entries.signing import Keys
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import revoked
from kernelcache.storage.remote import revocation_log
from kernelcache.storage.remote.backend import Refusal, Remote


def known_revocations(folder: Folder, keys: Keys | None, remotes: Iterable[Remote]) -> Revoked:
    """Returns what is revoked in a folder and in some remotes, and has the folder remember that."""
    fetched = []
    for remote in remotes:
        fetched += (listed := revocation_log.read(remote))
        with suppress(OSError):
            revoked.add(folder, str(remote.address), listed)
    return revoked.in_folder(folder, keys, fetched)


def keep_revocations(folder: Folder, keys: Keys | None, remote: Remote) -> None:
    """Makes a remote's trusted revocations the folder's own, as `pull` does its entries, so that they outlast a key."""
    with suppress(OSError):
        trusted = [each for each in revoked.read(folder, str(remote.address)) if each.is_trusted(keys)]
        revoked.add(folder, revoked.HERE, trusted)


def renew_revocations(folder: Folder, keys: Keys | None, remote: Remote) -> None:
    """Puts back the revocations that a remote has lost, and signs those that lack this machine's signature."""
    own = {each.body for each in revoked.read(folder, revoked.HERE)}
    seen = revoked.read(folder, str(remote.address))
    if not (sound := [each.signed(keys) for each in seen if each.body in own or each.is_trusted(keys)]):
        return
    listed = revocation_log.read(remote)
    if due := [each for each in merged(listed, sound) if each not in listed]:
        # Whoever pushes need not have the right to overwrite.
        with suppress(Refusal):
            revocation_log.add(remote, due)
