"""show."""

import sys
from pathlib import Path
from typing import Any

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.options import bundle_option, json_option, open_entries, open_remote, remote_flag, revoked_builds
from kernelcache.entries.entry import BINARY, KERNEL, Entry, as_stream, contents_of
from kernelcache.entries.selection import NoSuchEntry, resolve_id, short_ids, shown
from kernelcache.errors import ArgumentError, DamagedRecord
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.store import Store
from kernelcache.support.units import format_size, tidy
from kernelcache.workflows.explaining.describe import describe, resources_of, sizes_of
from kernelcache.workflows.queries import named
from kernelcache.workflows.sharing.transfer import RemoteEntries

_OTHERS_NAMED = 7
_SETTINGS_SHOWN = 10


@click.command()
@click.argument("which", metavar="ID", shell_complete=completion.ids_and_names)
@click.option(
    "-o",
    "--output",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the binary to this file, or with - to stdout.",
)
@bundle_option("Look in this bundle instead of the store.")
@remote_flag("Look in KERNELCACHE_REMOTE instead of the store.")
@json_option
def show(which: str, path: Path | None, bundles: tuple[str, ...], remote: bool, as_json: bool) -> None:
    """Show one entry's key, source, log and resources.

    A name may stand for the ID. Of several entries with that name, it shows the latest.
    """
    if bundles and remote:
        raise click.UsageError("choose one of --bundle and --remote")
    store = open_remote() if remote else open_entries(bundles)
    if isinstance(store, RemoteEntries):
        store.check_exists()
    entry_id, *others = _ids_for(which, store)
    if others:
        short = short_ids(store.ids())
        listed = ", ".join(short.get(each, each) for each in (entry_id, *others[:_OTHERS_NAMED]))
        several = f"{len(others) + 1:,} entries are named {tidy(which)}, the latest first: {listed}"
        several += ", ..." if len(others) > _OTHERS_NAMED else ""
        if path is not None:
            raise ArgumentError(f"{several}; give the id of the one to write")
        output.line(several, err=True)
    try:
        record = store.get(entry_id)
    except DamagedRecord as damage:
        advice = "" if bundles else f"; run `kernelcache verify --fix{' --remote' if remote else ''}`"
        raise click.ClickException(f"entry {entry_id[:8]} is damaged: {damage}{advice}") from None
    if record is None:
        raise NoSuchEntry(f"entry {entry_id[:8]} has just been removed{', or is damaged' if remote else ''}")
    entry = record.entry
    revocation = revoked_builds(store).of(entry)
    if revocation and not as_json:
        output.line(f"No job uses this build. It was {revocation.told()}", err=True)
    if path == Path("-"):
        as_stream(contents_of(entry)[BINARY]).write_to(sys.stdout.buffer)
        return
    if path is not None:
        entry.write_to(path)
    if as_json:
        output.as_json(_entry_json(entry) | {"revoked": revocation and revocation.told()})
    elif path is not None:
        output.note(f"Wrote {format_size(sizes_of(entry)[BINARY])} to {path}.")
    else:
        _print_entry(entry)


def _ids_for(which: str, store: Store | BundleSet | RemoteEntries) -> list[str]:
    """Returns the id that was given, or those of the entries with this name, the latest first."""
    try:
        by_id = [resolve_id(which, store)]
    except (ArgumentError, NoSuchEntry) as error:
        if ids := _named(which, store):
            return ids
        raise type(error)(str(error).replace("; `", ", and no entry has that name; `")) from None
    # A short word such as `add` may also be the start of an id.
    return by_id if len(which) >= 8 else _named(which, store) or by_id


def _named(name: str, store: Store | BundleSet | RemoteEntries) -> list[str]:
    rows = named(name, shown(store.rows()))
    return [row.id for row in sorted(rows, key=lambda row: (row.role != KERNEL, -row.created))]


def _entry_json(entry: Entry) -> dict[str, Any]:
    texts = describe(entry)
    return {
        "id": entry.id,
        "name": texts.name,
        "target": entry.target,
        "toolchain": texts.toolchain,
        "created": entry.created,
        "compile_seconds": entry.compile_seconds,
        "origin": entry.origin,
        "role": entry.role,
        "details": texts.details,
        "parts": texts.parts,
        "labels": texts.labels,
        "recipe": entry.recipe and {"kind": entry.recipe.kind, "version": entry.recipe.version},
        "files": sizes_of(entry),
        "lowered_names": dict(entry.lowered_names),
        "resources": [each._asdict() for each in resources_of(entry)],
        "sources": texts.sources,
        "log": texts.log,
    }


def _print_entry(entry: Entry) -> None:
    texts = describe(entry)
    output.table(None, texts.facts.items())
    output.heading("Key parts")
    output.table(
        None,
        [
            (f"  {part}" if number == 0 else "", each)
            for part, text in texts.labelled_parts
            for number, each in enumerate(_lines_of(part, text, entry))
        ],
    )
    if used := resources_of(entry):
        output.heading("Resources")
        header = ("  function", "registers", "shared memory", "stack")
        rows = [(f"  {name}", str(count), f"{shared} B", f"{stack} B") for name, count, shared, stack in used]
        output.table(header, rows, right=(1, 2, 3))
    for name, text in {**texts.sources, "Compile log": texts.log or "(empty)"}.items():
        output.heading(name)
        output.lines(text, indent="  ")


def _lines_of(part: str, text: str, entry: Entry) -> list[str]:
    lines = text.split("\n")
    # Inductor lists every one of its hundreds of options.
    if entry.origin == "inductor" and part in ("config", "settings") and len(lines) > _SETTINGS_SHOWN:
        return [*lines[:_SETTINGS_SHOWN], f"... and {len(lines) - _SETTINGS_SHOWN:,} more, which --json has"]
    return lines
