"""revoke."""

import time
from collections.abc import Collection, Sequence

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import MAX_NAME
from kernelcache.cli.formatting.tables import shortened
from kernelcache.cli.options import TEXT, bundle_option, filter_options, json_option, open_cache
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.revocations import LABEL_START, MAX_TEXT, Revoked
from kernelcache.entries.selection import Filter, short_ids
from kernelcache.errors import KernelCacheError
from kernelcache.events.outcomes import MISS
from kernelcache.events.report import ENDED, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.support.units import counted, format_age, tidy
from kernelcache.workflows.explaining.stored import readable_bundles
from kernelcache.workflows.sharing.finding_runs import report_with_id
from kernelcache.workflows.sharing.revoking import Outcome, Revoker
from kernelcache.workflows.sharing.shared_runs import SharedRuns
from kernelcache.workflows.sharing.transfer import RemoteEntries

_SHOWN = 20


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=completion.ids)
@click.option(
    "--run",
    "runs",
    type=TEXT,
    multiple=True,
    metavar="RUN",
    shell_complete=completion.run_ids,
    help="The kernels that this run compiled. It may be repeated.",
)
@filter_options
@bundle_option("Look for the entries in this bundle too.")
@click.option("--reason", type=TEXT, default="", help="Why. Each miss that follows will say so.")
@click.option("--undo", is_flag=True, help="Allow them again, wherever a copy is left. ID may be a revocation's.")
@click.option("--list", "is_listing", is_flag=True, help="List what is revoked.")
@click.option("--dry-run", is_flag=True, help="List the entries, and change nothing.")
@json_option
def revoke(
    ids: tuple[str, ...],
    runs: tuple[str, ...],
    wanted: Filter,
    bundles: tuple[str, ...],
    reason: str,
    undo: bool,
    is_listing: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Take bad builds back from every node.

    It acts on KERNELCACHE_REMOTE, if that is set, and here. No job that starts later uses such a build, from any
    store, bundle or folder. The kernel is compiled again, and shared as usual.
    """
    if sum(map(bool, (ids, runs, wanted != Filter(), is_listing))) != 1:
        raise click.UsageError("give one of these: ids, filters, --run or --list")
    if len(reason) > MAX_TEXT:
        raise click.BadParameter(f"it has more than {MAX_TEXT} characters", param_hint="--reason")
    settings, store = open_cache()
    addresses = {str(address): address for address in (store.folder.network, settings.remote) if address}
    remotes = [RemoteEntries(address, settings, output.progress) for address in addresses.values()]
    bundles += tuple(bundle.place for bundle in readable_bundles(settings.bundles))
    revoker = Revoker(settings, store, remotes, BundleSet(bundles))
    if is_listing:
        return _print_list(revoker.revoked, as_json)
    shared = [SharedRuns(remote.client) for remote in remotes]
    reports = [report_with_id(run, [RunLog(store.folder), *shared]) for run in runs]
    names = {event.id: event.name for report in reports for event in report.with_outcome(MISS) if event.id}
    label = typed if undo and len(ids) == 1 and (typed := tidy(ids[0]).lower()).startswith(LABEL_START) else ""
    if label:
        chosen = revoker.ids_under(label)
    elif wanted == Filter():
        chosen = list(dict.fromkeys([*map(revoker.resolve, ids), *names]))
    else:
        chosen = list(dict.fromkeys(row.id for row in revoker.matching(wanted)))
    if undo and not (chosen := [entry_id for entry_id in chosen if revoker.revoked.standing(entry_id)]):
        raise KernelCacheError("none of that is revoked; `kernelcache revoke --list` names what is")
    if not chosen:
        raise KernelCacheError("that run compiled nothing" if runs else "no entry matches")
    copies, outcome = revoker.copies_of(chosen), Outcome("", [])
    if undo and not dry_run:
        revoker.undo(chosen, reason, label)
    elif not dry_run:
        outcome = revoker.revoke(chosen, copies, reason)
    _print_entries(chosen, copies, names, as_json=as_json, limit=None if dry_run else _SHOWN)
    if not as_json:
        did = ("Would allow again", "Allowed again") if undo else ("Would revoke", "Revoked")
        places = " and ".join([*(remote.place for remote in remotes), store.place])
        output.line(f"{did[not dry_run]} {counted(len(chosen), 'entry')} in {places}.")
        if outcome.label:
            output.line(f"To undo that: kernelcache revoke --undo {outcome.label}")
    for fault in outcome.faults:
        output.line(f"No job will use them, but their copies stay until they are compiled again: {fault}.", err=True)
    if gaps := [gap for report in reports if (gap := _gap_in(report))]:
        raise click.ClickException("; ".join(gaps))


def _gap_in(report: RunReport) -> str:
    """Says why a run may have compiled more than its report names, or returns ""."""
    if left_out := report.totals.misses - sum(event.times for event in report.with_outcome(MISS)):
        return f"run {report.id[:8]} compiled {left_out:,} more than its report names; revoke those by a filter"
    if report.state != ENDED:
        return f"run {report.id[:8]} is {report.state}, and may have compiled more since its last report"
    return ""


def _print_entries(
    ids: Sequence[str], copies: Collection[IndexRow], names: dict[str, str], *, as_json: bool, limit: int | None
) -> None:
    rows = {row.id: with_masked_names(row) for row in copies}
    facts = [
        {"id": each, "name": names.get(each, ""), "origin": "", "target": ""}
        | ({"name": row.name, "origin": row.origin, "target": row.target} if (row := rows.get(each)) else {})
        for each in ids
    ]
    if as_json:
        return output.as_json(facts)
    short = short_ids(list(ids))
    lines = [(short[each["id"]], shortened(each["name"], MAX_NAME), each["origin"], each["target"]) for each in facts]
    output.table(("ID", "NAME", "ORIGIN", "TARGET"), [[text or "-" for text in line] for line in lines[:limit]])
    if limit is not None and len(lines) > limit:
        output.line(f"... and {len(lines) - limit:,} more, which `kernelcache revoke --list` has")


def _print_list(revoked: Revoked, as_json: bool) -> None:
    latest = sorted(((each, revoked.standing(each)[0]) for each in revoked.ids()), key=lambda pair: -pair[1].time)
    if as_json:
        return output.as_json(
            [
                {"id": entry_id, "revocation": each.label, "time": each.time, "by": each.by, "reason": each.reason}
                for entry_id, each in latest
            ]
        )
    if not latest:
        return output.note("Nothing is revoked.")
    short, now = short_ids([entry_id for entry_id, _ in latest]), time.time()
    rows = [
        (short[entry_id], each.label, format_age(now - each.time), each.by, each.reason or "-")
        for entry_id, each in latest
    ]
    output.table(("ID", "REVOCATION", "MADE", "BY", "REASON"), rows)
