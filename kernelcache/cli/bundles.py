"""prewarm, export and import."""

import sys
from collections.abc import Iterator

import click

from kernelcache.cache.client import Client
from kernelcache.cli import output
from kernelcache.cli.options import FILE, bundle_option, filter_options, network_folder, note_if_on_network, open_cache
from kernelcache.cli.sharing import report_copies
from kernelcache.entries.record import Record
from kernelcache.entries.selection import Filter
from kernelcache.errors import DamagedRecord, PrewarmError
from kernelcache.storage.bundle import Bundle, write_bundle
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.store import Store
from kernelcache.storage.upkeep import import_bundles
from kernelcache.support.units import counted
from kernelcache.workflows.needs import selected, with_needs
from kernelcache.workflows.prewarm import run_prewarm


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--target", "targets", multiple=True, required=True, help="Such as sm_80,sm_90 or '8.0;9.0a'.")
@click.option("-o", "--output", "path", type=FILE, help="Also write them to this bundle.")
@click.option(
    "--from",
    "from_bundles",
    type=FILE,
    multiple=True,
    help="Rebuild this recording, instead of running a command. It may be repeated.",
)
@click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Rebuild the Triton kernels of this module or package. It is imported, which runs its code.",
)
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Compiles at a time [default: all cores].")
@click.option("--require-warm", is_flag=True, help="Exit with 1 if anything was left out.")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
def prewarm(
    targets: tuple[str, ...],
    path: str | None,
    from_bundles: tuple[str, ...],
    imports: tuple[str, ...],
    jobs: int | None,
    require_warm: bool,
    command: tuple[str, ...],
) -> None:
    """Build a job's kernels for GPUs that need not be there.

    It builds every kernel that a command uses, or that a recording holds, for each target.
    """
    client = Client(open_cache().settings)
    try:
        report = run_prewarm(
            targets,
            command,
            from_bundles,
            imports,
            path,
            jobs,
            client,
            lambda builds, total: output.progress(builds, "Building", total),
        )
    except PrewarmError as error:
        output.lines(str(error), err=True)
        sys.exit(1)
    output.lines(str(report))
    if require_warm and report.left_out:
        output.line(f"--require-warm fails: {len(report.left_out):,} left out.", err=True)
        sys.exit(1)


@click.command()
@click.argument("path", metavar="FILE", type=FILE)
@bundle_option("Take the entries from this bundle instead of the store, to merge several.")
@filter_options
def export(path: str, bundles: tuple[str, ...], wanted: Filter) -> None:
    """Write entries to a bundle, or merge bundles."""
    settings, store = open_cache()
    if not bundles:
        note_if_on_network()
    # Signatures are checked, since what is written gets this machine's.
    source = BundleSet(bundles, settings.signing_key) if bundles else store
    rows = {row.id: row for row in source.rows()}
    if not (chosen := selected(wanted, rows.values())):
        raise click.ClickException(f"there are no {'' if wanted == Filter() else 'matching '}entries to export")
    ids, warning = with_needs(chosen, source)
    if isinstance(source, BundleSet):
        records = source.records(rows[entry_id] for entry_id in output.progress(ids, "Merging"))
    else:
        records = _records(source, ids)
    count = write_bundle(path, records, settings.signing_key)
    if warning:
        output.line(warning, err=True)
    output.line(f"Wrote {counted(count, 'entry')} to {path}.")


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
    added, present = import_bundles(bundles, store, settings.max_size, output.progress)
    output.line(f"Imported {counted(added, 'entry')}; {present:,} already there.")
    if network := network_folder():
        ids = list(dict.fromkeys(entry_id for bundle in bundles for entry_id in bundle.ids()))
        report_copies(network.push(store, ids), lambda amount: f"Copied {amount} to {network.place}")
