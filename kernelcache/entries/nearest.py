"""Picks the entry that a miss is best compared with."""

import math
import re
from collections.abc import Iterable, Mapping

from kernelcache.entries.entry import KERNEL, POSITION, TUNING
from kernelcache.entries.index_row import IndexRow, is_traced, ops_of
from kernelcache.entries.key import HALF_ID

# A part, and one of its lines.
_Line = tuple[str, str]
# How an entry stands to a miss, the closest first.
_SAME_KERNEL, _SAME_NAME, _ALIKE = range(3)


def nearest_to(wanted: IndexRow, rows: Iterable[IndexRow]) -> IndexRow | None:
    """Returns the earlier entry that is the same kernel, on the same target if there is one, and differs the least.

    Failing that, it takes one with the same name, or the same parts but for one.
    """
    groups: dict[tuple[int, bool], list[IndexRow]] = {}
    for row in rows:
        is_later = row.created > wanted.created and not row.bundle
        if row.id == wanted.id or is_later or row.role not in (KERNEL, TUNING, wanted.role):
            continue
        kinship = _kinship(row, wanted)
        if kinship is not None:
            groups.setdefault((kinship, not _has_same_target(row, wanted)), []).append(row)
    return _least_different(wanted, groups[min(groups)]) if groups else None


def is_same_kernel(row: IndexRow, other: IndexRow) -> bool:
    """Whether two entries are builds of one kernel, perhaps for other dtypes, options or targets."""
    return _kinship(row, other) == _SAME_KERNEL


def fields_of(row: IndexRow) -> dict[str, str]:
    """Returns all that two entries are compared by. A name that is taken gets a trailing space."""
    return {"target": row.target, "toolchain": row.toolchain} | {
        f"{name} " if name in ("target", "toolchain") else name: text for name, text in _parts_and_details(row).items()
    }


def _parts_and_details(row: IndexRow) -> Mapping[str, str]:
    if not row.details:
        return row.parts
    return {**row.parts, **{f"{name} " if name in row.parts else name: text for name, text in row.details.items()}}


def _kinship(row: IndexRow, wanted: IndexRow) -> int | None:
    if row.id[:HALF_ID] == wanted.id[:HALF_ID] or row.parts == wanted.parts:
        return _SAME_KERNEL
    if not wanted.name or row.name != wanted.name:
        return _ALIKE if _is_alike(row, wanted) else None
    if row.role != wanted.role:
        return _SAME_NAME
    return _traced_kinship(row, wanted) if is_traced(row) and is_traced(wanted) else _SAME_KERNEL


def _traced_kinship(row: IndexRow, wanted: IndexRow) -> int | None:
    """All the kernels of a traced function have its name, so their positions and their ops tell them apart."""
    (place, _, count), (our_place, _, our_count) = (
        each.labels.get(POSITION, "").partition(" of ") for each in (row, wanted)
    )
    if count and (place, count) == (our_place, our_count):
        return _SAME_KERNEL
    has_same_ops = ops_of(row) == ops_of(wanted)
    if not count or count != our_count:
        return _SAME_KERNEL if has_same_ops else _SAME_NAME
    if all(row.parts.get(name) == text for name, text in wanted.parts.items() if name not in ("source", "options")):
        return _SAME_KERNEL
    return _SAME_NAME if has_same_ops else None


def _has_same_target(row: IndexRow, wanted: IndexRow) -> bool:
    # Under another library's digest, a miss has its target only among its details.
    if "target" in row.details and "target" in wanted.details:
        return row.details["target"] == wanted.details["target"]
    return row.target == wanted.target or not wanted.target


def _is_alike(row: IndexRow, wanted: IndexRow) -> bool:
    ours, theirs = _parts_and_details(wanted), _parts_and_details(row)
    if len(ours) < 2 or theirs.keys() != ours.keys():
        return False
    differing = sum(text != theirs[name] for name, text in ours.items())
    # Without a name to go by, any part in common will do.
    return differing == 1 or (not wanted.name and differing < len(ours))


def _least_different(wanted: IndexRow, rows: list[IndexRow]) -> IndexRow:
    """Picks the row with the fewest changed words, so that a dtype that has changed in six lines counts once.

    Of equals it picks the one that lacks only what is newest. A job that tries two tile sizes and has moved to
    another dtype is so told of the dtype, and not of the tile size that it compiled a moment ago.
    """
    ours = fields_of(wanted)
    changes = [_changed_lines(fields_of(row), ours) for row in rows]
    first_seen: dict[_Line, float] = {}
    for line in {line for _, added in changes for line in added}:
        having = (row.created for row, (_, added) in zip(rows, changes) if line not in added)
        first_seen[line] = min(having, default=math.inf)

    def distance(at: int) -> tuple[float, ...]:
        removed, added = changes[at]
        oldest = min((first_seen[line] for line in added), default=math.inf)
        return _changed_words(removed, added), -oldest, len(removed) + len(added), -rows[at].created

    return rows[min(range(len(rows)), key=distance)]


def _changed_lines(old: Mapping[str, str], new: Mapping[str, str]) -> tuple[set[_Line], set[_Line]]:
    """Returns the lines that only `old` has, and those that only `new` has."""
    removed, added = set[_Line](), set[_Line]()
    for name in old.keys() | new.keys():
        # These digests change with any other part.
        is_derived = name.endswith(" key") or (name == "source" and "loops" in new)
        if old.get(name) != new.get(name) and not is_derived:
            old_lines, new_lines = (set(each[name].split("\n")) if name in each else set() for each in (old, new))
            removed |= {(name, line) for line in old_lines - new_lines}
            added |= {(name, line) for line in new_lines - old_lines}
    return removed, added


def _changed_words(removed: set[_Line], added: set[_Line]) -> int:
    old, new = (
        {(name, word) for name, line in lines for word in re.findall(r"[\w.]+", line)} for lines in (removed, added)
    )
    gone, come = ({word for _, word in words} for words in (old - new, new - old))
    return max(len(gone), len(come), 1 if removed or added else 0)
