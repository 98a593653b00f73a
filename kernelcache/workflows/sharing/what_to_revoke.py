"""Finds the builds that a user means to revoke: by id, filter, run, job or bundle."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import ID
from kernelcache.entries.revocations import Rule
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter, NoSuchEntry, resolve_id
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.events.outcomes import MISS
from kernelcache.events.report import ENDED, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.store import Store
from kernelcache.storage.store_as_remote import StoreAsRemote
from kernelcache.support.units import tidy
from kernelcache.workflows.explaining.stored import readable_bundles
from kernelcache.workflows.sharing.finding_runs import run_called
from kernelcache.workflows.sharing.shared_runs import SharedRuns
from kernelcache.workflows.sharing.transfer import RemoteEntries
from kernelcache.workflows.sharing.usage import Usage


class Choice(NamedTuple):
    """What is to be revoked, or allowed again."""

    # By id. A name is "" where it is not known.
    names: Mapping[str, str]
    # Those that the store, the bundles and the remotes have.
    copies: Sequence[IndexRow]
    # For the builds that only nodes or other bundles hold.
    rule: Rule | None = None
    # The one revocation that is to be undone, or "".
    label: str = ""
    caveats: Sequence[str] = ()
    # Why it may be less than was asked for.
    gaps: Sequence[str] = ()


class _Ids:
    """Some ids, as a Listing."""

    place = ""

    def __init__(self, entry_ids: Iterable[str]) -> None:
        self._all = set(entry_ids)

    def ids(self, prefix: str = "") -> list[str]:
        return [each for each in self._all if each.startswith(prefix)]


class Chooser:
    """Looks in the store, the bundles of the settings, and the remotes. Faults raise."""

    def __init__(self, settings: Settings, store: Store, remotes: Sequence[RemoteEntries], revoked: Revoked) -> None:
        self._settings, self._store, self._remotes, self._revoked = settings, store, remotes, revoked
        self._log = RunLog(store.folder)

    def with_ids(self, texts: Iterable[str]) -> Choice:
        """Chooses by id. A whole id need not be known here, as its entry may be only in nodes' stores."""
        return self._with_copies({self._resolved(text): "" for text in texts})

    def matching(self, wanted: Filter) -> Choice:
        """Chooses by filters."""
        here = wanted.select(row for row in (*self._store.rows(), *self._bundles.rows()) if not is_run_data(row.id))
        there = [row for remote in self._remotes for row in remote.select(wanted)]
        choice = self._with_copies({row.id: "" for row in (*here, *there)})
        if wanted.older_than is None and wanted.newer_than is None:
            return choice._replace(rule=Rule(wanted.names, wanted.targets, wanted.toolchains, wanted.origins))
        return choice._replace(caveats=["A filter by age reaches only the entries that are listed here"])

    def in_bundles(self, paths: Iterable[str], wanted: Filter) -> Choice:
        """Chooses the entries of some bundles that match."""
        rows = wanted.select(row for bundle in BundleSet(paths).bundles.values() for row in bundle.rows())
        choice = self._with_copies({row.id: "" for row in rows})
        return choice._replace(copies=[*rows, *choice.copies])

    def built_by(self, runs: Iterable[str]) -> Choice:
        """Chooses the kernels that some runs have compiled."""
        reports = [*map(self._report_of, runs)]
        names = {event.id: event.name for report in reports for event in report.with_outcome(MISS) if event.id}
        if not names:
            raise KernelCacheError("that run compiled nothing")
        return self._with_copies(names)._replace(gaps=[*filter(None, map(_gap_in, reports))])

    def used_by(self, jobs: Iterable[str]) -> Choice:
        """Chooses all that some jobs have used."""
        client = self._remotes[-1].client if self._remotes else StoreAsRemote(self._store, self._settings.max_size)
        usages = [*map(Usage(client, self._log).of_job, jobs)]
        choice = self._with_copies({entry_id: "" for usage in usages for entry_id in sorted(usage.ids)})
        return choice._replace(gaps=[f"the job may have used more: {usage.gap}" for usage in usages if usage.gap])

    def under_label(self, label: str) -> Choice:
        """Chooses what one revocation still revokes."""
        revoked = self._revoked
        ids = [
            entry_id for entry_id in revoked.ids() if any(each.label == label for each in revoked.standing(entry_id))
        ]
        rule = next((each.rule for each in revoked.rules() if each.label == label), None)
        return self._with_copies(dict.fromkeys(ids, ""))._replace(rule=rule, label=label)

    @cached_property
    def _bundles(self) -> BundleSet:
        return BundleSet(bundle.place for bundle in readable_bundles(self._settings.bundles))

    def _with_copies(self, names: Mapping[str, str]) -> Choice:
        places: list[Store | Bundle] = [self._store, *self._bundles.bundles.values()]
        here = [row for place in places for entry_id in names for row in place.rows(entry_id)]
        return Choice(names, [*here, *(row for remote in self._remotes for row in remote.rows_of(names))])

    def _resolved(self, text: str) -> str:
        if not ID.fullmatch(entry_id := tidy(text).lower()):
            try:
                entry_id = resolve_id(text, self._store, self._bundles, *self._remotes)
            except NoSuchEntry:
                # It may have been removed already.
                used = (each for remote in self._remotes for each in remote.ids_in_lists())
                entry_id = resolve_id(text, _Ids([*self._revoked.ids(), *used]))
        if is_run_data(entry_id):
            raise ArgumentError(f"{entry_id[:8]} is no build, but a report, a list or a pin")
        return entry_id

    def _report_of(self, which: str) -> RunReport:
        if not which:
            raise ArgumentError("a run's id is empty; `kernelcache runs` lists them")
        sources: list[RunLog | SharedRuns] = [*(SharedRuns(remote.client) for remote in self._remotes), self._log]
        for source in sources:
            if summary := run_called(which, source):
                if report := source.whole(summary):
                    return report
                raise KernelCacheError(f"the report of run {summary.id[:8]} is damaged, or has just been removed")
        raise KernelCacheError(f"no run has the id or job {which!r}; `kernelcache runs --remote` lists them")


def _gap_in(report: RunReport) -> str:
    """Says why a run may have compiled more than its report names, or returns ""."""
    if left_out := report.totals.misses - sum(event.times for event in report.with_outcome(MISS)):
        return f"run {report.id[:8]} compiled {left_out:,} more than its report names; use --job or a filter"
    if report.state != ENDED:
        return f"run {report.id[:8]} is {report.state}, and may have compiled more since its last report"
    return ""
