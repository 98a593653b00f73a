"""History: what one job used in its earlier runs. A miss is compared with that, and never with another job's kernel."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from kernelcache.entries.entry import Entry
from kernelcache.entries.explain import Removal
from kernelcache.entries.index_row import IndexRow, decode_index, encode_index
from kernelcache.errors import KernelCacheError
from kernelcache.events import miss_causes
from kernelcache.events.outcomes import HIT, MISS
from kernelcache.events.report import RUNNING, ReportedEvent, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import Folder
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import removal_log
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.job_lists import JobList
from kernelcache.support.threads import side_by_side
from kernelcache.workflows.launches import is_same_job, launches_of
from kernelcache.workflows.sharing.shared_runs import SharedRuns

T = TypeVar("T")
# An origin and a name.
Name = tuple[str, str]

# How many launches are looked at, how many nodes' reports are read of the latest and of each other one, and among how
# many of a remote's latest runs they are looked for.
_LAUNCHES, _NODES_OF_THE_LATEST, _NODES, _LISTED_RUNS = 8, 16, 2, (32, 256)
# How many headers are read from a remote, in all.
_MAX_HEADERS = 500
# The longest that one step waits for a remote, in timeouts.
_TIMEOUTS = 2


class Usage(NamedTuple):
    """The entries that one earlier launch used, on all of its nodes."""

    time: float
    ids: Collection[str]
    # A job's list has only ids, and so has none.
    reports: Sequence[RunReport] = ()


class History:
    """Reads a job's past from the reports of this folder and of the remotes, or where there are none, from its lists.

    It reads each thing once, and only when it is needed. No method raises for a fault of a store or a remote.
    """

    def __init__(
        self, run: RunReport, folder: Folder | None, breakers: Sequence[CircuitBreaker], lists: Sequence[JobList] | None
    ) -> None:
        """`lists` are the job's as they were when `run` started, or None if they were not read."""
        self._run, self._folder, self._breakers, self._lists = run, folder, breakers, lists
        self.stores: list[Store] = []
        self.bundles: list[Bundle] = []
        # Whether a remote has failed to answer, so that the job may have a past that is not known.
        self.is_partial = False
        self._headers: dict[str, Entry | None] = {}
        self._rows: dict[str, IndexRow] = {}
        self._was_shared: dict[str, bool] = {}

    @property
    def has_remote(self) -> bool:
        """Whether the job has a remote."""
        return bool(self._breakers)

    def usages(self, own_misses: Collection[str], used_now: Collection[str]) -> list[Usage]:
        """Lists the earlier launches' usages, the latest first, and fetches the headers of what the job has dropped."""
        if self._runs:
            usages = [usage for reports in self._launches if (usage := self._usage_in(reports, own_misses)).ids]
        else:
            # As after `push --job`, or for nodes that may write no report.
            usages = sorted(
                (usage for each in self._lists or () for usage in _usages_in(each)), key=lambda it: -it.time
            )
        self.fetch(entry_id for usage in usages[:1] for entry_id in usage.ids if entry_id not in used_now)
        return usages

    def fetch(self, entry_ids: Iterable[str]) -> None:
        """Reads from the remotes, side by side, the headers of those of these entries that this node lacks."""
        wanted: list[str] = []
        for entry_id in dict.fromkeys(entry_ids):
            if len(wanted) + len(self._headers) >= _MAX_HEADERS or not self._breakers:
                break
            if entry_id not in self._headers and not self.row(entry_id):
                wanted.append(entry_id)

        def read(remote: Remote, entry_id: str) -> None:
            self._headers[entry_id] = self._headers.get(entry_id) or remote.describe(entry_id)

        if wanted:
            self._ask(lambda remote: side_by_side(partial(read, remote), wanted, REQUESTS_AT_ONCE))

    def row(self, entry_id: str) -> IndexRow | None:
        """Describes an entry of a store or a bundle, or one whose header has been fetched."""
        if entry_id not in self._rows:
            with suppress(KernelCacheError, OSError):
                if row := next((row for store in self.stores for row in store.rows(entry_id)), None):
                    self._rows[entry_id] = row
                elif entry := self.entry(entry_id):
                    self._rows[entry_id] = decode_index(encode_index(entry), entry_id, 1, 0.0)
        return self._rows.get(entry_id)

    def entry(self, entry_id: str) -> Entry | None:
        """Returns an entry for its key and its sources. One from a remote has no files."""
        with suppress(KernelCacheError, OSError):
            places: list[Store | Bundle] = [*self.stores, *self.bundles]
            for place in places:
                if record := place.get(entry_id):
                    return record.entry
        return self._headers.get(entry_id)

    def shared_before(self, entry_ids: Iterable[str]) -> set[str]:
        """Returns those of these entries of which a remote holds a build from before this run."""

        def read(remote: Remote, entry_id: str) -> None:
            is_older = bool((entry := remote.describe(entry_id)) and entry.created < self._run.started)
            self._was_shared[entry_id] = self._was_shared.get(entry_id, False) or is_older

        if wanted := [entry_id for entry_id in entry_ids if entry_id not in self._was_shared]:
            self._ask(lambda remote: side_by_side(partial(read, remote), wanted, REQUESTS_AT_ONCE))
        return {entry_id for entry_id, was_shared in self._was_shared.copy().items() if was_shared}

    def remote_removals(self, entry_ids: Collection[str], before: float) -> dict[str, Removal]:
        """Returns what the remotes remember of these entries' removal."""
        found = self._ask(lambda remote: removal_log.find(remote, entry_ids, before))
        return {entry_id: removal for each in found for entry_id, removal in each.items()}

    def last_build_of(self, entry_id: str) -> RunReport | None:
        """Returns the latest earlier run that is known to have compiled an entry."""
        ended = (report for reports in self._launches for report in reports if not self._overlaps(report))
        return next((report for report in ended if entry_id in _ids_in(report, MISS)), None)

    def last_start_with(self, entry_id: str) -> float:
        """Returns when the latest earlier run started that is known to have used an entry, or 0."""
        ended = (report for reports in self._launches for report in reports if not self._overlaps(report))
        using = (each for each in ended if entry_id in _ids_in(each, HIT) or entry_id in _ids_in(each, MISS))
        return max((each.started for each in using), default=0.0)

    @cached_property
    def _runs(self) -> dict[str, tuple[RunReport, RunLog | SharedRuns]]:
        """The other runs of this name, without their events, each with where it is kept."""

        def in_remote(remote: Remote) -> tuple[list[RunReport], SharedRuns]:
            source = SharedRuns(remote)
            for limit in _LISTED_RUNS:
                # The latest may all be this launch's own nodes, or another team's job.
                if len(runs := source.summaries(self._run.job, limit)) < limit or self._earlier(runs):
                    break
            return runs, source

        found: list[tuple[list[RunReport], RunLog | SharedRuns]] = [*self._ask(in_remote)]
        if self._folder:
            found.append(((log := RunLog(self._folder)).summaries(self._run.job), log))
        return {run.id: (run, source) for runs, source in found for run in runs if run.id != self._run.id}

    @cached_property
    def _launches(self) -> list[list[RunReport]]:
        """The reports of the job's earlier launches, the latest first."""
        launches = self._earlier(run for run, _ in self._runs.values())
        picked = [runs[: _NODES if at else _NODES_OF_THE_LATEST] for at, runs in enumerate(launches[:_LAUNCHES])]
        whole: dict[str, RunReport | None] = {}

        def read(run: RunReport) -> None:
            whole[run.id] = self._runs[run.id][1].whole(run)

        wanted = [run for runs in picked for run in runs]
        for run in wanted:
            if isinstance(self._runs[run.id][1], RunLog):
                read(run)
        if shared := [run for run in wanted if run.id not in whole]:
            self._ask(lambda _: side_by_side(read, [run for run in shared if run.id not in whole], REQUESTS_AT_ONCE))
        return [reports for runs in picked if (reports := [report for run in runs if (report := whole.get(run.id))])]

    def _earlier(self, runs: Iterable[RunReport]) -> list[list[RunReport]]:
        """Groups the runs of the job's earlier launches that used anything."""
        own = self._run
        ours = [run for run in runs if run.id != own.id and is_same_job(run, own)]
        launches = [
            each.runs for each in launches_of([*ours, own]) if own not in each.runs and each.started < own.started
        ]
        return list(filter(None, ([run for run in each if run.totals.hits + run.totals.misses] for each in launches)))

    def _overlaps(self, report: RunReport) -> bool:
        return (math.inf if report.state == RUNNING else report.started + report.seconds) > self._run.started

    def _usage_in(self, reports: list[RunReport], own_misses: Collection[str]) -> Usage:
        # With no scheduler to say so, a run beside this one that misses the same is another rank of it, and no past.
        past = [each for each in reports if not self._overlaps(each) or _ids_in(each, MISS).isdisjoint(own_misses)]
        ids = {entry_id for report in past for outcome in (HIT, MISS) for entry_id in _ids_in(report, outcome)}
        return Usage(min(max(each.started + each.seconds for each in reports), self._run.started), ids, past)

    def _ask(self, action: Callable[[Remote], T]) -> list[T]:
        """Returns the answers of the remotes that give one in time. One that has failed is not waited for again."""
        answers = []
        for breaker in self._breakers:
            try:
                if self.is_partial or breaker.is_down():
                    raise RemoteFault(breaker.trouble)
                answers.append(breaker.in_time(action, at_most=_TIMEOUTS * breaker.timeout))
            except KernelCacheError:
                self.is_partial = True
        return answers


def _usages_in(job_list: JobList) -> list[Usage]:
    """Splits a list by the times of last use, which the entries of one run share."""
    by_time: dict[float, list[str]] = {}
    for use in job_list.uses:
        if use.is_looked_up:
            by_time.setdefault(use.time, []).append(use.id)
    return [Usage(moment, dict.fromkeys(ids)) for moment, ids in by_time.items()]


def _ids_in(report: RunReport, outcome: str) -> set[str]:
    return {event.id for event in report.events if event.outcome == outcome and _has_an_entry(event)}


def _has_an_entry(event: ReportedEvent) -> bool:
    return event.cause not in miss_causes.NOT_COMPILED and not event.reason.startswith(miss_causes.STRICT_REASON)
