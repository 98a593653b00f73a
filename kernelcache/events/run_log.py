"""The reports of a cache folder's latest runs, each in a file: a line of JSON with the totals, and one with it all.

The process that keeps a running report current holds a lock on its file, so its death is known at once.
"""

import fcntl
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from kernelcache.events import report_file
from kernelcache.events.liveness import as_of_now, is_wanted
from kernelcache.events.report import LOST, RUNNING, RunReport
from kernelcache.settings.folder import Folder
from kernelcache.support.files import draft_in, is_same_file, open_plain_file
from kernelcache.support.imports import late
from kernelcache.support.locks import Lock

if TYPE_CHECKING:
    from kernelcache.events import report_reader
else:
    report_reader = late("kernelcache.events.report_reader")

MAX_RUNS = 200
MAX_BYTES = 50_000_000
_FOLDER = "runs"
# The run's start in milliseconds, so that names sort by it, and its id.
_NAME = re.compile(r"[0-9]{15}-([0-9a-f]{16})\.jsonl")


class RunLog:
    """The runs of one folder. They come the latest first, and one that is damaged is passed over."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.place = folder.path
        self._writing = Lock()
        # The descriptors that hold the locks of the running reports that were added here, by their runs' ids.
        self._held: dict[str, int] = {}
        self._ended: set[str] = set()

    def add(self, report: RunReport) -> None:
        """Keeps a report in place of its run's last one, unless that was final. Raises OSError."""
        with self._writing:
            if report.state != RUNNING:
                self._ended.add(report.id)
            elif report.id in self._ended:
                return
            self._write(report)
        if report.state != RUNNING:
            self.trim(keep=report.id)

    def trim(self, keep: str) -> None:
        """Removes the oldest reports that are past the bounds, but for one run's and those that are still running."""
        size = 0
        for count, (run_id, path) in enumerate(self._paths().items()):
            # Another run may be trimming too.
            with suppress(OSError):
                size += os.lstat(path).st_size
                if count and (count >= MAX_RUNS or size > MAX_BYTES) and run_id != keep:
                    with open_plain_file(path) as file:
                        if not _is_held(file):
                            os.unlink(path)

    def summaries(
        self, job: str | None = None, limit: int | None = None, *, since: float | None = None
    ) -> list[RunReport]:
        """Lists the runs without their events: all, or those of one job, or those that went on at `since` or later."""
        runs = (_read(path, line=0) for path in self._paths().values())
        return list(islice((run for run in runs if run and is_wanted(run, job, since)), limit))

    def reports(self) -> Iterator[RunReport]:
        """Yields the runs with their events."""
        return filter(None, (_read(path, line=1) for path in self._paths().values()))

    def whole(self, summary: RunReport) -> RunReport | None:
        """Returns a run with its events, or None if it is gone or damaged."""
        return self.report_of(summary.id)

    def report_of(self, run_id: str) -> RunReport | None:
        """Does as `whole` does, given only the run's id."""
        path = self._paths().get(run_id)
        return _read(path, line=1) if path else None

    def ids(self) -> set[str]:
        """Returns the ids of the runs, and reads none."""
        return set(self._paths())

    def _write(self, report: RunReport) -> None:
        place = self._folder.make(_FOLDER)
        with draft_in(self._folder.root) as (file, draft):
            self._folder.share(draft)
            file.write(f"{json.dumps(report.to_json(with_events=False))}\n".encode())
            file.write(report_file.report_bytes(report) + b"\n")
            file.flush()
            os.replace(draft, os.path.join(place, f"{int(report.started * 1000):015}-{report.id}.jsonl"))
            if (earlier := self._held.pop(report.id, None)) is not None:
                os.close(earlier)
            if report.state == RUNNING:
                # A draft is locked, and stays so while any copy of its descriptor is open.
                self._held[report.id] = os.dup(file.fileno())

    def _paths(self) -> dict[str, str]:
        place = os.path.join(self._folder.root, _FOLDER)
        try:
            self._folder.check_owner()
            names = sorted(os.listdir(place), reverse=True)
        except OSError:
            return {}
        return {match[1]: os.path.join(place, name) for name in names if (match := _NAME.fullmatch(name))}


def _read(path: str, *, line: int) -> RunReport | None:
    try:
        with open_plain_file(path) as raw, open(raw.fileno(), "rb", closefd=False) as file:
            lines = [file.readline(report_file.MAX_BYTES + 1) for _ in range(line + 1)]
            report = report_reader.report_or_none(lines[-1], path)
            # A file that has just been replaced has no lock either.
            if report and report.state == RUNNING and _is_held(raw) is False and is_same_file(raw, path):
                return report._replace(state=LOST)
    except OSError:
        return None
    return report and as_of_now(report, report.updated)


def _is_held(file: io.FileIO) -> bool | None:
    """Whether a report's writer still holds its lock. It is None on a file system that has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
