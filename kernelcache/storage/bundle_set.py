"""BundleSet: several bundles, read as one."""

from collections.abc import Iterable, Iterator

from kernelcache.entries.entry import TUNING
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Record
from kernelcache.entries.signing import Keys
from kernelcache.storage.bundle import Bundle


class BundleSet:
    """The entries of some bundles. Of two with one id, a later format or tuning result wins, or else the first."""

    def __init__(self, paths: Iterable[object], signing_key: Keys | None = None) -> None:
        """Raises BundleError if any cannot be opened."""
        self.bundles = {bundle.place: bundle for bundle in (Bundle(path, signing_key) for path in paths)}
        self.place = ", ".join(self.bundles)

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`, in order."""
        return sorted({entry_id for bundle in self.bundles.values() for entry_id in bundle.ids(prefix)})

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        winners: dict[str, IndexRow] = {}
        for bundle in self.bundles.values():
            for row in bundle.rows(prefix):
                winners[row.id] = max(winners.get(row.id, row), row, key=_precedence)
        return iter(winners.values())

    def get(self, entry_id: str) -> Record | None:
        """Returns a checked record, or raises DamagedRecord."""
        row = next(self.rows(entry_id), None)
        return self.bundles[row.bundle].get(entry_id) if row else None

    def records(self, rows: Iterable[IndexRow]) -> Iterator[Record]:
        """Yields the records of some of its rows. Raises BundleError at the first that is damaged or refused."""
        for row in rows:
            yield from self.bundles[row.bundle].records([row.id])


def _precedence(row: IndexRow) -> tuple[int, float]:
    return row.format, row.created if row.role == TUNING else 0.0
