"""A run's report as an entry. A report is only data, so no signature is asked of one."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelcache.entries.entry import Entry, size_of
from kernelcache.entries.index_row import MAX_INDEXED_PART, IndexRow
from kernelcache.entries.key import Key
from kernelcache.entries.run_entries import REPORT, heartbeat_key, report_key
from kernelcache.events import report_file
from kernelcache.events.report import ENDED, RUNNING, RunReport
from kernelcache.support.imports import late
from kernelcache.support.log import warn_once
from kernelcache.support.units import encodable

if TYPE_CHECKING:
    from kernelcache.events import report_reader
else:
    report_reader = late("kernelcache.events.report_reader")

_SUMMARY, _NUMBER = "summary", "number"
_SHORT_TEXT = 300


def entry_id_of(report: RunReport) -> str:
    """Returns the id of a run's final report."""
    return report_key(report.job, report.id).id


def entry_for(report: RunReport, number: int = 0) -> Entry:
    """Makes the entry of a final report, or of a heartbeat. Its header has the totals, so a listing needs no more."""
    return Entry(
        _key_of(report, number),
        zlib.compress(report_file.report_bytes(report)),
        name=report.job,
        origin="run",
        role=REPORT,
        # The service keeps the later of two heartbeats, and this time grows even if the clock is set back.
        created=report.started + report.seconds,
        details={_SUMMARY: _summary_of(report)} | ({_NUMBER: str(number)} if number else {}),
    )


def summary_in(row: IndexRow) -> RunReport | None:
    """Reads the totals in a report's index row. Returns None if it has none."""
    report = report_reader.report_or_none(row.details.get(_SUMMARY, "").encode(), row.id)
    with suppress(ValueError):
        return report if report and _key_of(report, int(row.details.get(_NUMBER, 0))).id == row.id else None
    return None


def report_in(entry: Entry) -> RunReport | None:
    """Reads a report's entry. Returns None if it holds none."""
    name = f"of the job {entry.name[:100]}"
    # A record of a few kilobytes may hold gigabytes, so its size is checked before it is read.
    if size_of(entry) > report_file.MAX_BYTES:
        warn_once(entry.id, f"the report {name} is refused: {report_reader.TOO_LONG}.")
        return None
    with suppress(zlib.error):
        data = zlib.decompressobj().decompress(entry.binary, report_file.MAX_BYTES + 1)
        return report_reader.report_or_none(data, name)
    return None


def last_words(reports: Iterable[RunReport]) -> list[RunReport]:
    """Keeps one report of each run, the latest run first: its final one, or else the last that it made."""
    in_order = sorted(reports, key=lambda report: (report.state == ENDED, report.seconds, report.state != RUNNING))
    return sorted({report.id: report for report in in_order}.values(), key=lambda report: -report.started)


def _key_of(report: RunReport, number: int) -> Key:
    is_final = report.state != RUNNING
    return report_key(report.job, report.id) if is_final else heartbeat_key(report.job, report.id, number)


def _summary_of(report: RunReport) -> str:
    """Writes a report without its events, and short enough that an index row does not put its digest in its place."""

    def text_of(brief: RunReport) -> str:
        return encodable(json.dumps(brief.to_json(with_events=False), ensure_ascii=False))

    brief = report._replace(
        not_covered=dict.fromkeys(report.not_covered, ""),
        **{name: getattr(report, name)[:_SHORT_TEXT] for name in ("user", "launch", "failure", "cause")},
    )
    if len(text := text_of(brief)) <= MAX_INDEXED_PART:
        return text
    return text_of(brief._replace(not_covered={}, versions={}, spent={}, gpu=None))
