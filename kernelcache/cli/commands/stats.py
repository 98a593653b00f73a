"""stats."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import group_columns, groups_of
from kernelcache.cli.formatting.fitting import Column, fitted
from kernelcache.cli.options import json_option, open_cache
from kernelcache.entries.selection import shown
from kernelcache.events import counters, run_log
from kernelcache.events.report import Totals, totals_by
from kernelcache.storage.local.store import Store
from kernelcache.storage.summary import GAUGES, MEANINGS, hits_and_lookups, summary_of
from kernelcache.support.units import format_seconds, format_size

_FIELDS = ("origin", "target")
_OUTCOMES = ("hits", "misses", "bypassed", "retraced")


@click.command()
@click.option("--zero", is_flag=True, help="Reset the counters first. Entries stay.")
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
@click.option(
    "--by",
    "fields",
    type=click.Choice(_FIELDS, case_sensitive=False),
    multiple=True,
    help="Sum entries and the logged runs by this alone, and add that to the JSON.",
)
@json_option
def stats(zero: bool, prometheus: bool, fields: tuple[str, ...], as_json: bool) -> None:
    """Show hits, misses, time saved and size.

    The counters are sums over all processes. Tables by origin and by target follow.
    """
    if prometheus and as_json:
        raise click.UsageError("choose one of --json and --prometheus")
    if prometheus and fields:
        raise click.UsageError("--by does not go with --prometheus")
    settings, store = open_cache()
    if zero:
        counters.zero(store.folder)
    summary = summary_of(store, settings.max_size)
    if as_json:
        groups = _groups(store, fields) if fields else {}
        output.as_json(summary | {f"by_{field}": each for field, each in groups.items()})
    elif prometheus:
        for name, meaning in MEANINGS.items():
            kind, metric = (
                ("gauge", f"kernelcache_{name}") if name in GAUGES else ("counter", f"kernelcache_{name}_total")
            )
            click.echo(f"# HELP {metric} {meaning}\n# TYPE {metric} {kind}\n{metric} {summary[name]}")
    else:
        output.table(None, [("folder", store.folder.path), *_rows(summary)])
        _print_groups(_groups(store, fields or _FIELDS))


def _groups(store: Store, fields: Iterable[str]) -> dict[str, list[dict[str, Any]]]:
    """Sums the entries by each field. The counters have no such parts, so hits and misses are the logged runs'."""
    rows = shown(store.rows(), with_memos=True)
    reports = (run_log.whole(store.folder, summary.id) for summary in run_log.summaries(store.folder))
    events = [event for report in reports if report for event in report.events]
    by_field = {}
    for field in fields:
        stored, used = {each[field]: each for each in groups_of(rows, field)}, totals_by(events, attrgetter(field))
        by_field[field] = [
            {field: value}
            | {name: stored.get(value, {}).get(name, 0) for name in ("entries", "bytes", "compile_seconds")}
            | {name: getattr(used.get(value, Totals()), name) for name in _OUTCOMES}
            for value in sorted(stored.keys() | used.keys())
        ]
    return by_field


def _print_groups(by_field: dict[str, list[dict[str, Any]]]) -> None:
    met = {name for groups in by_field.values() for each in groups for name in _OUTCOMES if each[name]}
    names = [name for name in _OUTCOMES if name != "retraced" or name in met] if met else []
    for field, groups in by_field.items():
        if groups:
            outcomes = [Column(name.upper(), [f"{each[name]:,}" for each in groups], is_number=True) for name in names]
            output.line()
            output.headed_lines(fitted(group_columns(groups, field) + outcomes, output.width()))
    if met:
        output.line("The columns from HITS on count only the runs that are still in the log.")


def _rows(summary: dict[str, float]) -> list[tuple[str, str]]:
    size, limit = summary["bytes"], summary["max_bytes"]
    by_tier = {name.removesuffix("_hits"): count for name, count in summary.items() if name.endswith("_hits")}
    hits, lookups = hits_and_lookups(summary)
    return [
        ("entries", f"{summary['entries']:,}"),
        ("size", f"{format_size(size)} of {format_size(limit)} ({size / limit:.1%})"),
        ("hits", f"{sum(by_tier.values()):,}"),
        *((f"  {tier}", f"{count:,}") for tier, count in by_tier.items()),
        ("misses", f"{summary['misses']:,}"),
        ("hit rate", f"{hits:,} of {lookups:,} lookups past memory" + (f" ({hits / lookups:.1%})" if lookups else "")),
        ("compiles", f"{summary['compiles']:,}, taking {format_seconds(summary['compile_seconds'])}"),
        ("time saved", format_seconds(summary["saved_seconds"])),
        *(
            (name, f"{summary[name]:,}")
            for name in ("bypassed", "retraced", "errors", "evictions", "uploads", "refused")
        ),
    ]
