"""Follows a run's journal while the job writes it."""

import json
import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.events import journal_format, spans
from kernelcache.events.comparisons import Comparison
from kernelcache.events.nesting import Compile, Nesting
from kernelcache.events.outcomes import HIT, MISS, OUTCOMES
from kernelcache.events.report import ReportedEvent, Totals, totals_of
from kernelcache.events.slow_compiles import ANNOUNCE_SECONDS
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late
from kernelcache.support.masking import masked

if TYPE_CHECKING:
    from kernelcache.entries import key
    from kernelcache.support import gpu_profile
else:
    gpu_profile = late("kernelcache.support.gpu_profile")
    key = late("kernelcache.entries.key")

_TEXTS = ("name", "origin", "tier", "reason", "id", "target", "cause")
# They bound a report's `versions`.
_MAX_TOOLCHAINS, _MAX_TOOLCHAIN_LENGTH = 16, 80


class Hindrance(NamedTuple):
    """What stood in the way of a lookup. Any may be ""."""

    # What was wrong with an entry that might have served.
    rejected: str = ""
    # Why a remote was not asked, and what else kept a tier from being read.
    outage: str = ""
    unread: str = ""


class JournalReader:
    """All that a run's processes have noted so far."""

    def __init__(self, folder: str, began: float | None = None) -> None:
        """`began` is when the run did, if that was before now."""
        self.folder = folder
        self._offset = 0
        self._began = began or time.time()
        # The entries of every role that the job found or made, in that order.
        self.used_ids: dict[str, None] = {}
        # Where its misses were looked for.
        self.folders: dict[Folder, None] = {}
        self.bundles: dict[str, None] = {}
        # The folders in which it has noted uploads as owed.
        self.ledgers: set[str] = set()
        # The verdicts of `run --verify`, by their entries' ids.
        self.comparisons: dict[str, Comparison] = {}
        # The first fault of each adapter that has failed, by its origin.
        self.failed_adapters: dict[str, str] = {}
        # Whether the job may have had no room to write all of it.
        self.may_lack_lines = False
        # Whether the job's own process, which is a child of this one, has said that it is exiting.
        self.is_job_exiting = False
        # How many faults were worked around.
        self.errors = 0
        # How many benchmarks the libraries ran, and how long those took.
        self.timings, self.tuning_seconds = 0, 0.0
        # The profile of the first GPU that was used.
        self.gpu: dict[str, str | int] | None = None
        self._uncovered: dict[str, str] = {}
        # The events past the journal's limits, which have only their outcomes.
        self.nameless: dict[ReportedEvent, ReportedEvent] = {}
        # By all of their fields but the seconds and the count.
        self._events: dict[ReportedEvent, ReportedEvent] = {}
        # Each with the time when its start was read.
        self._compiling: dict[Compile, tuple[ReportedEvent, float]] = {}
        self._announced: set[Compile] = set()
        # When the process of one was first found to be gone.
        self._died: dict[Compile, float] = {}
        self._nesting = Nesting()
        # By the start of an id, which a key shares with all of its entries.
        self._hindrances: dict[str, Hindrance] = {}
        self._toolchains: dict[str, None] = {}
        self._spans: dict[str, list[spans.Span]] = defaultdict(list)
        # By their ids: the entries that this run compiled, and when those that it found were compiled.
        self._compiled: set[str] = set()
        self._spared: dict[str, spans.Span] = {}

    def another(self) -> "JournalReader":
        """Returns a new reader of the same journal, since a reader is for one thread."""
        return JournalReader(self.folder, self._began)

    def read(self) -> bool:
        """Takes in the lines that have been added, and returns whether there were any."""
        for which in self._compiling.keys() - self._died.keys():
            if not _is_alive(which[0]):
                self._died[which] = time.monotonic()
        try:
            with open(os.path.join(self.folder, journal_format.FILE), "rb") as file:
                file.seek(self._offset)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
        except OSError:
            return False
        self._offset += len(whole_lines) + len(newline)
        for line in filter(None, whole_lines.splitlines()):
            # A full disk cuts a line short, and another version of kernelcache may write other fields.
            with suppress(ValueError, LookupError, TypeError):
                self._take(json.loads(line))
        return bool(newline)

    def events(self) -> list[ReportedEvent]:
        """Lists the events, each once, in the order in which they first happened."""
        return list(self._events.values())

    def totals(self) -> Totals:
        """Sums all events. A compile that has not ended is a miss."""
        return totals_of([*self.events(), *self.nameless.values(), *self.unfinished()])

    def spared_seconds(self) -> float:
        """Returns the wall time that the hits once took to compile.

        What was compiled side by side, or inside a graph's compile, so counts once, and so does what several ranks hit.
        """
        hit_ids = {event.id for event in self.events() if event.outcome == HIT and event.seconds}
        return spans.length_of(span for entry_id, span in self._spared.items() if entry_id in hit_ids)

    def spent(self) -> dict[str, float]:
        """Returns the wall time that has gone to each kind of work."""
        under_way = [] if self.nameless else map(self._span_of, self._compiling)
        graphs = [*self._spans[spans.COMPILING_A_GRAPH], *under_way]
        return spans.seconds_by_work({**self._spans, spans.COMPILING_A_GRAPH: graphs})

    def versions(self) -> dict[str, str]:
        """Returns the versions of the libraries that the job's kernels were asked of, by name."""
        versions = defaultdict[str, set[str]](set)
        for toolchain in self._toolchains:
            for name, version in key.versions_in(masked(toolchain)).items():
                versions[name].add(version)
        return {name: ", ".join(sorted(each)) for name, each in sorted(versions.items())}

    def hindrance_of(self, entry_id: str) -> Hindrance:
        """Returns what stood in the way of the lookup of an entry that missed."""
        return self._hindrances.get(entry_id[: key.SIBLING_PREFIX], Hindrance())

    def wholes(self) -> dict[str, str]:
        """Returns, by the id of each miss that was compiled as a part of another, the id of that."""
        return self._nesting.wholes()

    def unfinished(self) -> list[ReportedEvent]:
        """Lists the compiles that have begun and not ended, each with the time since it began."""
        if self.nameless:
            # Their ends may be among those.
            return []
        return [
            event._replace(seconds=spans.length_of([self._span_of(which)]))
            for which, (event, _) in self._compiling.items()
        ]

    def newly_slow(self) -> list[ReportedEvent]:
        """Lists the compiles that have become long since the last call."""
        slow, now = [], time.monotonic()
        for which, (event, started) in self._compiling.items():
            if now - started >= ANNOUNCE_SECONDS and which not in self._announced:
                self._announced.add(which)
                if not self.nameless and _is_alive(which[0]):
                    slow.append(event)
        return slow

    def not_covered(self) -> dict[str, str]:
        """Returns why each library that compiles had no working adapter, by the library's name."""
        libraries = dict(sorted(self._uncovered.items()))
        for name, why in self.failed_adapters.items():
            libraries[name] = f"its adapter failed, and shared nothing more: {why}"
        if libraries.pop("cuda.core", "") and all(each.origin != "cuda.core" for each in self._events):
            libraries["cuda.core"] = "it is cached only where a program passes cache=ProgramCache()"
        return libraries

    def _span_of(self, unfinished: Compile) -> spans.Span:
        return self._compiling[unfinished][1], self._died.get(unfinished) or time.monotonic()

    def _take(self, line: dict[str, Any]) -> None:
        if line["kind"] == journal_format.USED:
            self.used_ids[line["id"]] = None
        elif line["kind"] == journal_format.FOLDER:
            self.folders[Folder(line["path"], line["private"])] = None
        elif line["kind"] == journal_format.BUNDLE:
            self.bundles[line["path"]] = None
        elif line["kind"] == journal_format.LEDGER:
            self.ledgers.add(line["path"])
        elif line["kind"] == journal_format.COMPARED:
            new = Comparison._make(line[name] for name in Comparison._fields)
            self.comparisons[new.id] = max(self.comparisons.get(new.id, new), new, key=lambda each: each.weight)
        elif line["kind"] == journal_format.FAILED:
            self.failed_adapters.setdefault(line["origin"], line["why"])
        elif line["kind"] == journal_format.UNCOVERED:
            self._uncovered[line["name"]] = line["why"]
        elif line["kind"] == journal_format.EXITING:
            self.is_job_exiting |= line["parent"] == os.getpid()
        elif line["kind"] == journal_format.ERROR:
            self.errors += line["times"]
        elif line["kind"] == journal_format.TIMED:
            self.timings += line["times"]
            self.tuning_seconds += line["seconds"]
        elif line["kind"] == journal_format.GPU:
            self.gpu = self.gpu or {name: line[name] for name in gpu_profile.Profile._fields}
        elif line["kind"] == journal_format.STARTED:
            self._compiling[line["process"], line["compile"]] = _event_in(line), time.monotonic()
            self._nesting.start((line["process"], line["compile"]), line)
        elif line["kind"] == journal_format.HINDERED:
            self._hindrances[line["id"][: key.SIBLING_PREFIX]] = Hindrance(
                line["rejected"], line["outage"], line["unread"]
            )
        elif line["kind"] == journal_format.SPAN:
            start, end = map(float, line["span"])
            self._spans[line["work"]].append((start, end))
        elif line["kind"] == journal_format.EVENT:
            self._take_event(line)

    def _take_event(self, line: dict[str, Any]) -> None:
        event, which = _event_in(line), (line["process"], line.get("compile", 0))
        self._compiling.pop(which, None)
        self._nesting.end(which, event.id)
        if (toolchain := line.get("toolchain")) and len(self._toolchains) < _MAX_TOOLCHAINS:
            self._toolchains[toolchain[:_MAX_TOOLCHAIN_LENGTH]] = None
        created = line.get("created", 0.0)
        if event.outcome == MISS:
            self._compiled.add(event.id)
        elif event.outcome == HIT and (event.id in self._compiled or created > self._began):
            # Another rank has compiled it, here or on another node, and the job has waited for that.
            event = event._replace(seconds=0.0)
        elif event.outcome == HIT and event.times > 0:
            self._spared[event.id] = created - event.seconds / event.times, created
        _add(event, self._events if "name" in line else self.nameless)


def _event_in(line: dict[str, Any]) -> ReportedEvent:
    if line["outcome"] not in OUTCOMES:
        raise ValueError("its outcome is not known")
    texts = {name: str(line.get(name, "")) for name in _TEXTS}
    return ReportedEvent(
        **texts, outcome=line["outcome"], seconds=line["seconds"], rank=line["rank"], times=line.get("times", 1)
    )


def _add(event: ReportedEvent, sums: dict[ReportedEvent, ReportedEvent]) -> None:
    """Adds an event to its repeats. One that is taken back has a negative count."""
    blank = event._replace(seconds=0.0, times=0)
    earlier = sums.get(blank, blank)
    sums[blank] = event._replace(seconds=max(earlier.seconds + event.seconds, 0.0), times=earlier.times + event.times)
    if sums[blank].times <= 0:
        del sums[blank]


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
