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
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import Folder
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import removal_log
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.job_lists import JobList
from kernelcache.support.threads import side_by_side
from kernelcache.workflows.sharing.shared_runs import SharedRuns

T = TypeVar("T")
# An origin and a name.
Name = tuple[str, str]

# How many earlier runs are read whole, and among how many of a remote's latest they are looked for.
_RUNS, _LISTED_RUNS = 8, 64
# How many headers are read from a remote, in all.
_MAX_HEADERS = 500
# The longest that one step waits for a remote, in timeouts.
_TIMEOUTS = 2


class Usage(NamedTuple):
    """The entries that one earlier run used."""

    time: float
    ids: Collection[str]
    # A job's list has only ids, and so has no report.
    report: RunReport | None = None


class History:
    """Reads a job's past from the reports of this folder, and from its lists and reports in the remotes.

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

    @property
    def has_remote(self) -> bool:
        """Whether the job has a remote."""
        return bool(self._breakers)

    def usages(self, own_misses: Collection[str], used_now: Collection[str]) -> list[Usage]:
        """Lists the earlier runs' usages, the latest first, and fetches the headers of what the job has dropped."""
        usages = [usage for each in self._lists or () for usage in _usages_in(each)]
        usages.sort(key=lambda usage: -usage.time)
        dropped = [entry_id for usage in usages for entry_id in usage.ids if entry_id not in used_now]
        self.fetch(dropped)
        # Only a report names an entry that is gone.
        lacks_names = bool(usages) and not all(map(self.row, set(usages[0].ids).difference(used_now)))
        reports = [*self._local_reports, *(self._shared_reports if lacks_names or self._lists is None else ())]
        usages += [self._usage_in(report, own_misses) for report in reports]
        return sorted((usage for usage in usages if usage.ids), key=lambda usage: -usage.time)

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

    def was_shared_before(self, entry_id: str) -> bool:
        """Whether a remote holds a build of an entry from before this run."""
        found = self._ask(lambda remote: remote.describe(entry_id))
        return any(entry and entry.created < self._run.started for entry in found)

    def remote_removals(self, entry_ids: Collection[str], before: float) -> dict[str, Removal]:
        """Returns what the remotes remember of these entries' removal."""
        found = self._ask(lambda remote: removal_log.find(remote, entry_ids, before))
        return {entry_id: removal for each in found for entry_id, removal in each.items()}

    def last_build_of(self, entry_id: str) -> RunReport | None:
        """Returns the latest earlier run that is known to have compiled an entry."""
        reports = sorted([*self._local_reports, *self._shared_reports], key=lambda report: -report.started)
        ended = (report for report in reports if not self._overlaps(report))
        return next((report for report in ended if entry_id in _ids_in(report, MISS)), None)

    @cached_property
    def _local_reports(self) -> list[RunReport]:
        if self._folder is None:
            return []
        log = RunLog(self._folder)
        return list(filter(None, map(log.whole, self._earlier(log.summaries(self._run.job)))))

    @cached_property
    def _shared_reports(self) -> list[RunReport]:
        def read(remote: Remote) -> list[RunReport]:
            runs = SharedRuns(remote)
            summaries = self._earlier(runs.summaries(self._run.job, _LISTED_RUNS))
            return list(filter(None, side_by_side(runs.whole, summaries, REQUESTS_AT_ONCE)))

        return [report for reports in self._ask(read) for report in reports]

    def _earlier(self, runs: Iterable[RunReport]) -> list[RunReport]:
        """Picks the latest runs that used anything, but for this one's other nodes."""
        own = self._run
        earlier = (run for run in runs if run.started < own.started and run.totals.hits + run.totals.misses)
        return [run for run in earlier if not (own.launch and run.launch == own.launch and self._overlaps(run))][:_RUNS]

    def _overlaps(self, report: RunReport) -> bool:
        return (math.inf if report.is_running else report.started + report.seconds) > self._run.started

    def _usage_in(self, report: RunReport, own_misses: Collection[str]) -> Usage:
        ids = _ids_in(report, HIT) | _ids_in(report, MISS)
        # A run beside this one that misses the same is another rank of it, and not its past.
        if self._overlaps(report) and not _ids_in(report, MISS).isdisjoint(own_misses):
            ids = set()
        return Usage(min(report.started + report.seconds, self._run.started), ids, report)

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
