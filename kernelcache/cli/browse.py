"""ls, show and why."""

import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from kernelcache.cache.client import Client
from kernelcache.cli import output
from kernelcache.cli.options import (
    bundle_option,
    filter_options,
    json_option,
    note_if_on_network,
    open_cache,
    open_entries,
    open_remote,
    remote_flag,
    remote_option,
)
from kernelcache.entries.entry import BINARY, MEMO, TUNING, Entry, as_stream, contents_of
from kernelcache.entries.explain import explain
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import Filter, Listing, NoSuchEntry, resolve_id, short_ids
from kernelcache.errors import DamagedRecord, KernelCacheError
from kernelcache.support.units import format_age, format_seconds, format_size, tidy
from kernelcache.workflows.describe import facts_of, labelled_parts, resources_of, sizes_of, sources_of, variants_of
from kernelcache.workflows.transfer import RemoteEntries

_ORDERS: dict[str, Callable[[IndexRow], Any]] = {
    "age": lambda row: -row.last_used,
    "size": lambda row: -row.bytes,
    "compile-time": lambda row: -row.compile_seconds,
    "name": lambda row: (row.name, row.target),
}
_LATEST = 5
# A table has the start and the end of a longer name, since generated names differ at either.
_MAX_NAME = 60
_NOT_IN_JSON = ("parts", "labels", "details", "format", "bundle", "remote")
_all_option = click.option("--all", "with_memos", is_flag=True, help="Include memos, which are hidden by default.")


def row_json(row: IndexRow) -> dict[str, Any]:
    """Returns what `--json` prints of an entry."""
    return {name: value for name, value in row._asdict().items() if name not in _NOT_IN_JSON}


def print_rows(rows: list[IndexRow], store: Listing) -> None:
    """Prints entries as a table, under the shortest ids that tell them apart in `store`."""
    short, variants, now = short_ids(store.ids()), variants_of(rows), time.time()
    for row in rows:
        if row.role == TUNING:
            variants[row.id] = f"(tuning) {variants.get(row.id, '')}".rstrip()
    has_variants = any(variants.values())
    cells = (
        (
            *(short.get(row.id, row.id[:8]), _shortened(row.name) or "-", row.target or "-", row.toolchain or "-"),
            *(format_size(row.bytes), format_seconds(row.compile_seconds), format_age(now - row.last_used)),
            *([variants.get(row.id, "")] if has_variants else []),
        )
        for row in rows
    )
    when = "STORED" if isinstance(store, RemoteEntries) and not store.knows_uses else "LAST USED"
    header = ("ID", "NAME", "TARGET", "TOOLCHAIN", "SIZE", "COMPILE", when, *(["VARIANT"] if has_variants else []))
    output.table(header, cells, right=(4, 5))


def _shortened(name: str) -> str:
    if len(name) <= _MAX_NAME:
        return name
    end = _MAX_NAME // 3
    return f"{name[: _MAX_NAME - end - len('...')]}...{name[-end:]}"


@click.command()
@filter_options
@click.option(
    "--sort",
    type=click.Choice(list(_ORDERS), case_sensitive=False),
    default="age",
    help="The latest used (the default), largest or slowest first, or by name.",
)
@bundle_option
@remote_option("List a remote instead of the store")
@_all_option
@json_option
def ls(wanted: Filter, sort: str, bundle: str | None, remote: str | None, with_memos: bool, as_json: bool) -> None:
    """List entries."""
    if bundle is not None and remote is not None:
        raise click.UsageError("choose one of --bundle and --remote")
    if bundle is None and remote is None:
        note_if_on_network()
    store = open_entries(bundle) if remote is None else open_remote(remote)
    rows = sorted(wanted.select(_shown(store.rows(), with_memos)), key=_ORDERS[sort])
    if as_json:
        variants = variants_of(rows)
        output.as_json([row_json(row) | {"variant": variants.get(row.id, "")} for row in rows])
    elif rows:
        print_rows(rows, store)
    else:
        output.note(f"No {'entries' if wanted == Filter() else 'matching entries'} in {store.place}.")


@click.command()
@click.argument("entry_id", metavar="ID")
@click.option(
    "-o",
    "--output",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the binary to this file, or with - to stdout.",
)
@bundle_option
@json_option
def show(entry_id: str, path: Path | None, bundle: str | None, as_json: bool) -> None:
    """Show one entry: its key, graph, source, compile log and resources."""
    store = open_entries(bundle)
    entry_id = resolve_id(entry_id, store)
    try:
        record = store.get(entry_id)
    except DamagedRecord as damage:
        advice = "; run `kernelcache verify --fix`" if bundle is None else ""
        raise click.ClickException(f"entry {entry_id[:8]} is damaged: {damage}{advice}") from None
    if record is None:
        raise NoSuchEntry(f"entry {entry_id[:8]} has just been removed")
    entry = record.entry
    if path == Path("-"):
        as_stream(contents_of(entry)[BINARY]).write_to(sys.stdout.buffer)
        return
    if path is not None:
        entry.write_to(path)
    if as_json:
        output.as_json(_entry_json(entry))
    elif path is not None:
        output.note(f"Wrote {format_size(sizes_of(entry)[BINARY])} to {path}.")
    else:
        _print_entry(entry)


def _shown(rows: Iterable[IndexRow], with_memos: bool) -> list[IndexRow]:
    return [row for row in rows if with_memos or row.role != MEMO]


def _entry_json(entry: Entry) -> dict[str, Any]:
    return {
        **{name: getattr(entry, name) for name in ("id", "name", "target", "toolchain", "created", "compile_seconds")},
        "origin": entry.origin,
        "role": entry.role,
        "details": dict(entry.details),
        "parts": dict(entry.key.parts),
        "labels": dict(entry.labels),
        "recipe": entry.recipe and {"kind": entry.recipe.kind, "version": entry.recipe.version},
        "files": sizes_of(entry),
        "lowered_names": dict(entry.lowered_names),
        "resources": [each._asdict() for each in resources_of(entry)],
        "sources": sources_of(entry),
        "log": entry.log,
    }


def _print_entry(entry: Entry) -> None:
    output.table(None, facts_of(entry).items())
    output.heading("Key parts")
    output.table(
        None,
        [
            (f"  {part}" if number == 0 else "", each)
            for part, text in labelled_parts(entry)
            for number, each in enumerate(text.split("\n"))
        ],
    )
    if used := resources_of(entry):
        output.heading("Resources")
        header = ("  function", "registers", "shared memory", "stack")
        rows = [(f"  {name}", str(count), f"{shared} B", f"{stack} B") for name, count, shared, stack in used]
        output.table(header, rows, right=(1, 2, 3))
    for name, text in {**sources_of(entry), "Compile log": entry.log or "(empty)"}.items():
        output.heading(name)
        output.lines(text, indent="  ")


@click.command()
@click.argument("which", metavar="[NAME|ID]", required=False)
@click.option(
    "-n", "--count", type=click.IntRange(min=1), help=f"How many to explain [default: {_LATEST}, or 1 for a name]."
)
@remote_flag("Also compare with the entries of KERNELCACHE_REMOTE.")
@_all_option
@json_option
def why(which: str | None, count: int | None, remote: bool, with_memos: bool, as_json: bool) -> None:
    """Say why an entry was compiled: how it differs from the nearest earlier one.

    With no argument, the latest compiles.
    """
    settings, store = open_cache()
    stored = list(store.rows())
    chosen, rows = _shown(stored, with_memos), stored + Client(settings).bundle_rows()
    shared = open_remote() if remote else None
    if shared:
        rows += shared.rows()

    def read(row: IndexRow) -> Entry | None:
        with suppress(KernelCacheError, OSError):
            record = (shared if shared and row.remote else open_entries(row.bundle or None)).get(row.id)
            return record.entry if record else None
        return None

    if which is not None:
        chosen = [row for row in chosen if row.name == which] or Filter(names=(tidy(which),)).select(chosen)
        if not chosen:
            if not re.fullmatch(r"[0-9a-f]+(-[0-9a-f]+)?", tidy(which).lower()):
                raise NoSuchEntry(f"no entry is named {which!r}; `kernelcache ls` lists them")
            chosen = list(store.rows(resolve_id(which, store)))
    latest = sorted(chosen, key=lambda row: -row.created)[: count or (_LATEST if which is None else 1)]
    explanations = [explain(row, rows, read) for row in latest]
    if as_json:
        output.as_json(
            [
                row_json(each.wanted)
                | {
                    "nearest": each.nearest and row_json(each.nearest),
                    "differences": [difference._asdict() for difference in each.differences],
                }
                for each in explanations
            ]
        )
    elif explanations:
        output.lines("\n\n".join(each.with_advice() for each in explanations))
    else:
        output.note(f"No entries in {store.place}.")
