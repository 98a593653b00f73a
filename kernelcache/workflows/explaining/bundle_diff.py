"""Compares two bundles: which entries were added, removed and changed, and why."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from kernelcache.entries.entry import TUNING, Entry, content_digest
from kernelcache.entries.explain import Explanation, compare
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.nearest import is_same_kernel, nearest_to
from kernelcache.entries.selection import shown
from kernelcache.storage.bundle import Bundle

# How many entries of its name one is compared with, so that the work does not grow with the square of their number.
_NAMESAKES = 200


class Change(NamedTuple):
    """An entry of the new bundle, how it differs from the old one's nearest, and that in one line."""

    explanation: Explanation
    reason: str


class BundleDiff(NamedTuple):
    """What became of one bundle's entries in another."""

    added: list[Change]
    removed: list[IndexRow]
    # Each has taken the place of a build of the same kernel.
    changed: list[Change]
    unchanged: int


class _Namesakes:
    """Entries by what a later build of the same kernel would share with them."""

    def __init__(self, rows: Iterable[IndexRow]) -> None:
        self._groups: dict[tuple[str, ...], dict[str, IndexRow]] = defaultdict(dict)
        for row in rows:
            for group in self._groups_of(row):
                group[row.id] = row

    def of(self, row: IndexRow) -> list[IndexRow]:
        """Lists some that resemble an entry."""
        found = {each.id: each for group in self._groups_of(row) for each in islice(group.values(), _NAMESAKES)}
        return list(found.values())

    def discard(self, row: IndexRow) -> None:
        """Takes an entry out."""
        for group in self._groups_of(row):
            del group[row.id]

    def _groups_of(self, row: IndexRow) -> list[dict[str, IndexRow]]:
        return [self._groups[key] for key in ((row.id[:HALF_ID],), (row.name, row.target), ("", row.name, ""))]


def diff_bundles(old: Bundle, new: Bundle, *, with_memos: bool) -> BundleDiff:
    """Compares two bundles. Raises BundleError if an entry that it has to read is damaged."""
    before, after = (
        {row.id: row for row in sorted(shown(bundle.rows(), with_memos), key=_in_order)} for bundle in (old, new)
    )

    def read(row: IndexRow) -> Entry:
        return next((old if row.bundle == old.place else new).records([row.id])).entry

    def explained(row: IndexRow, nearest: IndexRow | None) -> Change:
        explanation = compare(row, nearest, [], read) if nearest else Explanation(row)
        return Change(explanation, explanation.changes_in_one_line() if nearest else "it is new")

    kept = [(before[entry_id], row) for entry_id, row in after.items() if entry_id in before]
    changed = [
        Change(Explanation(row, was), "another tuning result" if row.role == TUNING else "other bytes for the same key")
        for was, row in kept
        if was.created != row.created and content_digest(read(was)) != content_digest(read(row))
    ]
    unchanged = len(kept) - len(changed)
    gone = {entry_id: row for entry_id, row in before.items() if entry_id not in after}
    come = {entry_id: row for entry_id, row in after.items() if entry_id not in before}
    unpaired = _Namesakes(gone.values())
    # Builds for the same target are paired first.
    for any_target in (False, True):
        for row in list(come.values()):
            builds = [each for each in unpaired.of(row) if any_target or each.target == row.target]
            if was := nearest_to(row, [each for each in builds if is_same_kernel(each, row)]):
                changed.append(explained(row, was))
                unpaired.discard(was)
                del gone[was.id], come[row.id]
    earlier = _Namesakes(before.values())
    added = [explained(row, nearest_to(row, earlier.of(row))) for row in come.values()]
    changed.sort(key=lambda change: _in_order(change.explanation.wanted))
    return BundleDiff(added, list(gone.values()), changed, unchanged)


def _in_order(row: IndexRow) -> tuple[str, str, float]:
    return row.name, row.target, row.created
