"""stats."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import group_json, print_groups
from kernelcache.cli.formatting.tables import Column
from kernelcache.cli.options import json_option, open_cache, open_pins, remote_option
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import shown
from kernelcache.events import counters
from kernelcache.events.report import ReportedEvent, Totals, totals_by
from kernelcache.events.run_log import RunLog
from kernelcache.storage.local.store import Store
from kernelcache.storage.summary import GAUGES, MEANINGS, hits_and_lookups, summary_of
from kernelcache.support.units import format_seconds, format_size
from kernelcache.workflows.queries import Group, groups_of
from kernelcache.workflows.sharing.remote_summary import REMOTE_GAUGES, remote_summary

_FIELDS = ("origin", "target")
_OUTCOMES = ("hits", "misses", "bypassed", "retraced")
# The entries with one origin or target, each with the sums of its events.
_Sums = dict[Group, Totals]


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
@remote_option("Show the size, the pins and the runs of a remote")
@json_option
def stats(zero: bool, prometheus: bool, fields: tuple[str, ...], remote: str | None, as_json: bool) -> None:
    """Show hits, misses, time saved and size.

    The counters are sums over all processes. Tables by origin and by target follow.
    """
    if prometheus and as_json:
        raise click.UsageError("choose one of --json and --prometheus")
    if prometheus and fields:
        raise click.UsageError("--by does not go with --prometheus")
    if remote is not None:
        if zero:
            raise click.UsageError("a remote has no counters, so --zero does not go with --remote")
        return _show_remote(remote, fields, prometheus=prometheus, as_json=as_json)
    settings, store = open_cache()
    if zero:
        counters.zero(store.folder)
    summary = summary_of(store, settings.max_size)
    if as_json:
        by_field = _sums_by(fields, store.rows(), _logged_events(store)) if fields else {}
        _print_json(summary, by_field)
    elif prometheus:
        for name, meaning in MEANINGS.items():
            kind, metric = ("gauge", name) if name in GAUGES else ("counter", f"{name}_total")
            _print_metric(metric, kind, meaning, summary[name])
    else:
        output.table(None, [("folder", store.folder.path), *_rows(summary)])
        _print_sums(_sums_by(fields or _FIELDS, store.rows(), _logged_events(store)))


def _show_remote(remote: str, fields: tuple[str, ...], *, prometheus: bool, as_json: bool) -> None:
    place = open_pins(remote)
    summary = remote_summary(place)
    if as_json:
        by_field = _sums_by(fields, place.rows(), []) if fields else {}
        sums = {f"by_{field}": [group_json(group, field) for group in groups] for field, groups in by_field.items()}
        output.as_json(summary | sums)
    elif prometheus:
        for name, meaning in REMOTE_GAUGES.items():
            _print_metric(f"remote_{name}", "gauge", meaning, summary[name])
    else:
        output.table(None, [("remote", place.place), *_remote_rows(summary)])
        _print_sums(_sums_by(fields or _FIELDS, place.rows(), []))


def _print_metric(name: str, kind: str, meaning: str, value: float) -> None:
    metric = f"kernelcache_{name}"
    click.echo(f"# HELP {metric} {meaning}\n# TYPE {metric} {kind}\n{metric} {value}")


def _print_json(summary: Mapping[str, float], by_field: dict[str, _Sums]) -> None:
    output.as_json({**summary, **{f"by_{field}": _sums_json(field, sums) for field, sums in by_field.items()}})


def _logged_events(store: Store) -> list[ReportedEvent]:
    return [event for report in RunLog(store.folder).reports() for event in report.events]


def _sums_by(fields: Iterable[str], listed: Iterable[IndexRow], events: list[ReportedEvent]) -> dict[str, _Sums]:
    """Sums the entries by each field. The counters have no such parts, so hits and misses are those of events."""
    rows = shown(listed, with_memos=True)
    by_field = {}
    for field in fields:
        stored, used = {group.name: group for group in groups_of(rows, field)}, totals_by(events, attrgetter(field))
        by_field[field] = {
            stored.get(name, Group([], name)): used.get(name, Totals()) for name in sorted(stored | used)
        }
    return by_field


def _sums_json(field: str, sums: _Sums) -> list[dict[str, Any]]:
    return [group_json(group, field) | {name: getattr(sums[group], name) for name in _OUTCOMES} for group in sums]


def _print_sums(by_field: dict[str, _Sums]) -> None:
    used = {group: totals for sums in by_field.values() for group, totals in sums.items()}
    met = {name for totals in used.values() for name in _OUTCOMES if getattr(totals, name)}

    def column(outcome: str) -> Column[Group]:
        return Column(outcome.upper(), lambda group: f"{getattr(used[group], outcome):,}", is_number=True)

    columns = [column(name) for name in _OUTCOMES if name != "retraced" or name in met] if met else []
    for field, sums in by_field.items():
        if sums:
            output.line()
            print_groups(list(sums), field, columns)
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


def _remote_rows(summary: dict[str, float]) -> list[tuple[str, str]]:
    lookups = summary["hits"] + summary["misses"]
    return [
        ("entries", f"{summary['entries']:,}"),
        ("size", format_size(summary["bytes"])),
        ("pins", f"{summary['pins']:,}"),
        ("  entries", f"{summary['pinned_entries']:,}"),
        ("  size", format_size(summary["pinned_bytes"])),
        ("runs", f"{summary['runs']:,}, of which {summary['cold_runs']:,} cold"),
        ("  hits", f"{summary['hits']:,}" + (f" ({summary['hits'] / lookups:.1%})" if lookups else "")),
        *((f"  {name}", f"{summary[name]:,}") for name in ("misses", "bypassed", "retraced")),
        ("  compiling", format_seconds(summary["compile_seconds"])),
        ("  time saved", format_seconds(summary["saved_seconds"])),
    ]
