"""Explains stored entries, for `why` and the service's page."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from kernelcache.entries.entry import Entry
from kernelcache.entries.explain import Explanation, compare, explain
from kernelcache.entries.index_row import IndexRow
from kernelcache.errors import BundleError, KernelCacheError
from kernelcache.events.miss_causes import EVICTED
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local import removals
from kernelcache.storage.local.store import KnownRows, Store
from kernelcache.storage.remote.backend import Listed
from kernelcache.workflows.sharing.transfer import RemoteEntries


class Explainer:
    """Compares a store's entries with the earlier ones in it and in bundles."""

    def __init__(self, store: Store, bundles: Sequence[Bundle] = (), remote: RemoteEntries | None = None) -> None:
        """`remote` is where rows that come from a remote are read from."""
        self._store = store
        self._bundles = {bundle.place: bundle for bundle in bundles}
        self._remote = remote
        self._known: KnownRows = {}

    def as_reported(self, wanted: IndexRow, run: RunReport, event: ReportedEvent) -> Explanation:
        """Gives the reason in a run's report, with all differences from the entry that it names, if that is left."""
        found = Explanation(wanted)
        if event.cause == EVICTED:
            # With this, it advises a larger store.
            found = Explanation(wanted, removal=removals.last_before(self._store.folder, wanted.id, wanted.created))
        elif event.against:
            rows = [*self._store.rows(event.against), *self._in_bundles(wanted), *self._in_remote(event.against)]
            if other := next((row for row in rows if row.id == event.against), None):
                found = compare(wanted, other, rows, self._read)
        root = next((each for each in run.events if event.root and each.id == event.root), None)
        reason = f"{event.reason}, which missed: {root.reason}" if root else event.reason
        return found._replace(reported=reason, run=f"run {run.id[:8]} of {run.job}")

    def explain(self, wanted: IndexRow, more_rows: Iterable[IndexRow] = ()) -> Explanation:
        """Compares an entry that no run has reported with the nearest earlier one. Raises StoreFault."""
        rows = [*self._store.rows_like(wanted, self._known), *self._in_bundles(wanted), *more_rows]
        removal = removals.last_before(self._store.folder, wanted.id, wanted.created)
        return explain(wanted, rows, self._read, removal)

    def _in_bundles(self, wanted: IndexRow) -> list[IndexRow]:
        return [row for bundle in self._bundles.values() for row in bundle.rows_near(wanted)]

    def _in_remote(self, entry_id: str) -> list[IndexRow]:
        return (
            [self._remote.client.row(Listed(entry_id, 1, 0.0))] if self._remote and self._remote.ids(entry_id) else []
        )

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
