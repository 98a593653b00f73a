"""Follows a run's journal while the job writes it."""

import json
import os
import time
from contextlib import suppress
from typing import Any

from kernelcache.events import journal
from kernelcache.events.comparisons import Comparison
from kernelcache.events.report import ReportedEvent
from kernelcache.events.slow_compiles import ANNOUNCE_SECONDS
from kernelcache.settings.folder import Folder

# Written by the start-up hook, which cannot import kernelcache: a library, a tab, and why it is not covered.
_LIBRARIES_FILE = "libraries"

# A process, and the number of one of its compiles.
_Compile = tuple[int, int]


class JournalReader:
    """All that a run's processes have noted so far."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offset = 0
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
        # By all of their fields but the seconds and the count.
        self._events: dict[ReportedEvent, ReportedEvent] = {}
        # Each with the time when its start was read.
        self._compiling: dict[_Compile, tuple[ReportedEvent, float]] = {}
        self._announced: set[_Compile] = set()

    def read(self) -> bool:
        """Takes in the lines that have been added, and returns whether there were any."""
        try:
            with open(os.path.join(self._folder, journal.FILE), "rb") as file:
                file.seek(self._offset)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
        except OSError:
            return False
        self._offset += len(whole_lines) + len(newline)
        for line in whole_lines.splitlines():
            # A full disk cuts a line short, and another version of kernelcache may write other fields.
            with suppress(ValueError, LookupError, TypeError):
                self._take(json.loads(line))
        return bool(newline)

    def events(self) -> list[ReportedEvent]:
        """Lists the events, each once, in the order in which they first happened."""
        return list(self._events.values())

    def unfinished(self) -> list[ReportedEvent]:
        """Lists the compiles that have begun and not ended, each with the time since it began."""
        if self._offset >= journal.MAX_BYTES:
            # Their ends may not have been written.
            return []
        now = time.monotonic()
        return [event._replace(seconds=now - started) for event, started in self._compiling.values()]

    def newly_slow(self) -> list[ReportedEvent]:
        """Lists the compiles that have become long since the last call."""
        slow, now = [], time.monotonic()
        for which, (event, started) in self._compiling.items():
            if now - started >= ANNOUNCE_SECONDS and which not in self._announced:
                self._announced.add(which)
                if self._offset < journal.MAX_BYTES and _is_alive(which[0]):
                    slow.append(event)
        return slow

    def not_covered(self) -> dict[str, str]:
        """Returns why each library that compiles had no working adapter, by the library's name."""
        try:
            with open(os.path.join(self._folder, _LIBRARIES_FILE), encoding="utf-8", errors="replace") as file:
                rows = [line.rstrip("\n").partition("\t") for line in file]
        except OSError:
            rows = []
        failed = {
            name: f"its adapter failed, and shared nothing more: {why}" for name, why in self.failed_adapters.items()
        }
        return {name: why for name, _, why in sorted(rows) if why} | failed

    def _take(self, line: dict[str, Any]) -> None:
        if line["kind"] == journal.USED:
            self.used_ids[line["id"]] = None
        elif line["kind"] == journal.FOLDER:
            self.folders[Folder(line["path"], line["private"])] = None
        elif line["kind"] == journal.BUNDLE:
            self.bundles[line["path"]] = None
        elif line["kind"] == journal.LEDGER:
            self.ledgers.add(line["path"])
        elif line["kind"] == journal.COMPARED:
            new = Comparison._make(line[name] for name in Comparison._fields)
            self.comparisons[new.id] = max(self.comparisons.get(new.id, new), new, key=lambda each: each.weight)
        elif line["kind"] == journal.FAILED:
            self.failed_adapters.setdefault(line["origin"], line["why"])
        else:
            event, which = ReportedEvent.from_json(line), (line["process"], line["compile"])
            if line["kind"] == journal.STARTED:
                self._compiling[which] = event, time.monotonic()
                return
            self._compiling.pop(which, None)
            blank = event._replace(seconds=0.0, times=0)
            earlier = self._events.get(blank, blank)
            times = -event.times if line["kind"] == journal.TAKEN_BACK else event.times
            self._events[blank] = event._replace(
                seconds=max(earlier.seconds + event.seconds * times, 0.0), times=earlier.times + times
            )
            if self._events[blank].times <= 0:
                del self._events[blank]


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
