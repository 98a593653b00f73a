"""stats."""

import click

from kernelcache.cli import output
from kernelcache.cli.options import json_option, open_cache
from kernelcache.events import counters
from kernelcache.storage.summary import GAUGES, MEANINGS, hits_and_lookups, summary_of
from kernelcache.support.units import format_seconds, format_size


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
    summary = summary_of(store, settings.max_size)
    if as_json:
        output.as_json(summary)
    elif prometheus:
        for name, meaning in MEANINGS.items():
            kind, metric = (
                ("gauge", f"kernelcache_{name}") if name in GAUGES else ("counter", f"kernelcache_{name}_total")
            )
            click.echo(f"# HELP {metric} {meaning}\n# TYPE {metric} {kind}\n{metric} {summary[name]}")
    else:
        output.table(None, [("folder", store.folder.path), *_rows(summary)])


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
        *((name, f"{summary[name]:,}") for name in ("bypassed", "errors", "evictions", "uploads", "refused")),
    ]
