"""Revocations as commands see them. Unlike a job, a command fails if it cannot read a remote's."""

from contextlib import suppress

from kernelcache.entries.revocations import Revocation, merged
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.signing import Keys
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import revoked
from kernelcache.storage.remote import revocation_log
from kernelcache.storage.remote.backend import Refusal, Remote


def fetch_revocations(folder: Folder, remote: Remote) -> list[Revocation]:
    """Returns a remote's revocations, and has the folder remember them."""
    listed, _ = revocation_log.read_thoroughly(remote)
    _remember(folder, remote, listed)
    return listed


def known_revocations(folder: Folder, keys: Keys | None, remote: Remote) -> Revoked:
    """Returns what is revoked in a folder and in a remote."""
    return revoked.in_folder(folder, keys, fetch_revocations(folder, remote))


def keep_revocations(folder: Folder, keys: Keys | None, remote: Remote) -> None:
    """Makes a remote's trusted revocations the folder's own, as `pull` does its entries, so that they outlast a key."""
    with suppress(OSError):
        trusted = [each for each in revoked.read(folder, str(remote.address)) if each.is_trusted(keys)]
        revoked.add(folder, revoked.HERE, trusted)


def renew_revocations(folder: Folder, keys: Keys | None, remote: Remote) -> Revoked:
    """Gives a remote the revocations that it has lost and those that were pulled, each with this machine's signature.

    One that was made with no remote is only about this folder. Returns what `known_revocations` would.
    """
    listed, is_whole = revocation_log.read_thoroughly(remote)
    _remember(folder, remote, listed)
    known = revoked.in_folder(folder, keys, listed)
    own = {each.body for each in revoked.read(folder, revoked.HERE)}
    pulled = [each for each in revoked.seen_in_remotes(folder) if each.body in own]
    trusted = [each for each in revoked.read(folder, str(remote.address)) if each.is_trusted(keys)]
    due = [each for each in merged(listed, (each.signed(keys) for each in (*trusted, *pulled))) if each not in listed]
    if due or not is_whole:
        # Whoever pushes need not have the right to overwrite.
        with suppress(Refusal):
            revocation_log.add(remote, due)
    return known


def _remember(folder: Folder, remote: Remote, listed: list[Revocation]) -> None:
    with suppress(OSError):
        revoked.add(folder, str(remote.address), listed)
