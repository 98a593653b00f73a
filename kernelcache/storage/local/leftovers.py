"""Finds what belongs to no entry of a store: unnamed files, abandoned drafts and foreign rows."""

import os
import re

from kernelcache.settings.folder import remove_tree
from kernelcache.storage.local.connection import Connection
from kernelcache.storage.local.database import OURS, Database
from kernelcache.support.files import ABANDONED_SECONDS, abandoned_drafts, age_of, remove_file

_UNFINISHED_STORE = r"(?:new|old)-[0-9a-f]{16}"


def sweep(connection: Connection, *, delete: bool) -> int:
    """Counts the leftovers, and may delete them."""
    if not os.path.isdir(root := connection.folder.root):
        return 0
    foreign = f"FROM Cache WHERE NOT {OURS}"
    found = len(connection.read(lambda database: database.query(f"SELECT 1 {foreign}"), []))
    if found and delete:
        connection.write(lambda database: database.query(f"DELETE {foreign}"))
    for name in os.listdir(root):
        path = os.path.join(root, name)
        if re.fullmatch(_UNFINISHED_STORE, name) and age_of(path) > ABANDONED_SECONDS:
            found += 1
            if delete:
                remove_tree(path)
    found += abandoned_drafts(root, delete=delete)
    return found + sum(_sweep_shard(connection, f"{shard:02x}", delete) for shard in range(256))


def remove_orphans(database: Database, shard: str) -> int:
    """Inside a write, deletes and counts the files of a shard that no row names.

    Writers move a file in only while they hold the write lock, so under it an unnamed file is dead.
    """
    paths = _orphans(database, shard)
    for path in paths:
        remove_file(path)
    return len(paths)


def _sweep_shard(connection: Connection, shard: str, delete: bool) -> int:
    orphans = connection.read(lambda database: _orphans(database, shard), list[str]())
    if not orphans or not delete:
        return len(orphans)
    return connection.write(lambda database: remove_orphans(database, shard))


def _orphans(database: Database, shard: str) -> list[str]:
    try:
        names = {f"{shard}/{name}" for name in os.listdir(f"{database.files.directory}/{shard}")}
    except (FileNotFoundError, NotADirectoryError):
        return []
    named = database.query("SELECT filename FROM Cache WHERE key >= ? AND key < ?", shard, shard + "g")
    return [path for name in names - {name for (name,) in named} if (path := database.files.path(name))]
