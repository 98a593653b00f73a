"""show."""

import sys
from pathlib import Path
from typing import Any

import click

from kernelcache.cli import output
from kernelcache.cli.options import (
    bundle_option,
    json_option,
    open_entries,
)
from kernelcache.entries.entry import BINARY, Entry, as_stream, contents_of
from kernelcache.entries.selection import NoSuchEntry, resolve_id
from kernelcache.errors import DamagedRecord
from kernelcache.support.units import format_size
from kernelcache.workflows.describe import facts_of, labelled_parts, resources_of, sizes_of, sources_of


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
