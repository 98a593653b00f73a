"""stats."""

import click

from kernelcache.cache import counters
from kernelcache.cache.counters import COUNTERS, Stats
from kernelcache.cache.values import format_seconds, format_size
from kernelcache.cli import output
from kernelcache.cli.options import json_option, open_cache

_GAUGES = {
    "entries": "Entries in the local store.",
    "bytes": "Size of the local store's records.",
    "max_bytes": "Size limit of the local store.",
}


@click.command()
@click.option("--zero", is_flag=True, help="Reset the counters first. Entries stay.")
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
@json_option
def stats(zero: bool, prometheus: bool, as_json: bool) -> None:
    """Show hits, misses, time saved and size, summed over all processes."""
    if prometheus and as_json:
        raise click.UsageError("choose one of --json and --prometheus")
    settings, store = open_cache()
    if zero:
        counters.zero(store.folder)
    totals, (entries, size) = counters.totals(store.folder), store.usage()
    figures = totals._asdict() | dict(zip(_GAUGES, (entries, size, settings.max_size)))
    if as_json:
        output.as_json(figures)
    elif prometheus:
        for name, meaning in (COUNTERS | _GAUGES).items():
            kind, metric = (
                ("gauge", f"kernelcache_{name}") if name in _GAUGES else ("counter", f"kernelcache_{name}_total")
            )
            click.echo(f"# HELP {metric} {meaning}\n# TYPE {metric} {kind}\n{metric} {figures[name]}")
    else:
        limit = f"{format_size(size)} of {format_size(settings.max_size)} ({size / settings.max_size:.1%})"
        output.table(
            None, [("folder", store.folder.path), ("entries", f"{entries:,}"), ("size", limit), *_rows(totals)]
        )


def _rows(totals: Stats) -> list[tuple[str, str]]:
    by_tier = {name.removesuffix("_hits"): count for name, count in totals._asdict().items() if name.endswith("_hits")}
    hits = sum(by_tier.values())
    # Every hot call is a memory hit, so the rate that tells anything leaves those out.
    stored_hits = hits - totals.memory_hits
    lookups = stored_hits + totals.misses
    rate = f"{stored_hits:,} of {lookups:,} lookups past memory" + (
        f" ({stored_hits / lookups:.1%})" if lookups else ""
    )
    return [
        ("hits", f"{hits:,}"),
        *((f"  {tier}", f"{count:,}") for tier, count in by_tier.items()),
        ("misses", f"{totals.misses:,}"),
        ("hit rate", rate),
        ("compiles", f"{totals.compiles:,}, taking {format_seconds(totals.compile_seconds)}"),
        ("time saved", format_seconds(totals.saved_seconds)),
        ("bypassed", f"{totals.bypassed:,}"),
        ("errors", f"{totals.errors:,}"),
        ("evictions", f"{totals.evictions:,}"),
    ]
