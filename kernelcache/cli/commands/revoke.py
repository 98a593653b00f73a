"""revoke."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.revocation_tables import print_chosen, print_revocations
from kernelcache.cli.options import (
    JOB,
    TEXT,
    bundle_option,
    filter_options,
    json_option,
    open_cache,
    open_entries,
    open_remotes,
)
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.revocations import LABEL_START, MAX_TEXT
from kernelcache.entries.selection import Filter
from kernelcache.errors import KernelCacheError
from kernelcache.support.units import counted, tidy
from kernelcache.workflows.sharing.revoking import Revoker
from kernelcache.workflows.sharing.what_to_revoke import Choice, Chooser

_SHOWN = 20


def _rows_anywhere(options: Mapping[str, Any]) -> list[IndexRow]:
    return [row for place in (open_entries(options["bundles"]), *open_remotes()) for row in place.rows()]


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=completion.ids)
@click.option(
    "--run",
    "runs",
    type=TEXT,
    multiple=True,
    metavar="RUN",
    shell_complete=completion.run_ids,
    help="The kernels that this run compiled. A job's name is its latest run. It may be repeated.",
)
@click.option("--job", "jobs", type=JOB, multiple=True, help="All that this job has used, or a plan has built for it.")
@partial(filter_options, rows=_rows_anywhere)
@bundle_option("The entries of this bundle, or those of them that match.")
@click.option("--reason", type=TEXT, default="", help="Why. Each miss that follows will say so.")
@click.option("--force", is_flag=True, help="Do not ask first, and take filters that match nothing here.")
@click.option("--undo", is_flag=True, help="Allow them again, wherever a copy is left. ID may be a revocation's.")
@click.option("--list", "is_listing", is_flag=True, help="List what is revoked.")
@click.option("--dry-run", is_flag=True, help="List the entries, and change nothing.")
@json_option
def revoke(
    ids: tuple[str, ...],
    runs: tuple[str, ...],
    jobs: tuple[str, ...],
    wanted: Filter,
    bundles: tuple[str, ...],
    reason: str,
    force: bool,
    undo: bool,
    is_listing: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Take bad builds back from every node.

    It acts on KERNELCACHE_REMOTE if that is set, and here. No job that starts later uses such a build, from any
    store, bundle or folder. The kernel is compiled again, and shared as usual.
    """
    if sum(map(bool, (ids, runs, jobs, bundles or wanted != Filter(), is_listing))) != 1:
        raise click.UsageError("give one of these: ids, filters, --run, --job, --bundle or --list")
    if len(reason) > MAX_TEXT:
        raise click.BadParameter(f"it has more than {MAX_TEXT} characters", param_hint="--reason")
    settings, store = open_cache()
    remotes = open_remotes()
    revoker = Revoker(settings, store, remotes)
    if revoker.has_lost_some:
        _warn(["The remote has lost revocations that this machine has seen there; `kernelcache push` restores them"])
    if is_listing:
        return print_revocations(revoker.revoked, as_json=as_json)
    chooser = Chooser(settings, store, remotes, revoker.revoked)
    if undo and len(ids) == 1 and (label := tidy(ids[0]).lower()).startswith(LABEL_START):
        choice = chooser.under_label(label)
    elif ids or runs or jobs:
        choice = chooser.with_ids(ids) if ids else chooser.built_by(runs) if runs else chooser.used_by(jobs)
    else:
        choice = chooser.in_bundles(bundles, wanted) if bundles else chooser.matching(wanted)
    if undo:
        choice = revoker.revoked_part_of(choice)
    _check_is_anything(choice, undo=undo, force=force)
    if len(choice.names) > _SHOWN and not (undo or force or dry_run) and sys.stdin.isatty():
        click.confirm(f"Revoke {counted(len(choice.names), 'entry')}, and remove them?", err=True, abort=True)
    outcome = None if dry_run else revoker.undo(choice, reason) if undo else revoker.revoke(choice, reason)
    print_chosen(choice.names, choice.copies, as_json=as_json, limit=None if dry_run else _SHOWN)
    if not as_json:
        did = ("Would allow again", "Allowed again") if undo else ("Would revoke", "Revoked")
        places = [*(remote.place for remote in remotes), store.place]
        output.line(f"{did[not dry_run]} {_amount_of(choice)} in {' and '.join(places)}.")
        if outcome and not undo:
            output.line(f"To undo that: kernelcache revoke --undo {outcome.label}")
    _warn([*choice.caveats, *(outcome.caveats if outcome else ())])
    if choice.gaps:
        raise click.ClickException("; ".join(choice.gaps))


def _check_is_anything(choice: Choice, *, undo: bool, force: bool) -> None:
    if choice.names or (choice.rule and (undo or force)):
        return
    if undo:
        raise KernelCacheError("none of that is revoked; `kernelcache revoke --list` names what is")
    raise KernelCacheError(
        "no entry matches" + ("; --force revokes what nodes or bundles may still hold" if choice.rule else "")
    )


def _amount_of(choice: Choice) -> str:
    return counted(len(choice.names), "entry") + (
        f", and any other build so far of {choice.rule}," if choice.rule else ""
    )


def _warn(caveats: Sequence[str]) -> None:
    for caveat in caveats:
        output.line(f"{caveat}.", err=True)
