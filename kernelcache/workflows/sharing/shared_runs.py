"""Run reports in a remote, where they cover a fleet. A report is only data, so no signature is asked of one."""

import json
import os
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelcache.entries.entry import Entry, size_of
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import SIBLING_PREFIX
from kernelcache.entries.record import decode, encode
from kernelcache.entries.run_entries import REPORT, REPORT_PREFIX, report_key
from kernelcache.entries.signing import only_trusts
from kernelcache.errors import DamagedRecord
from kernelcache.events import report_file
from kernelcache.events.liveness import is_wanted
from kernelcache.events.report import RunReport
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.remote.backend import Refusal, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.support.imports import late
from kernelcache.support.log import warn_once
from kernelcache.support.threads import side_by_side

if TYPE_CHECKING:
    from kernelcache.events import report_reader
else:
    report_reader = late("kernelcache.events.report_reader")

MAX_RUNS = 5000
MAX_BYTES = 200_000_000
# One upload in this many trims the reports, as listing them all takes a while.
_TRIM_EVERY = 32
_SUMMARY = "summary"
_READERS = 16


def breakers_for(folder: Folder, settings: Settings) -> list[CircuitBreaker]:
    """Makes a hold on each remote that a job uses, with that of the settings last.

    All steps of a run share these, so that they reuse a connection, and a dead remote costs them one timeout.
    """
    remote = settings.remote and settings.remote.with_token(settings.remote_token)
    addresses = {str(address): address for address in (folder.network, remote) if address}
    return [CircuitBreaker(address, settings.remote_timeout) for address in addresses.values()]


def share(report: RunReport, breakers: list[CircuitBreaker], settings: Settings) -> list[RemoteFault]:
    """Uploads a report to each remote, within its timeout, and returns the faults."""
    record, faults = encode(entry_for(report)), []
    for breaker in breakers:
        try:
            if breaker.is_down():
                raise RemoteFault(breaker.trouble)
            breaker.in_time(lambda remote: remote.upload(record, None))
        except RemoteFault as fault:
            # A node that cannot sign uploads no kernel, and so is often given no right to write.
            if not (isinstance(fault, Refusal) and only_trusts(settings.signing_key)):
                faults.append(fault)
            continue
        if os.urandom(1)[0] % _TRIM_EVERY == 0:
            # A job need not have the right to remove.
            with suppress(RemoteFault):
                breaker.in_time(trim)
    return faults


def trim(remote: Remote) -> None:
    """Removes the oldest reports that are past the bounds."""
    size, oldest = 0, []
    for count, each in enumerate(sorted(remote.list(REPORT_PREFIX), key=lambda each: -each.time)):
        size += each.bytes
        if count >= MAX_RUNS or size > MAX_BYTES:
            oldest.append(each.id)
    if oldest:
        remote.remove(oldest)


class SharedRuns:
    """The runs of a remote, as a `RunLog` has those of a folder."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.place = str(remote.address)

    def summaries(
        self, job: str | None = None, limit: int | None = None, *, since: float | None = None
    ) -> list[RunReport]:
        """Lists the latest runs, or those of one job, without their events."""
        prefix = REPORT_PREFIX if job is None else report_key(job, "any").id[:SIBLING_PREFIX]
        latest = sorted(self._remote.list(prefix), key=lambda each: -each.time)[:limit]
        found = filter(None, map(summary_in, side_by_side(self._remote.row, latest, _READERS)))
        return sorted((run for run in found if is_wanted(run, job, since)), key=lambda report: -report.started)

    def whole(self, summary: RunReport) -> RunReport | None:
        """Returns a run with its events, or None if it is gone or damaged."""
        entry_id = entry_id_of(summary)
        with suppress(DamagedRecord):
            if (data := self._remote.get(entry_id, use=False)) is not None:
                return report_in(decode(data, entry_id).entry)
        return None


def entry_id_of(report: RunReport) -> str:
    """Returns the id of a report's entry."""
    return report_key(report.job, report.id).id


def entry_for(report: RunReport) -> Entry:
    """Makes a report's entry. Its header has the totals, so that a listing needs no more."""
    # A longer detail would stand in an index row as its digest.
    brief = report._replace(not_covered=dict.fromkeys(report.not_covered, ""))
    return Entry(
        report_key(report.job, report.id),
        zlib.compress(report_file.report_bytes(report)),
        name=report.job,
        origin="run",
        role=REPORT,
        details={_SUMMARY: json.dumps(brief.to_json(with_events=False))},
    )


def summary_in(row: IndexRow) -> RunReport | None:
    """Reads the totals in a report's index row. Returns None if it has none."""
    report = report_reader.report_or_none(row.details.get(_SUMMARY, "").encode(), row.id)
    return report if report and entry_id_of(report) == row.id else None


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
