"""Records that `kernelcache run` has fetched ahead of a job, and that no lookup has taken yet.

They wait outside the store, unchecked. So a wrong list evicts nothing, and each is checked with the keys of the cache
that takes it, which a job may have set in its own code.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress

import xxhash

from kernelcache.entries.record import Check, Record, decode
from kernelcache.entries.signing import Keys
from kernelcache.errors import DamagedRecord
from kernelcache.events.event import REMOTE
from kernelcache.settings.folder import Folder
from kernelcache.support.blob import Blob
from kernelcache.support.files import abandoned_drafts, draft_in, names_in, open_plain_file, remove_file

_PREFETCHED = "prefetched"
# A run removes its own when it ends. What a killed one left is not used after this long, as it may be out of date.
_MAX_AGE_SECONDS = 24 * 3600


class Prefetched:
    """What has been fetched ahead from one remote, as a Tier that stands just before it."""

    kind = REMOTE

    def __init__(self, folder: Folder, remote: str, keys: Keys | None, check: Check | None = None) -> None:
        self.place = remote
        self._folder = folder
        self._keys = keys
        self._check = check
        self._path = os.path.join(folder.root, _PREFETCHED)
        self._suffix = "-" + xxhash.xxh3_64_hexdigest(os.fsencode(remote))

    def add(self, entry_id: str, data: Blob) -> None:
        """Keeps what the remote sent. Raises OSError if it cannot."""
        with draft_in(self._folder.make(_PREFETCHED)) as (file, draft):
            self._folder.share(draft)
            data.write_to(file)
            os.replace(draft, self._path_of(entry_id))

    def has(self, entry_id: str) -> bool:
        """Whether anything waits under an id."""
        return _is_fresh(self._path_of(entry_id))

    def get(self, entry_id: str, *, use: bool = False, insist: bool = False) -> Record | None:
        """Returns a checked record. A bad one is no answer, so that the remote is asked, and gets the blame."""
        if self.has(entry_id):
            with suppress(OSError, DamagedRecord):
                self._folder.check_owner()
                record = decode(Blob.in_file(open_plain_file(self._path_of(entry_id))), entry_id, self._keys)
                return self._check(record) if self._check else record
        return None

    def dated_ids(self, prefix: str, *, insist: bool) -> list[tuple[float, str]]:
        """Lists the ids with a prefix, each after the time when it was compiled."""
        names = (name for name in names_in(self._path) if name.startswith(prefix) and name.endswith(self._suffix))
        records = (self.get(name.removesuffix(self._suffix)) for name in names)
        return [(record.entry.created, record.entry.id) for record in records if record]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes these records."""
        for entry_id in entry_ids:
            remove_file(self._path_of(entry_id))

    def sweep(self) -> None:
        """Deletes what killed runs left, from any remote."""
        abandoned_drafts(self._path, delete=True)
        for name in names_in(self._path):
            if not _is_fresh(path := os.path.join(self._path, name)):
                remove_file(path)

    def _path_of(self, entry_id: str) -> str:
        return os.path.join(self._path, entry_id + self._suffix)


def _is_fresh(path: str) -> bool:
    try:
        return abs(time.time() - os.stat(path).st_mtime) < _MAX_AGE_SECONDS
    except OSError:
        return False
