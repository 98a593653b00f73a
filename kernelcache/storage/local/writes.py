"""Tells at little cost which of many entries a store has, and whether they are still the same."""

from collections.abc import Sequence

from kernelcache.entries.key import HALF_ID
from kernelcache.storage.local.database import Database
from kernelcache.storage.local.store import Store

# Older builds of SQLite take 999 parameters.
_IDS_A_QUERY = 900


def writes_of(store: Store, entry_ids: Sequence[str]) -> dict[str, str]:
    """Returns for each of these entries that is there a text that no other write of any entry has."""

    def joined(database: Database) -> list[str]:
        writes: list[str] = []
        for start in range(0, len(entry_ids), _IDS_A_QUERY):
            some = entry_ids[start : start + _IDS_A_QUERY]
            # All in one row, since a thread gives up the interpreter for each row, and a busy one is slow to get back.
            query = f"SELECT group_concat(key || filename, ' ') FROM Cache WHERE key IN ({','.join('?' * len(some))})"
            ((text,),) = database.query(query, *some)
            writes += (text or "").split()
        return writes

    return {write[: 2 * HALF_ID]: write for write in store.connection.read(joined, list[str]())}
