"""Which of the store's entries are pinned, as eviction needs to know at each write."""

from weakref import WeakKeyDictionary

from kernelcache.entries import pin_parts
from kernelcache.entries.index_row import decode_index
from kernelcache.entries.record import decode
from kernelcache.entries.run_entries import PIN_PREFIX
from kernelcache.errors import DamagedRecord
from kernelcache.storage.local.database import OURS, Database

_PARTS = f"SELECT key, mode, filename, tag FROM Cache WHERE key BETWEEN '{PIN_PREFIX}' AND '{PIN_PREFIX}g' AND {OURS}"
# For each connection: the rows of the parts that it read last, and the ids in them.
_read: WeakKeyDictionary[Database, tuple[list[object], frozenset[str]]] = WeakKeyDictionary()


def ids_in(database: Database) -> frozenset[str]:
    """Returns the ids in all pins. It opens their files only when they have changed. Raises UnreadablePin."""
    if not (rows := database.query(_PARTS)):
        return frozenset()
    if database not in _read or _read[database][0] != rows:
        _read[database] = rows, frozenset[str]().union(*(_part_in(database, *row).ids for row in rows))
    return _read[database][1]


def _part_in(database: Database, part_id: str, mode: object, file_name: object, tag: object) -> pin_parts.Part:
    try:
        return pin_parts.part_in(decode(database.files.fetch(mode, file_name, False), part_id).entry)
    except DamagedRecord as damage:
        name = decode_index(tag, part_id, 0, 0.0).name or pin_parts.stand_in_name(part_id)
        raise pin_parts.UnreadablePin(name, "the store", str(damage)) from None
