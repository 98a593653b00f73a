"""BundleSet: several bundles, read as one."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernelcache.entries.entry import TUNING
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Record
from kernelcache.entries.signing import Keys
from kernelcache.errors import BundleError
from kernelcache.settings.settings import bundles_at
from kernelcache.storage.bundle import Bundle


class BundleSet:
    """The entries of some bundles. Of two with one id, an unrevoked one wins, then the later tuning, then the first."""

    def __init__(
        self,
        paths: Iterable[Any],
        signing_key: Keys | None = None,
        is_revoked: Callable[[IndexRow], object] = lambda _: False,
    ) -> None:
        """A folder stands for the bundles in it. Raises BundleError if any cannot be opened."""
        opened = (Bundle(each, signing_key) for path in paths for each in _bundles_named_by(path))
        self.bundles = {bundle.place: bundle for bundle in opened}
        self._is_revoked = is_revoked
        self.place = ", ".join(self.bundles)

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`, in order."""
        return sorted({entry_id for bundle in self.bundles.values() for entry_id in bundle.ids(prefix)})

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        winners: dict[str, IndexRow] = {}
        for bundle in self.bundles.values():
            for row in bundle.rows(prefix):
                winners[row.id] = max(winners.get(row.id, row), row, key=self._precedence)
        return iter(winners.values())

    def get(self, entry_id: str) -> Record | None:
        """Returns a checked record, or raises DamagedRecord."""
        row = next(self.rows(entry_id), None)
        return self.bundles[row.bundle].get(entry_id) if row else None

    def records(self, rows: Iterable[IndexRow]) -> Iterator[Record]:
        """Yields the records of some of its rows. Raises BundleError at the first that is damaged or refused."""
        for row in rows:
            yield from self.bundles[row.bundle].records([row.id])

    def _precedence(self, row: IndexRow) -> tuple[bool, float]:
        return not self._is_revoked(row), row.created if row.role == TUNING else 0.0


def _bundles_named_by(path: Any) -> list[Any]:
    if not isinstance(path, str | os.PathLike):
        return [path]
    if not (found := bundles_at(os.path.expanduser(path))):
        raise BundleError(f"the folder {path} has no .kcb file")
    return found
