"""Gives each cache folder its one Store in this process, and migrates the folder first if that is due."""

import os
from typing import TYPE_CHECKING

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.store import Store
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.storage.local import migration
else:
    migration = late("kernelcache.storage.local.migration")

_stores: dict[Folder, Store] = {}
_maybe_open: set[Store] = set()


def store_in(folder: Folder, user: object = None) -> Store:
    """Returns the folder's one Store, since a process must keep a single connection to each database.

    It stays open while `user` lives. Other stores that have no user left are closed now.
    """
    store = _stores.get(folder) or _stores.setdefault(folder, _opened(folder))
    if user is not None:
        store.users.add(user)
    for other in list(_maybe_open):
        if other is not store and not other.users:
            _maybe_open.discard(other)
            other.close()
    _maybe_open.add(store)
    return store


def _opened(folder: Folder) -> Store:
    # Each process looks, as one of kernelcache 0.2 may have made its folder again.
    return migration.migrated(folder) if os.path.lexists(folder.old_layout().root) else Store(folder)
