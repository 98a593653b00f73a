"""verify."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import click

from kernelcache.cli.commands.bundles import revoked_as_for_a_job
from kernelcache.cli.commands.upkeep import note_pinned, remove
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import row_json
from kernelcache.cli.options import bundle_option, json_option, open_cache, open_remote, remote_option
from kernelcache.entries.entry import KERNEL, TUNING, Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import Key
from kernelcache.entries.run_entries import PIN_PREFIX
from kernelcache.entries.signing import Keys
from kernelcache.errors import CompileError, DamagedRecord, UnreadableRecord
from kernelcache.settings.settings import Settings
from kernelcache.storage import upkeep
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local import revoked as revoked_files
from kernelcache.storage.local.connection import DamagedStore
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import revocation_log
from kernelcache.support.locks import Lock
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming.rebuild import CannotRebuild, compiles_to_the_same_bytes
from kernelcache.workflows.sharing.pinning import PinPlace
from kernelcache.workflows.sharing.remote_check import check_remote
from kernelcache.workflows.sharing.transfer import RemoteEntries


class _Findings:
    """What has been found so far."""

    def __init__(self) -> None:
        self.checked = self.leftovers = 0
        self.damaged: list[tuple[IndexRow, str]] = []
        self.not_rebuilt: Counter[str] = Counter()
        self.database: str | None = None
        # Why each damaged pin cannot be read. --fix leaves these, or `prune` would take what they hold.
        self.pins: list[str] = []
        # --fix leaves these entries too, since it may be this machine that lacks a key.
        self.refused: set[str] = set()
        # What is wrong with the lists of revocations.
        self.revocations: list[str] = []


@click.command()
@click.option("--fix", is_flag=True, help="Remove what is damaged or left over. Jobs compile it again.")
@click.option("--recompile", is_flag=True, help="Also build each entry from its recipe and compare the bytes.")
@bundle_option("Check this bundle instead of the store.")
@remote_option("Download and check a remote, signatures too")
@json_option
def verify(fix: bool, recompile: bool, bundles: tuple[str, ...], remote: str | None, as_json: bool) -> None:
    """Check every entry.

    Exits with 1 if it found damage, even if --fix removed it.
    """
    if fix and bundles:
        raise click.UsageError("a bundle is never changed, so --fix does not go with --bundle; make it again")
    if bundles and remote is not None:
        raise click.UsageError("choose one of --bundle and --remote")
    settings, store = open_cache()
    shared = None if remote is None else open_remote(remote)
    source = shared or (BundleSet(bundles, settings.signing_key) if bundles else store)
    found = _Findings()
    compare = _comparer(source, store, found) if recompile else lambda _: ""
    try:
        if isinstance(source, RemoteEntries):
            _check_remote(source, settings.signing_key, store, compare, found, fix=fix)
        else:
            _check_here(source, store, compare, found)
            _check_revocations(source, settings, found)
        if not bundles:
            _finish(shared, store, settings, found, fix=fix)
    except DamagedStore as damage:
        found.database = str(damage)
        if fix:
            store.discard(damage)
    if as_json:
        problems = [row_json(row) | {"problem": text, "bundle": row.bundle or None} for row, text in found.damaged]
        output.as_json(
            {"checked": found.checked, "damaged": problems, "database": found.database, "pins": found.pins}
            | {"revocations": found.revocations}
            | {"leftovers": found.leftovers, "not_rebuilt": found.not_rebuilt, "fixed": fix}
        )
    elif source is store and not store.exists():
        output.line(f"There is no cache in {store.folder.path}.")
    elif found.database:
        output.line(f"{found.database}. {'It has been removed.' if fix else 'Run `kernelcache verify --fix`.'}")
    else:
        _print_findings(found, _next_step(fix, source))
    sys.exit(1 if found.damaged or found.database or found.pins or found.revocations else 0)


def _comparer(source: Store | BundleSet | RemoteEntries, store: Store, found: _Findings) -> Callable[[Entry], str]:
    """Makes a function that builds an entry again, one at a time, and says what is wrong with it, or ""."""
    turn = Lock()

    def find_pack(key: Key) -> Entry | None:
        # A damaged pack is reported as that, and not as damage to each kernel that needs it.
        with suppress(DamagedRecord):
            if record := source.get(key.id):
                return record.entry
        return None

    def compare(entry: Entry) -> str:
        with turn:
            try:
                if entry.role in (KERNEL, TUNING) and not compiles_to_the_same_bytes(entry, store.folder, find_pack):
                    return "its recipe compiles to other bytes"
            except CompileError as error:
                return str(error)
            except CannotRebuild as reason:
                found.not_rebuilt[str(reason)] += 1
        return ""

    return compare


def _check_here(source: Store | BundleSet, store: Store, compare: Callable[[Entry], str], found: _Findings) -> None:
    bundles = source.bundles if isinstance(source, BundleSet) else {}
    if source is store:
        store.check()
        rows = [row for row in store.rows() if not row.id.startswith(PIN_PREFIX)]
    else:
        # An entry that several hold is checked in each.
        rows = [row for bundle in bundles.values() for row in bundle.rows()]
    found.checked = len(rows)
    for row in output.progress(rows, "Verifying"):
        try:
            entry = upkeep.verified(bundles.get(row.bundle, store), row)
            if entry and (problem := compare(entry)):
                found.damaged.append((row, problem))
        except UnreadableRecord as shortage:
            raise _not_checked(f"entry {row.id[:8]}", shortage) from None
        except DamagedRecord as damage:
            found.damaged.append((row, str(damage)))


def _check_revocations(source: Store | BundleSet, settings: Settings, found: _Findings) -> None:
    if isinstance(source, Store):
        found.revocations = [
            f"The list of revocations {path} is damaged. Remove it. If this is a service's folder, "
            "`kernelcache push` from a node that has seen the list restores it; otherwise revoke again."
            for path in revoked_files.damaged_lists(source.folder)
        ]
    else:
        known = revoked_as_for_a_job(settings)
        rows = (row for bundle in source.bundles.values() for row in bundle.rows())
        found.damaged += [(row, revocation.told()) for row in rows if (revocation := known.of(row))]


def _check_remote(
    shared: RemoteEntries,
    keys: Keys | None,
    store: Store,
    compare: Callable[[Entry], str],
    found: _Findings,
    *,
    fix: bool,
) -> None:
    shared.check_exists()
    if fix:
        shared.check_writable()
    try:
        found.checked, found.damaged, found.refused = check_remote(
            shared, keys, store.folder.scratch, compare, output.progress
        )
    except UnreadableRecord as shortage:
        raise _not_checked("an entry", shortage) from None
    if not revocation_log.read_thoroughly(shared.client)[1]:
        if fix:
            revocation_log.add(shared.client, [])
        outcome = "It has been written anew" if fix else "`kernelcache verify --fix --remote` mends it"
        found.revocations.append(f"The list of revocations in {shared.place} is damaged, or lacks some. {outcome}.")


def _finish(shared: RemoteEntries | None, store: Store, settings: Settings, found: _Findings, *, fix: bool) -> None:
    """Checks the pins, and removes or counts what is damaged or left over."""
    place = PinPlace(shared, store, settings)
    pins = place.pins.all()
    found.pins = [str(fault) for pin in pins if (fault := pin.fault(place.place))]
    if fix:
        remove(place.entries, ids := [row.id for row, _ in found.damaged if row.id not in found.refused], "verify")
        note_pinned(pins, ids)
    if shared is None:
        found.leftovers = upkeep.sweep(store) if fix else store.sweep(delete=False)
    elif fix:
        shared.sweep()


def _not_checked(what: str, shortage: UnreadableRecord) -> click.ClickException:
    return click.ClickException(f"{what} was not checked, and nothing was removed: {shortage}")


def _next_step(fixed: bool, source: Store | BundleSet | RemoteEntries) -> str:
    if isinstance(source, BundleSet):
        return "Copy or make the bundle again."
    options = "--fix" if isinstance(source, Store) else "--fix --remote"
    return "All removed." if fixed else f"`kernelcache verify {options}` removes them."


def _print_findings(found: _Findings, next_step: str) -> None:
    output.table(None, [(row.id[:8], row.name or "-", problem, row.bundle) for row, problem in found.damaged])
    for reason, count in found.not_rebuilt.items():
        output.line(f"Not compared ({count:,}): {reason}.")
    damaged, leftovers = len(found.damaged), found.leftovers
    summary = f"Checked {counted(found.checked, 'entry')}: {damaged:,} damaged, {counted(leftovers, 'leftover')}."
    output.line(f"{summary} {next_step}" if damaged - len(found.refused) or leftovers else summary)
    if found.refused:
        output.line(
            f"But those that only lack a trusted signature ({len(found.refused):,}) stay, as it may be this machine "
            "that lacks a key. A signer's `kernelcache push --repair` replaces them."
        )
    output.lines("\n".join(found.revocations))
    for fault in found.pins:
        output.line(f"Nothing is pruned, as {fault}.")
