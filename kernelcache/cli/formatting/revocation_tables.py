"""What `revoke` has chosen, and the list of revocations: as tables, and as JSON."""

import time
from collections.abc import Iterable, Mapping, Sequence

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import MAX_NAME
from kernelcache.cli.formatting.tables import shortened
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.revocations import Revocation
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.selection import short_ids
from kernelcache.support.units import format_age


def print_chosen(names: Mapping[str, str], copies: Iterable[IndexRow], *, as_json: bool, limit: int | None) -> None:
    """Prints entries, given a name for each id in case it has no copy."""
    facts = {each: {"id": each, "name": name, "origin": "", "target": ""} for each, name in names.items()}
    for row in map(with_masked_names, copies):
        facts[row.id] |= {"name": row.name, "origin": row.origin, "target": row.target}
    if as_json:
        return output.as_json([*facts.values()])
    short = short_ids([*facts])
    lines = [(short[it["id"]], shortened(it["name"], MAX_NAME), it["origin"], it["target"]) for it in facts.values()]
    if lines:
        output.table(("ID", "NAME", "ORIGIN", "TARGET"), [[text or "-" for text in line] for line in lines[:limit]])
    if limit is not None and len(lines) > limit:
        output.line(f"... and {len(lines) - limit:,} more, which `kernelcache revoke --list` has")


def print_revocations(revoked: Revoked, *, as_json: bool) -> None:
    """Prints a line for each rule, and for each id of each revocation, the latest first."""
    lines: Sequence[tuple[str | None, Revocation]] = sorted(
        [
            *((None, each) for each in revoked.rules()),
            *((entry_id, each) for entry_id in revoked.ids() for each in revoked.standing(entry_id)),
        ],
        key=lambda line: -line[1].time,
    )
    if as_json:
        output.as_json([_json(*line) for line in lines])
    elif lines:
        short, now = short_ids(revoked.ids()), time.time()
        rows = [
            (each.label, format_age(now - each.time), each.by, short[its_id] if its_id else str(each.rule), each.reason)
            for its_id, each in lines
        ]
        output.table(("REVOCATION", "MADE", "BY", "OF", "REASON"), rows)
    else:
        output.note("Nothing is revoked.")
    for each in revoked.all:
        if not revoked.trusts(each):
            output.line(f"Ignored, as no trusted key has signed it: {each.label} by {each.by}.", err=True)


def _json(entry_id: str | None, each: Revocation) -> dict[str, object]:
    of = {"id": entry_id, "filters": None if entry_id else str(each.rule)}
    return of | {"revocation": each.label, "time": each.time, "by": each.by, "reason": each.reason}
