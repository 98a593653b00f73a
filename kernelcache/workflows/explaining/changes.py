"""Compares a miss with the build of the same kernel that its job last used."""

import math
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kernelcache.entries.differences import format_versions
from kernelcache.entries.entry import KERNEL
from kernelcache.entries.explain import compare
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import versions_in
from kernelcache.entries.nearest import is_same_kernel, nearest_to
from kernelcache.events import miss_causes
from kernelcache.events.report import ReportedEvent
from kernelcache.support.masking import masked
from kernelcache.workflows.explaining.history import History, Name, Usage


class Reason(NamedTuple):
    """Why one kernel missed."""

    # One of `miss_causes`.
    cause: str
    text: str
    # What a run that is cold for this reason says.
    headline: str
    # The entry that it was compared with.
    against: str = ""


_FIRST_RUN = Reason(
    miss_causes.FIRST_RUN, "it is new: no earlier run of this job is known", "the job's first known run"
)
_UNKNOWN = Reason(
    miss_causes.UNKNOWN, "unknown: what the job last used cannot be read, so it is not compared", "the cause is unknown"
)


class Changes:
    """Finds what has changed since a job's earlier runs."""

    def __init__(
        self, history: History, usages: list[Usage], used_now: Collection[str], *, card: str, takes_any_toolchain: bool
    ) -> None:
        """`card` is the name of this run's GPU, or ""."""
        self._card = card
        self._history, self._usages, self._used_now = history, usages, used_now
        self._takes_any_toolchain = takes_any_toolchain
        self._reported = {
            event.id: (event.origin, event.name)
            for usage in usages
            for report in usage.reports
            for event in report.events
        }
        self._targets = [
            {(event.origin, event.name, event.target) for report in usage.reports for event in report.events}
            for usage in usages
        ]
        # By the usages' places in the list. Entries that nothing names are under None.
        self._by_name: dict[int, dict[Name | None, list[str]]] = {}

    def reason_for(self, event: ReportedEvent, wanted: IndexRow | None) -> Reason:
        """Says how a miss differs from its last namesake, or that it has none. `wanted` is its row, if it is left."""
        # A job that moves between GPUs is compared with its last run on this one, where there has been any.
        places = sorted(range(len(self._usages)), key=lambda at: not self._was_on_the_same_gpu(at, event))
        for at in places:
            by_name = self._names_in(at)
            if namesakes := by_name.get((event.origin, event.name)):
                return self._compared(event, wanted, namesakes, self._usages[at])
            # It may be one of those.
            if None in by_name:
                return _UNKNOWN
        if wanted and (reason := self._beside_bundles(wanted)):
            return reason
        if self._history.is_partial:
            return _UNKNOWN
        return _new(event, "the job's last runs used nothing of this name") if self._usages else _FIRST_RUN

    def _was_on_the_same_gpu(self, at: int, event: ReportedEvent) -> bool:
        # A graph has no target of its own.
        cards = {report.gpu["name"] for report in self._usages[at].reports if report.gpu and "name" in report.gpu}
        is_same_card = not (cards and self._card) or self._card in cards
        return is_same_card and (event.origin, event.name, event.target) in self._targets[at]

    def _names_in(self, at: int) -> dict[Name | None, list[str]]:
        if at not in self._by_name:
            names = self._by_name[at] = {}
            self._history.fetch(entry_id for entry_id in self._usages[at].ids if entry_id not in self._reported)
            for entry_id in self._usages[at].ids:
                if entry_id in self._reported:
                    names.setdefault(self._reported[entry_id], []).append(entry_id)
                elif (row := self._history.row(entry_id)) is None or row.role == KERNEL:
                    names.setdefault(row and (row.origin, row.name), []).append(entry_id)
        return self._by_name[at]

    def _compared(self, event: ReportedEvent, wanted: IndexRow | None, namesakes: list[str], usage: Usage) -> Reason:
        # One that the job still uses has not been replaced by this.
        dropped = [entry_id for entry_id in namesakes if entry_id not in self._used_now]
        self._history.fetch(dropped)
        rows = list(filter(None, map(self._history.row, dropped or namesakes)))
        if wanted and (nearest := _nearest(wanted, rows)):
            reason = self._difference(wanted, nearest)
            if dropped:
                return reason
            headline = f"a new variant of {event.title}"
            return Reason(miss_causes.NEW, f"it is a new variant: {reason.text}", headline, nearest.id)
        if wanted and len(rows) == len(dropped or namesakes):
            return _new(event, "the job's last run used nothing like it")
        for name, version in versions_in(masked(wanted.toolchain) if wanted else "").items():
            if (old := usage.reports and usage.reports[0].versions.get(name)) and version not in old.split(", "):
                change = f"{name} {old} -> {version}"
                return Reason(miss_causes.VERSION, change, change)
        text = f"it differs from {(dropped or namesakes)[0][:8]}, which the job last used; one of the two is gone"
        return Reason(miss_causes.CHANGED, text, f"{event.title} changed")

    def _beside_bundles(self, wanted: IndexRow) -> Reason | None:
        """Compares with the bundles that the job was given, which stand for its past on a node that has none."""
        for bundle in self._history.bundles:
            rows = [row for row in bundle.rows_near(wanted) if is_same_kernel(row, wanted)]
            if nearest := _nearest(wanted, [row for row in rows if row.id not in self._used_now] or rows):
                return self._difference(wanted, nearest, f" in {os.path.basename(bundle.place)}")
        if self._history.bundles and not self._usages:
            names = ", ".join(os.path.basename(bundle.place) for bundle in self._history.bundles)
            return Reason(miss_causes.NEW, f"it is not in {names}", f"{wanted.name or 'a kernel'} is not in {names}")
        return None

    def _difference(self, wanted: IndexRow, nearest: IndexRow, place: str = "") -> Reason:
        found = compare(wanted, nearest, [], lambda row: self._history.entry(row.id))
        against = f"(against {found.nearest_id}{place})"
        if self._takes_any_toolchain and (others := [each for each in found.differences if each.part != "toolchain"]):
            found = found._replace(differences=tuple(others))
        # Another version makes a miss by itself, and much else in a key follows from it.
        for part, old, new in found.differences:
            if part == "toolchain" and old and new:
                change = format_versions(old, new)
                return Reason(miss_causes.VERSION, f"{change} {against}", change, nearest.id)
        text = f"{found.changes_in_one_line()} {against}"
        if target := next((each for each in found.differences if each.part == "target"), None):
            return Reason(miss_causes.TARGET, text, f"target {target.old} -> {target.new}", nearest.id)
        return Reason(miss_causes.CHANGED, text, f"{found.first_change()} in {wanted.name or 'a kernel'}", nearest.id)


def _nearest(wanted: IndexRow, rows: Iterable[IndexRow]) -> IndexRow | None:
    # These are known to be earlier, whatever their nodes' clocks said.
    return nearest_to(wanted._replace(created=math.inf), rows)


def _new(event: ReportedEvent, because: str) -> Reason:
    return Reason(miss_causes.NEW, f"it is new: {because}", f"{event.title} is new")
