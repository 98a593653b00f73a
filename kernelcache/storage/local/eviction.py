"""Keeps the store under a size limit, by removing the least recently used entries. Run data does not count."""

import time
from typing import TYPE_CHECKING

from kernelcache.storage.local.database import BATCH, RUN_DATA, Database
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.entries import selection
else:
    selection = late("kernelcache.entries.selection")

_FIRST_IN_QUEUE = (
    "SELECT rowid, CAST(IFNULL(store_time, 0) AS REAL), CAST(IFNULL(size, 0) AS INTEGER), filename, key "
    f"FROM Cache WHERE key IS NOT ? AND {RUN_DATA} IS NOT TRUE {{}} ORDER BY store_time LIMIT 1"
)


def seems_within(database: Database, limit: int) -> bool:
    """Whether diskcache's running total is within the limit. It only says when to count, as a row can be edited."""
    return bool(database.query("SELECT value FROM Settings WHERE key = 'size' AND value BETWEEN 0 AND ?", limit))


def evict(database: Database, limit: int, keep: str) -> tuple[list[str], bool]:
    """Inside a write, removes entries other than `keep`. Returns their ids, and whether another write must go on."""
    _, size = database.usage()
    # diskcache's running total is of all rows, run data too.
    database.query("UPDATE Settings SET value = (SELECT CAST(TOTAL(size) AS INTEGER) FROM Cache) WHERE key = 'size'")
    evicted: list[str] = []
    # How far the queue has been gone through, so that the run data at its head is passed over only once.
    reached = 0.0
    for _ in range(BATCH):
        if size <= limit:
            return evicted, False
        # Rows from a clock that has since been set back would outlive every new one, so they go first.
        future = time.time() + selection.CLOCK_SKEW_SECONDS
        first = database.query(_FIRST_IN_QUEUE.format("AND store_time > ?"), keep, future)
        if not first and reached:
            first = database.query(_FIRST_IN_QUEUE.format("AND store_time >= ?"), keep, reached)
        if not (first := first or database.query(_FIRST_IN_QUEUE.format(""), keep)):
            return evicted, False
        ((rowid, placed, row_size, name, key),) = first
        reached = placed if 0 < placed <= future else 0.0
        used = database.files.last_used(name)
        if used <= time.time() and not used <= placed <= future:
            # It was read since it took its place in the queue, so it moves to where it belongs.
            database.query("UPDATE Cache SET store_time = ? WHERE rowid = ?", used, rowid)
        else:
            database.drop_row(rowid, name)
            size -= row_size
            evicted.append(str(key))
    return evicted, True
