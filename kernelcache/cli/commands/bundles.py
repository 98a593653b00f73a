"""export and import."""

import os
from collections.abc import Iterator

import click

from kernelcache.cache.cache import cache_with, revoked_for
from kernelcache.cli.commands.sharing import report_copies
from kernelcache.cli.formatting import output
from kernelcache.cli.options import FILE, bundle_option, filter_options, network_folder, note_if_on_network, open_cache
from kernelcache.entries.record import Record
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.selection import Filter
from kernelcache.errors import DamagedRecord
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle import Bundle, write_bundle
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.store import Store
from kernelcache.storage.upkeep import import_bundles
from kernelcache.support.units import counted
from kernelcache.workflows.sharing.needs import selected, with_needs


@click.command()
@click.argument("path", metavar="FILE", type=FILE)
@bundle_option("Take the entries from this bundle instead of the store, to merge several.")
@filter_options
def export(path: str, bundles: tuple[str, ...], wanted: Filter) -> None:
    """Write entries to a bundle, or merge bundles."""
    settings, store = open_cache()
    if not bundles:
        note_if_on_network()
    elif len(bundles) == 1 and wanted == Filter() and _are_two_files(bundles[0], path):
        # What `export --bundle *.kcb` comes to, with two bundles.
        raise click.UsageError(f"{path} would be replaced by a copy of {bundles[0]}; to merge, give each its --bundle")
    # Signatures are checked, since what is written gets this machine's.
    known = revoked_as_for_a_job(settings)
    source = BundleSet(bundles, settings.signing_key, known.of) if bundles else store
    rows = {row.id: row for row in source.rows()}
    matching = selected(wanted, rows.values())
    chosen = [row for row in matching if not known.of(row)]
    if left_out := len(matching) - len(chosen):
        output.line(f"Left out {counted(left_out, 'revoked entry')}.", err=True)
    if not chosen:
        raise click.ClickException(f"there are no {'' if wanted == Filter() else 'matching '}entries to export")
    ids, warning = with_needs(chosen, source)
    ids = [entry_id for entry_id in ids if not (entry_id in rows and known.of(rows[entry_id]))]
    if isinstance(source, BundleSet):
        records = source.records(rows[entry_id] for entry_id in output.progress(ids, "Merging"))
    else:
        records = _records(source, ids)
    count = write_bundle(path, records, settings.signing_key)
    if warning:
        output.line(warning, err=True)
    output.line(f"Wrote {counted(count, 'entry')} to {path}.")


def revoked_as_for_a_job(settings: Settings) -> Revoked:
    """Returns what a job would take for revoked. Bundles need no remote, so one that is down is a warning."""
    return revoked_for(cache_with(settings._replace(disable=False))) or Revoked([], [], None)


def _are_two_files(first: str, second: str) -> bool:
    return os.path.isfile(first) and os.path.isfile(second) and not os.path.samefile(first, second)


def _records(store: Store, ids: list[str]) -> Iterator[Record]:
    for entry_id in output.progress(ids, "Exporting"):
        try:
            if record := store.get(entry_id):
                yield record
        except DamagedRecord as damage:
            raise click.ClickException(
                f"entry {entry_id[:8]} is damaged: {damage}; run `kernelcache verify --fix`"
            ) from None


@click.command("import")
@click.argument("paths", metavar="FILE...", type=FILE, nargs=-1, required=True)
def import_(paths: tuple[str, ...]) -> None:
    """Copy bundles' entries into the store.

    If any is damaged or refused, none is copied.
    """
    settings, store = open_cache()
    bundles = [Bundle(path, settings.signing_key) for path in paths]
    known = revoked_as_for_a_job(settings)
    added, present, left_out = import_bundles(bundles, store, settings.max_size, known, output.progress)
    revoked = f", {left_out:,} left out as revoked" if left_out else ""
    output.line(f"Imported {counted(added, 'entry')}; {present:,} already there{revoked}.")
    if network := network_folder():
        ids = list(dict.fromkeys(row.id for bundle in bundles for row in bundle.rows() if not known.of(row)))
        report_copies(network.push(store, ids), lambda amount: f"Copied {amount} to {network.place}")
