"""Gives each miss of a run its one cause, and the run one too. The summary, `why` and the page all repeat these.

It works beside the job or after it, so the job pays nothing for it. The first of these that holds is the cause:
the lookup was hindered; the job has used this very entry, which is gone; the job has changed; the job is new.
"""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernelcache.entries.entry import REBUILT, REVOKED_BY
from kernelcache.entries.explain import Removal
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import SIBLING_PREFIX
from kernelcache.events import miss_causes
from kernelcache.events.journal_reader import Hindrance, JournalReader
from kernelcache.events.outcomes import MISS
from kernelcache.events.report import ReportedEvent
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local import refused_misses, removals
from kernelcache.storage.local import revoked as revoked_files
from kernelcache.storage.local.opening import store_in
from kernelcache.support.units import counted, format_age
from kernelcache.workflows.explaining.changes import Changes, Reason
from kernelcache.workflows.explaining.history import History
from kernelcache.workflows.explaining.stored import readable_bundles

# The time that all of it may take: this much, or else this share of the time that the compiles took.
_MIN_SECONDS, _SHARE = 3.0, 0.05
# The run's cause is that of its first miss that cost at least this share of the costliest. Later ones often follow.
_WORTH_NAMING = 0.25
_NOT_COMPILED = {
    miss_causes.NO_COMPILER: "no compiler",
    miss_causes.COMPILE_FAILED: "{} did not compile",
    miss_causes.UNFINISHED: "{} had not finished compiling",
}
_NO_STORE = Reason(
    miss_causes.NO_STORE,
    "it is not kept: the store is turned off, cannot be written, is too small for it, or has been removed",
    "the store does not keep its kernels",
)


class Explained(NamedTuple):
    """The reasons for a run's misses, by their ids."""

    reasons: Mapping[str, Reason]
    # Of a miss that only follows from another's: that one's id.
    roots: Mapping[str, str]
    # The run's own cause.
    cause: str


def explain_run(journal: JournalReader, history: History, started: float) -> Explained:
    """Explains the misses so far of the run that began at `started`. The costliest come first, as time may run out."""
    misses = [event for event in journal.events() if event.outcome == MISS]
    finder, wholes = _Finder(journal, history, misses, started), journal.wholes()
    deadline = time.monotonic() + max(_MIN_SECONDS, _SHARE * sum(event.seconds for event in misses))
    reasons: dict[str, Reason] = {}
    roots: dict[str, str] = {}
    # A compile that failed at first may have been tried again.
    by_id = {event.id: event for event in sorted(misses, key=lambda event: not event.reason)}
    # A graph is compared only once it is stored. Until then its kernels wait for its cause.
    for event in journal.unfinished():
        if event.id in wholes.values() and event.id not in by_id:
            by_id[event.id] = event._replace(cause=miss_causes.UNFINISHED)
    for event in sorted(by_id.values(), key=lambda event: (event.id in wholes, -event.seconds)):
        if whole := reasons.get(root := wholes.get(event.id, "")):
            own = finder.own_reason_for(event)
            if own is None or own.cause == whole.cause:
                roots[event.id], own = root, whole._replace(text=f"it is part of {by_id[root].title}", against="")
            reasons[event.id] = own
        elif time.monotonic() < deadline:
            reasons[event.id] = finder.reason_for(event)
    return Explained(reasons, roots, _cause_of_run(misses, reasons, roots))


def _cause_of_run(misses: Sequence[ReportedEvent], reasons: Mapping[str, Reason], roots: Mapping[str, str]) -> str:
    """Names the kind of cause that cost the most, or else one that kept a kernel from being compiled at all."""
    costs, by_cause = Counter[str](), Counter[str]()
    for event in misses:
        if event.id in reasons:
            # Some take no time that can be measured.
            cost = 1 + round(1000 * event.seconds)
            costs[roots.get(event.id, event.id)] += cost
            by_cause[reasons[event.id].cause] += cost
    if not by_cause:
        return ""
    cause = max(
        by_cause, key=lambda each: (each == miss_causes.NO_COMPILER, each != miss_causes.UNKNOWN, by_cause[each])
    )
    alike = {entry_id: cost for entry_id, cost in costs.items() if reasons[entry_id].cause == cause}
    least = _WORTH_NAMING * max(alike.values())
    worth_naming = [reasons[entry_id].headline for entry_id, cost in alike.items() if cost >= least]
    # Where most can say what has changed into what, one of those says more than "the source changed".
    if sum(" -> " in reasons[entry_id].headline for entry_id in alike) > len(alike) / 2:
        worth_naming.sort(key=lambda headline: " -> " not in headline)
    headline = worth_naming[0]
    others = len(by_cause) - 1
    return f"{headline}, and {counted(others, 'other cause')}" if others else headline


class _Finder:
    """Finds the reasons for one run's misses."""

    def __init__(self, journal: JournalReader, history: History, misses: list[ReportedEvent], started: float) -> None:
        self._journal, self._history, self._started = journal, history, started
        history.stores = [store_in(folder) for folder in journal.folders]
        history.bundles = readable_bundles(journal.bundles)
        ids = {event.id for event in misses}
        self._refused = {
            each.wanted.id: each.wanted
            for folder in (journal.folders if any(event.cause == miss_causes.STRICT for event in misses) else ())
            for each in refused_misses.noted(folder)
        }
        usages = history.usages(ids, journal.used_ids)
        card = str(journal.gpu["name"]) if journal.gpu else ""
        self._changes = Changes(
            history, usages, journal.used_ids, card=card, takes_any_toolchain=read_settings().toolchain == "any"
        )
        # When the job last used each entry. A new build of a sibling may get another id, which starts alike.
        self._last_used = {entry_id: usage.time for usage in reversed(usages) for entry_id in usage.ids}
        self._siblings: dict[str, list[str]] = {}
        for entry_id in self._last_used:
            self._siblings.setdefault(entry_id[:SIBLING_PREFIX], []).append(entry_id)
        keys = read_settings().signing_key
        self._revoked = [revoked_files.in_folder(folder, keys) for folder in journal.folders]
        self._shared_before = history.shared_before(each for each in ids if journal.hindrance_of(each).outage)
        self._remote_removals = history.remote_removals(ids, max(map(self._missed_at, ids), default=started))

    def reason_for(self, event: ReportedEvent) -> Reason:
        """Returns why a kernel missed."""
        if reason := self.own_reason_for(event):
            return reason
        reason = self._changes.reason_for(event, self._row_of(event.id))
        if reason.cause in (miss_causes.NEW, miss_causes.FIRST_RUN, miss_causes.UNKNOWN):
            # The job may have used it in a run that is no longer known.
            return self._removal_of(event.id) or reason
        return reason

    def own_reason_for(self, event: ReportedEvent) -> Reason | None:
        """Returns a reason that holds whatever else has changed, if there is one."""
        history, hindrance = self._history, self._journal.hindrance_of(event.id)
        unread = _unread(hindrance)
        if event.cause in miss_causes.NOT_COMPILED:
            headline = _NOT_COMPILED[event.cause].format(event.title)
            return Reason(event.cause, f"{event.reason}; {unread.text}" if unread else event.reason, headline)
        last_used = self._last_use_of(event.id)
        # A compile that has two lookups, as kernelcache-cc's does, learns of this only after its claim.
        rejected = hindrance.rejected or (row.labels.get(REBUILT, "") if (row := self._row_of(event.id)) else "")
        # A remote that could not be asked may well have had a later build.
        if not unread and (revoked := self._revocation_of(event.id, rejected)):
            return revoked
        if rejected.startswith(REVOKED_BY):
            rejected = ""
        # That another job's build does not fit this one is no fault.
        if rejected and (last_used or rejected != miss_causes.DOES_NOT_FIT):
            text = f"its stored entry could not be used: {rejected}"
            return Reason(miss_causes.REJECTED, text, f"a stored entry could not be used: {rejected}")
        # A remote that is back can show that it never had the entry.
        is_back = hindrance.outage and history.has_remote and not history.is_partial
        if unread and (last_used or not is_back or event.id in self._shared_before):
            return unread
        if last_used and (removal := self._removal_of(event.id)):
            return removal
        if event.cause != miss_causes.STRICT and not self._was_stored(event.id):
            return _NO_STORE
        return self._gone(event.id, last_used) if last_used else None

    def _revocation_of(self, entry_id: str, rejected: str) -> Reason | None:
        """Says who revoked the build that would have hit, unless one that followed it has gone since."""
        # A new build of a sibling may get another id.
        ids = [entry_id, *(each for each in self._siblings.get(entry_id[:SIBLING_PREFIX], ()) if each != entry_id)]
        about = [(its_id, each) for its_id in ids for known in self._revoked for each in known.standing(its_id)]
        for its_id, revocation in sorted(about, key=lambda pair: -pair[1].time):
            removal = self._remote_removals.get(entry_id)
            removals_since = [*self._lost_here(entry_id, self._missed_at(entry_id)), *filter(None, [removal])]
            was_rebuilt = self._history.last_start_with(its_id) > revocation.time
            if not was_rebuilt and all(each.time <= revocation.time for each in removals_since):
                return _revoked(revocation.told())
        # It holds a copy of a revoked build, which only the lookup has seen.
        return _revoked(rejected) if rejected.startswith(REVOKED_BY) and not about else None

    def _row_of(self, entry_id: str) -> IndexRow | None:
        return self._refused.get(entry_id) or self._history.row(entry_id)

    def _missed_at(self, entry_id: str) -> float:
        return row.created if (row := self._row_of(entry_id)) else self._started

    def _last_use_of(self, entry_id: str) -> float | None:
        siblings = self._siblings.get(entry_id[:SIBLING_PREFIX], [])
        # One that is still there was passed over, since it does not fit.
        gone = [each for each in siblings if each == entry_id or not self._history.row(each)]
        return max((self._last_used[each] for each in gone), default=None)

    def _was_stored(self, entry_id: str) -> bool:
        return bool(self._history.row(entry_id)) or any(
            each.time >= self._started for each in self._lost_here(entry_id)
        )

    def _lost_here(self, entry_id: str, before: float | None = None) -> Iterable[Removal]:
        moment = before or time.time()
        return filter(None, (removals.last_before(folder, entry_id, moment) for folder in self._journal.folders))

    def _removal_of(self, entry_id: str) -> Reason | None:
        """Says what took an entry from the remote, or else from the store."""
        history, missed_at = self._history, self._missed_at(entry_id)
        if (removal := self._remote_removals.get(entry_id)) and removal.time <= missed_at:
            # An entry that has been built since has gone again, in some other way.
            rebuilt = history.last_build_of(entry_id)
            if not (rebuilt and rebuilt.started > removal.time):
                return _removed(removal, "the remote")
        if (removal := next(iter(self._lost_here(entry_id, missed_at)), None)) is None:
            return None
        reason = _removed(removal, "the store")
        if removal.is_eviction and not history.row(entry_id):
            text = "it was evicted before this run, and again in it: the job's kernels outgrow KERNELCACHE_MAX_SIZE"
            reason = reason._replace(text=text, headline="the job's kernels outgrow KERNELCACHE_MAX_SIZE")
        return reason._replace(text=f"{reason.text}; the remote lacks it too") if history.has_remote else reason

    def _gone(self, entry_id: str, last_used: float) -> Reason:
        used = f"the job used it {format_age(self._started - last_used)}"
        if (built := self._history.last_build_of(entry_id)) and built.owed:
            text = f"{used}, but {built.host} compiled it in a run that could not send all of its uploads"
            return Reason(miss_causes.GONE, text, f"{built.host} did not upload what it compiled")
        place = "the remote" if self._history.has_remote else "the store"
        text = f"{used}, but {place} does not have it, and has no record of its removal"
        return Reason(miss_causes.GONE, text, f"what the job used is not in {place}")


def _revoked(told: str) -> Reason:
    return Reason(miss_causes.REVOKED, told, told.removeprefix("it was "))


def _removed(removal: Removal, place: str) -> Reason:
    cause = miss_causes.EVICTED if removal.is_eviction else miss_causes.REMOVED
    return Reason(cause, f"it was {removal.told(place)}", removal.told(place, with_age=False))


def _unread(hindrance: Hindrance) -> Reason | None:
    """Says which tier a lookup could not read. It leaves out a remote's address, which a report does not hold."""
    for words, headline in (
        (" cannot be used: ", "the remote was down"),
        (" refused: ", "the remote refused this node"),
    ):
        if words in hindrance.outage:
            return Reason(miss_causes.OUTAGE, f"{headline}: {hindrance.outage.partition(words)[2]}", headline)
    if hindrance.outage:
        return Reason(miss_causes.OUTAGE, hindrance.outage, "the remote could not be used")
    return Reason(miss_causes.OUTAGE, hindrance.unread, hindrance.unread) if hindrance.unread else None
