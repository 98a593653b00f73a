"""stats."""

import click

from kernelcache.cli import output
from kernelcache.cli.options import json_option, open_cache
from kernelcache.events import counters
from kernelcache.storage.summary import GAUGES, MEANINGS, figures_of, hits_and_lookups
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
    figures = figures_of(store, settings.max_size)
    if as_json:
        output.as_json(figures)
    elif prometheus:
        for name, meaning in MEANINGS.items():
            kind, metric = (
                ("gauge", f"kernelcache_{name}") if name in GAUGES else ("counter", f"kernelcache_{name}_total")
            )
            click.echo(f"# HELP {metric} {meaning}\n# TYPE {metric} {kind}\n{metric} {figures[name]}")
    else:
        output.table(None, [("folder", store.folder.path), *_rows(figures)])


def _rows(figures: dict[str, float]) -> list[tuple[str, str]]:
    size, limit = figures["bytes"], figures["max_bytes"]
    by_tier = {name.removesuffix("_hits"): count for name, count in figures.items() if name.endswith("_hits")}
    hits, lookups = hits_and_lookups(figures)
    return [
        ("entries", f"{figures['entries']:,}"),
        ("size", f"{format_size(size)} of {format_size(limit)} ({size / limit:.1%})"),
        ("hits", f"{sum(by_tier.values()):,}"),
        *((f"  {tier}", f"{count:,}") for tier, count in by_tier.items()),
        ("misses", f"{figures['misses']:,}"),
        ("hit rate", f"{hits:,} of {lookups:,} lookups past memory" + (f" ({hits / lookups:.1%})" if lookups else "")),
        ("compiles", f"{figures['compiles']:,}, taking {format_seconds(figures['compile_seconds'])}"),
        ("time saved", format_seconds(figures["saved_seconds"])),
        *((name, f"{figures[name]:,}") for name in ("bypassed", "errors", "evictions", "uploads", "refused")),
    ]
