"""The store behind a remote's interface, so that one code reads the pins, lists and reports of either.

The service's store holds all of these, and a command on its machine opens it as a store.
"""

from collections.abc import Collection

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import decode
from kernelcache.settings.address import FOLDER, Address
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.backend import Listed, Remote
from kernelcache.support.blob import Blob, Scratch


class StoreAsRemote(Remote):
    """A store. Any method may raise StoreFault."""

    def __init__(self, store: Store, limit: int) -> None:
        super().__init__(Address(FOLDER, "", store.place), 0.0)
        self._store = store
        self._limit = limit

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        return self._store.read(entry_id, use=use)

    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns some bytes of a record."""
        data = self.get(entry_id, use=False)
        return b"" if data is None else data.part(start, stop).read()

    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        return self._store.put(decode(data, entry_id), self._limit, replace=replace).is_new

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with `prefix`."""
        return [Listed(row.id, row.bytes, row.last_used, row) for row in self._store.rows(prefix)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        self._store.remove(entry_ids)

    def row(self, listed: Listed, *, fetch: bool = True) -> IndexRow:
        """Describes an entry."""
        return listed.index_row if isinstance(listed.index_row, IndexRow) else super().row(listed, fetch=fetch)
