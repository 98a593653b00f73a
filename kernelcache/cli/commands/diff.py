"""diff."""

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import MAX_NAME, explanation_json, row_json
from kernelcache.cli.formatting.tables import shortened
from kernelcache.cli.options import FILE, all_option, json_option
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import short_ids
from kernelcache.storage.bundle import Bundle
from kernelcache.support.masking import masked
from kernelcache.workflows.explaining.bundle_diff import Change, diff_bundles


@click.command()
@click.argument("old_path", metavar="A", type=FILE)
@click.argument("new_path", metavar="B", type=FILE)
@all_option
@json_option
def diff(old_path: str, new_path: str, with_memos: bool, as_json: bool) -> None:
    """Say what changed from one bundle to another, and why."""
    old, new = Bundle(old_path), Bundle(new_path)
    added, removed, changed, unchanged = diff_bundles(old, new, with_memos=with_memos)
    if as_json:
        output.as_json(
            {"added": [explanation_json(*each) for each in added], "removed": list(map(row_json, removed))}
            | {"changed": [explanation_json(*each) for each in changed], "unchanged": unchanged}
        )
        return
    short = short_ids(sorted({*old.ids(), *new.ids()}))

    def cells(word: str, row: IndexRow, reason: str = "") -> tuple[str, ...]:
        return word, short[row.id], shortened(masked(row.name), MAX_NAME) or "-", row.target or "-", reason

    def with_reason(word: str, change: Change) -> tuple[str, ...]:
        row, nearest = change.explanation.wanted, change.explanation.nearest
        against = f" (against {short[nearest.id]})" if nearest and nearest.id != row.id else ""
        return cells(word, row, change.reason + against)

    output.table(
        None,
        [
            *(with_reason("added", change) for change in added),
            *(cells("removed", row) for row in removed),
            *(with_reason("changed", change) for change in changed),
        ],
    )
    output.line(f"{len(added):,} added, {len(removed):,} removed, {len(changed):,} changed, {unchanged:,} unchanged.")
