"""pin, unpin and pins."""

import sys
import time
from functools import partial
from typing import Any

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import counted_entries
from kernelcache.cli.formatting.tables import Column
from kernelcache.cli.options import (
    JOB,
    PIN_NAME,
    TEXT,
    filter_options,
    json_option,
    open_cache,
    open_pins,
    pin_named,
    remote_option,
)
from kernelcache.entries.selection import Filter, NoSuchEntry
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.pins import Pin
from kernelcache.support.units import counted, format_age, format_size
from kernelcache.support.user import user_at_host
from kernelcache.workflows.sharing.pinning import Amount, PinPlace, amount_of, together

_remote_option = remote_option("Use a remote")


@click.command()
@click.argument("name", type=PIN_NAME)
@click.option("--job", "jobs", type=JOB, multiple=True, help="All that this job has used, on any kind of machine.")
@click.option(
    "--run",
    "runs",
    type=TEXT,
    multiple=True,
    help="What this run used, on all of its nodes. A job's name is its latest run.",
)
@partial(filter_options, rows=lambda options: open_pins(options["remote"]).rows())
@click.option("--replace", is_flag=True, help="Drop what the name holds so far, which otherwise stays.")
@_remote_option
def pin(
    name: str, jobs: tuple[str, ...], runs: tuple[str, ...], wanted: Filter, replace: bool, remote: str | None
) -> None:
    """Keep a set of entries from eviction and prune.

    The set has all that its entries need. It is on the remote if there is one, and otherwise in the store. --job and
    --run may be repeated.
    """
    if sum(map(bool, (jobs, runs, wanted != Filter()))) != 1:
        raise click.UsageError("give one of --job, --run and filters; --name '*' is every entry")
    if "" in runs:
        raise click.BadParameter("it is empty", param_hint="--run")
    place = open_pins(remote, to_change=True)
    chosen = together([*map(place.of_job, jobs), *map(place.of_run, runs)] or [place.matching(wanted)])
    if chosen.ids.isdisjoint(place.entries.ids()):
        advice = "; `kernelcache push` sends them from a node that has them" if chosen.ids else ""
        raise NoSuchEntry(f"nothing is pinned, as {place.place} has no entry of {chosen.source}{advice}")
    earlier = place.pins.named(name)
    place.pins.add(name, chosen.ids, by=user_at_host(), source=chosen.source, replace=replace)
    # Only now, so that what was evicted meanwhile counts as missing.
    sizes = place.sizes()
    amount = amount_of(chosen.ids, sizes)
    output.line(f"Pinned {counted_entries(amount.entries, amount.bytes)} as {name} in {place.place}.")
    if earlier and replace:
        output.line(f"It no longer holds {counted(len(earlier.ids - chosen.ids), 'entry')} of its earlier set.")
    elif earlier and not earlier.ids <= chosen.ids:
        both = amount_of(chosen.ids | earlier.ids, sizes)
        total = counted_entries(both.entries, both.bytes)
        output.line(f"With its earlier set, which --replace would drop, it holds {total}.")
    if amount.missing:
        output.line(f"Missing: {counted(amount.missing, 'entry')}, to be kept once pushed or compiled.", err=True)
    if chosen.gap:
        output.line(f"The job may use more: {chosen.gap}.", err=True)
    _warn(place, place.pins.all(), sizes)


@click.command()
@click.argument("name", type=PIN_NAME)
@_remote_option
def unpin(name: str, remote: str | None) -> None:
    """Drop a pin.

    Its entries stay until they are evicted or pruned.
    """
    place = open_pins(remote, to_change=True)
    found = pin_named(name, place)
    place.pins.remove(found)
    output.line(f"Unpinned {found.name} in {place.place}.")


@click.command()
@_remote_option
@json_option
def pins(remote: str | None, as_json: bool) -> None:
    """List the pins, each with its size.

    They are those of the remote if there is one. Exits with 1 if one cannot be read.
    """
    place = open_pins(remote)
    found = place.pins.all()
    sizes = place.sizes() if found else {}
    if as_json:
        output.as_json([_pin_json(each, sizes) for each in found])
    elif found:
        _print_pins([(each, amount_of(each.ids, sizes)) for each in found])
    else:
        output.note(f"No pins in {place.place}.")
    if found:
        _warn(place, found, sizes)
    sys.exit(1 if any(each.damage for each in found) else 0)


def _warn(place: PinPlace, found: list[Pin], sizes: dict[str, int]) -> None:
    """Says what stands in the way of keeping the pinned entries, or any others."""
    for each in found:
        if fault := each.fault(place.place):
            output.line(f"Nothing is pruned, as {fault}.", err=True)
    if cause := place.pins.why_they_may_go():
        output.line(f"{place.place} may not keep them: {cause}.", err=True)
    settings, store = open_cache()
    size = amount_of(frozenset[str]().union(*(each.ids for each in found)), sizes).bytes
    if size >= settings.max_size and (isinstance(place.entries, Store) or place.place == str(store.folder.network)):
        limit = f"KERNELCACHE_MAX_SIZE of {format_size(settings.max_size)}"
        output.line(f"The pins take {format_size(size)}, which leaves no room for others within {limit}.", err=True)


def _print_pins(rows: list[tuple[Pin, Amount]]) -> None:
    def origin_of(found: Pin) -> str:
        if found.damage:
            return "(cannot be read)"
        return found.parts[-1].source + (f", and {len(found.parts) - 1:,} earlier" if found.parts[1:] else "")

    columns: list[Column[tuple[Pin, Amount]]] = [
        Column("NAME", lambda row: row[0].name),
        Column("ENTRIES", lambda row: f"{row[1].entries:,}", is_number=True),
        Column("SIZE", lambda row: format_size(row[1].bytes), is_number=True),
        Column("MISSING", lambda row: f"{row[1].missing:,}", is_number=True),
        Column("PINNED", lambda row: format_age(time.time() - row[0].parts[-1].created), worth=3),
        Column("BY", lambda row: row[0].parts[-1].by, worth=2),
        Column("FROM", lambda row: origin_of(row[0]), worth=1, shrinks_to=20),
    ]
    output.fitted_table(rows, columns)


def _pin_json(found: Pin, sizes: dict[str, int]) -> dict[str, Any]:
    history = [{"pinned": part.created, "by": part.by, "from": part.source} for part in found.parts]
    described = {"name": found.name} | amount_of(found.ids, sizes)._asdict() | history[-1]
    return described | {"missing_ids": sorted(found.ids - sizes.keys()), "history": history, "damage": found.damage}
