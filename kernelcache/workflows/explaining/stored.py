"""Explains stored entries, for `why`, a run's report and the service's page."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from kernelcache.entries.entry import Entry
from kernelcache.entries.explain import Explanation, explain
from kernelcache.entries.index_row import IndexRow
from kernelcache.errors import BundleError, KernelCacheError
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local import removals
from kernelcache.storage.local.store import KnownRows, Store
from kernelcache.workflows.sharing.transfer import RemoteEntries


class Explainer:
    """Compares a store's entries with the earlier ones in it and in bundles."""

    def __init__(self, store: Store, bundles: Sequence[Bundle] = (), remote: RemoteEntries | None = None) -> None:
        """`remote` is where rows that come from a remote are read from."""
        self._store = store
        self._bundles = {bundle.place: bundle for bundle in bundles}
        self._remote = remote
        self._known: KnownRows = {}

    def explain(
        self, wanted: IndexRow, more_rows: Iterable[IndexRow] = (), own_ids: Collection[str] = ()
    ) -> Explanation:
        """Says why an entry of the store was compiled. Raises StoreFault. For `own_ids`, see `nearest_to`."""
        in_bundles = (row for bundle in self._bundles.values() for row in bundle.rows_near(wanted))
        rows = [*self._store.rows_like(wanted, self._known), *in_bundles, *more_rows]
        removal = removals.last_before(self._store.folder, wanted.id, wanted.created)
        return explain(wanted, rows, self._read, removal, own_ids)

    def _read(self, row: IndexRow) -> Entry | None:
        with suppress(KernelCacheError, OSError):
            if row.remote:
                return self._remote.describe(row) if self._remote else None
            if record := self._bundles.get(row.bundle, self._store).get(row.id):
                return record.entry
        return None


def readable_bundles(paths: Iterable[str]) -> list[Bundle]:
    """Opens those of these bundles that can be read. They are only looked at, so no signature is checked."""
    bundles = []
    for path in dict.fromkeys(paths):
        with suppress(BundleError):
            bundles.append(Bundle(path))
    return bundles
