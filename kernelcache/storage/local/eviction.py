"""Keeps the store under a size limit, by removing the least recently used entries. Run data does not count.

Pinned entries count, and stay. One that comes to the head of the queue is parked, so no later write meets it again.
"""

import time
from contextlib import closing
from typing import TYPE_CHECKING

from kernelcache.entries.run_entries import PIN_PREFIX
from kernelcache.storage.local.database import BATCH, PARKED, RUN_DATA, Database
from kernelcache.support.imports import late
from kernelcache.support.units import format_size

if TYPE_CHECKING:
    from kernelcache.entries import pin_parts, selection
    from kernelcache.storage.local import pinned
else:
    pin_parts = late("kernelcache.entries.pin_parts")
    selection = late("kernelcache.entries.selection")
    pinned = late("kernelcache.storage.local.pinned")

_QUEUE = (
    "SELECT rowid, CAST(IFNULL(store_time, 0) AS REAL), CAST(IFNULL(size, 0) AS INTEGER), filename, key "
    f"FROM Cache WHERE {{}} AND key IS NOT ? AND {RUN_DATA} IS NOT TRUE ORDER BY store_time"
)
_NOT_PARKED = f"store_time IS NOT {PARKED}"
_ALL, _FIRST = _QUEUE.format(_NOT_PARKED), _QUEUE.format(_NOT_PARKED) + " LIMIT 1"
_FIRST_FROM = _QUEUE.format(f"store_time >= ? AND store_time < {PARKED}") + " LIMIT 1"
# Parking a row touches no file, so one write takes more of them.
_PARKED_AT_ONCE = 10 * BATCH


def seems_within(database: Database, limit: int) -> bool:
    """Whether diskcache's running total is within the limit. It only says when to count, as a row can be edited."""
    return bool(database.query("SELECT value FROM Settings WHERE key = 'size' AND value BETWEEN 0 AND ?", limit))


def evict(database: Database, limit: int, keep: str) -> tuple[list[str], bool]:
    """Inside a write, removes entries other than `keep`. Returns their ids, and whether another write must go on.

    If pins leave no room for `keep`, or one cannot be read, it removes that alone.
    """
    _, size = database.usage()
    # diskcache's running total is of all rows, run data too.
    database.query("UPDATE Settings SET value = (SELECT CAST(TOTAL(size) AS INTEGER) FROM Cache) WHERE key = 'size'")
    if size <= limit:
        return [], False
    try:
        spared = _pinned_ids(database)
    except pin_parts.UnreadablePin:
        return _turn_away(database, keep)
    if spared:
        free, parked = _look_ahead(database, spared, keep, size - limit)
        if parked >= _PARKED_AT_ONCE:
            return [], True
        if free < size - limit and keep not in spared:
            return _turn_away(database, keep)
    return _evict_oldest(database, spared, keep, size - limit)


def why_turned_away(database: Database, limit: int) -> str:
    """Says why `evict` has removed the entry that it was to keep."""
    try:
        _pinned_ids(database)
    except pin_parts.UnreadablePin as fault:
        return f"nothing is evicted, as {fault}"
    return f"pinned entries leave no room within {format_size(limit)} (KERNELCACHE_MAX_SIZE); see `kernelcache pins`"


def _pinned_ids(database: Database) -> frozenset[str]:
    # Most stores have no pin, and need not import what reads one.
    has_pins = database.query("SELECT 1 FROM Cache WHERE key BETWEEN ? AND ? LIMIT 1", PIN_PREFIX, PIN_PREFIX + "g")
    return pinned.ids_in(database) if has_pins else frozenset()


def _turn_away(database: Database, entry_id: str) -> tuple[list[str], bool]:
    database.drop(entry_id)
    return [entry_id], False


def _look_ahead(database: Database, spared: frozenset[str], keep: str, excess: int) -> tuple[int, int]:
    """Goes along the queue until `excess` bytes could be freed. Returns those bytes, and how many rows it parked."""
    free, passed = 0, []
    with closing(database.cursor(_ALL, keep)) as queue:
        for rowid, _, size, _, key in queue:
            if key in spared:
                passed.append(rowid)
            else:
                free += size
            if free >= excess or len(passed) >= _PARKED_AT_ONCE:
                break
    for rowid in passed:
        _place(database, rowid, PARKED)
    return free, len(passed)


def _evict_oldest(database: Database, spared: frozenset[str], keep: str, excess: int) -> tuple[list[str], bool]:
    evicted: list[str] = []
    # How far the queue has been gone through, so that the run data at its head is passed over only once.
    reached = 0.0
    for _ in range(BATCH):
        if excess <= 0:
            return evicted, False
        # Rows from a clock that has since been set back would outlive every new one, so they go first.
        future = time.time() + selection.CLOCK_SKEW_SECONDS
        first = database.query(_FIRST_FROM, future, keep)
        if not first and reached:
            first = database.query(_FIRST_FROM, reached, keep)
        if not (first := first or database.query(_FIRST, keep)):
            return evicted, False
        ((rowid, placed, row_size, name, key),) = first
        reached = placed if 0 < placed <= future else 0.0
        if key in spared:
            _place(database, rowid, PARKED)
        elif (used := database.files.last_used(name)) <= time.time() and not used <= placed <= future:
            # It was read since it took its place in the queue, so it moves to where it belongs.
            _place(database, rowid, used)
        else:
            database.drop_row(rowid, str(key), name)
            excess -= row_size
            evicted.append(str(key))
    return evicted, True


def _place(database: Database, rowid: int, moment: float) -> None:
    database.query("UPDATE Cache SET store_time = ? WHERE rowid = ?", moment, rowid)
