"""The reports of a cache folder's latest runs, each in a file: a line of JSON with the totals, and one with it all."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from kernelcache.events import report_file
from kernelcache.events.liveness import is_wanted
from kernelcache.events.report import RunReport
from kernelcache.settings.folder import Folder
from kernelcache.support.files import draft_in, open_plain_file
from kernelcache.support.imports import late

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

    def add(self, report: RunReport) -> None:
        """Keeps a report, and removes the oldest that are past the bounds. Raises OSError."""
        place = self._folder.make(_FOLDER)
        with draft_in(self._folder.root) as (file, draft):
            self._folder.share(draft)
            file.write(f"{json.dumps(report.to_json(with_events=False))}\n".encode())
            file.write(report_file.report_bytes(report) + b"\n")
            file.flush()
            os.replace(draft, os.path.join(place, f"{int(report.started * 1000):015}-{report.id}.jsonl"))
        size = 0
        for count, (run_id, path) in enumerate(self._paths().items()):
            # Another run may be trimming too.
            with suppress(OSError):
                size += os.lstat(path).st_size
                if count and (count >= MAX_RUNS or size > MAX_BYTES) and run_id != report.id:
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
        path = self._paths().get(summary.id)
        return _read(path, line=1) if path else None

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
    except OSError:
        return None
    return report_reader.report_or_none(lines[-1], path)
