"""The revocations that a cache folder knows of: its own, and all that it has seen in each remote.

They lie beside the store, so that neither eviction nor `clear` brings a build back.
"""

import errno
import os
from collections.abc import Iterable

import xxhash

from kernelcache.entries.revocations import MAX_LIST_BYTES, Revocation, merged, record_of, revocations_in
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.signing import Keys
from kernelcache.errors import DamagedRecord
from kernelcache.settings.folder import REVOKED, Folder
from kernelcache.support.blob import Blob
from kernelcache.support.files import draft_in, locked, read_file
from kernelcache.support.log import warn_once

# Stands for the folder itself, in place of a remote. What it has revoked is trusted, as its store is.
HERE = ""
_ENDING = ".kce"
_LOCK_SECONDS = 2.0


def in_folder(folder: Folder, keys: Keys | None, others: Iterable[Revocation] = ()) -> Revoked:
    """Returns what is revoked in a folder, and by some `others` from outside it. Raises OSError as `read` does."""
    return Revoked(read(folder, HERE), [*seen_in_remotes(folder), *others], keys)


def seen_in_remotes(folder: Folder) -> list[Revocation]:
    """Lists the revocations that have been seen in any remote."""
    return [each for name in _names_in(folder) if name != _name_of(HERE) for each in _read(folder, name)]


def damaged_lists(folder: Folder) -> list[str]:
    """Returns the paths of the lists that cannot be read."""
    paths = [os.path.join(folder.root, REVOKED, name) for name in _names_in(folder)]
    return [path for path in paths if not _is_sound(path)]


def read(folder: Folder, remote: str) -> list[Revocation]:
    """Lists the revocations that have been seen in a remote, or made HERE. Raises OSError if no file can be opened."""
    return _read(folder, _name_of(remote))


def path_of(folder: Folder, remote: str) -> str:
    """Returns the file that `read` reads."""
    return os.path.join(folder.root, REVOKED, _name_of(remote))


def add(folder: Folder, remote: str, revocations: list[Revocation]) -> list[Revocation]:
    """Adds to those of a remote, or of HERE, and returns all of them. Raises OSError."""
    if merged(earlier := read(folder, remote), revocations) == earlier:
        return earlier
    place = folder.make(REVOKED)
    with folder.open(os.path.join(place, "lock")) as lock, locked(lock, _LOCK_SECONDS) as is_ours:
        if not is_ours:
            raise OSError("another process holds the list of revocations")
        if (together := merged(earlier := read(folder, remote), revocations)) != earlier:
            with draft_in(place) as (file, draft):
                folder.share(draft)
                record_of(together).write_to(file)
                os.fsync(file.fileno())
                os.replace(draft, path_of(folder, remote))
    return together


def _names_in(folder: Folder) -> list[str]:
    try:
        return sorted(name for name in os.listdir(os.path.join(folder.root, REVOKED)) if name.endswith(_ENDING))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _is_sound(path: str) -> bool:
    try:
        revocations_in(Blob(read_file(path, 2 * MAX_LIST_BYTES)))
    except (OSError, DamagedRecord):
        return False
    return True


def _read(folder: Folder, name: str) -> list[Revocation]:
    path = os.path.join(folder.root, REVOKED, name)
    try:
        folder.check_owner()
        return revocations_in(Blob(read_file(path, 2 * MAX_LIST_BYTES)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, DamagedRecord) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise
        if os.path.lexists(path):
            warn_once(path, f"the list of revocations {path} is not used: {error}.")
        return []


def _name_of(remote: str) -> str:
    return (xxhash.xxh3_64_hexdigest(os.fsencode(remote)) if remote else "here") + _ENDING
