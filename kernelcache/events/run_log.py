"""The reports of a cache folder's latest runs, each in a file: a line of JSON with the totals, and one with it all."""

import json
import os
import re
from contextlib import suppress

from kernelcache.events import report_file
from kernelcache.events.report import RunReport
from kernelcache.settings.folder import Folder
from kernelcache.support.files import draft_in, open_plain_file

MAX_RUNS = 200
MAX_BYTES = 50_000_000
_FOLDER = "runs"
# The run's start in milliseconds, so that names sort by it, and its id.
_NAME = re.compile(r"[0-9]{15}-([0-9a-f]{16})\.jsonl")


def add(folder: Folder, report: RunReport) -> None:
    """Keeps a report, and removes the oldest that are past the bounds. Raises OSError."""
    place = folder.make(_FOLDER)
    with draft_in(folder.root) as (file, draft):
        folder.share(draft)
        file.write(f"{json.dumps(report.to_json(with_events=False))}\n".encode())
        file.write(report_file.report_bytes(report) + b"\n")
        file.flush()
        os.replace(draft, os.path.join(place, f"{int(report.started * 1000):015}-{report.id}.jsonl"))
    size = 0
    for count, path in enumerate(_paths(folder).values()):
        # Another run may be trimming too.
        with suppress(OSError):
            size += os.lstat(path).st_size
            if count and (count >= MAX_RUNS or size > MAX_BYTES) and not path.endswith(f"{report.id}.jsonl"):
                os.unlink(path)


def summaries(folder: Folder) -> list[RunReport]:
    """Lists the runs without their events, the latest first."""
    return [report for path in _paths(folder).values() if (report := _read(path, line=0))]


def whole(folder: Folder, run_id: str) -> RunReport | None:
    """Returns a run's report, or None if it is gone or damaged."""
    path = _paths(folder).get(run_id)
    return _read(path, line=1) if path else None


def _paths(folder: Folder) -> dict[str, str]:
    place = os.path.join(folder.root, _FOLDER)
    try:
        folder.check_owner()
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
    return report_file.report_or_none(lines[-1], path)
