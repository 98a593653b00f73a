"""Moves the records that kernelcache 0.2 put on a remote to the names under which jobs now look for them."""

from functools import partial

from kernelcache.entries.record import is_sound
from kernelcache.entries.signing import Keys
from kernelcache.entries.versions import OLD_LAYOUT
from kernelcache.settings.address import BACK_ENDS, Address
from kernelcache.settings.settings import Settings
from kernelcache.storage.remote.backend import Refusal, Remote, open_remote
from kernelcache.support.blob import Scratch
from kernelcache.workflows.sharing.transfer import Copied, RemoteEntries


def old_layout_of(address: Address) -> Address | None:
    """Returns where 0.2 kept a remote's records. The service has no such place, as it migrates its own store."""
    return None if BACK_ENDS[address.scheme] == "http" else address._replace(layout=OLD_LAYOUT)


def migrate(remote: RemoteEntries, settings: Settings, scratch: Scratch) -> Copied:
    """Moves every record that can be moved. It can be run again after a kill, and by several processes at once."""
    remote.check_exists()
    remote.check_writable()
    remote.client.probe()
    if (address := old_layout_of(remote.client.address)) is None:
        return Copied(0, 0, [])
    old = open_remote(address, settings.remote_timeout)
    # Each gets a new time of upload, so the oldest go first.
    ids = [each.id for each in sorted(old.list(), key=lambda each: each.time)]
    moved = remote.copy_each(partial(_move, old, remote.client, settings.signing_key, scratch), ids, "Moving")
    old.sweep()
    return moved


def _move(old: Remote, new: Remote, keys: Keys | None, scratch: Scratch, entry_id: str) -> bool | None:
    """Moves a record's bytes, damaged or not. Its old name goes only once the new one has them, or a record as good.

    Returns whether it was copied, or None if another process has moved it.
    """
    if (data := old.get(entry_id, use=False, scratch=scratch)) is None:
        return None
    is_copied = new.put(entry_id, data)
    if not is_copied and not is_sound(lambda: new.get(entry_id, use=False, scratch=scratch), entry_id, keys):
        is_copied = is_sound(lambda: data, entry_id, keys) and new.put(entry_id, data, replace=True)
    try:
        old.remove([entry_id])
    except Refusal as refusal:
        raise Refusal(f"jobs now find it, but its old copy stays, as {refusal}") from None
    return is_copied
