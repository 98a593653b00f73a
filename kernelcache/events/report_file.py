"""A run's report as the bytes of JSON, within the limits that every reader holds it to."""

import json

from kernelcache.events.outcomes import HIT
from kernelcache.events.report import RunReport
from kernelcache.support.log import warn_once
from kernelcache.support.masking import masked
from kernelcache.support.unpacking import OverLimit, parse_json

MAX_BYTES = 64 << 20
TOO_LONG = "it is over the limit of 64 MiB"
_MAX_ITEMS = 1_000_000


def report_bytes(report: RunReport, indent: int | None = None) -> bytes:
    """Writes a report. Past the limits, its cheapest events and its last comparisons are left out, but stay counted."""
    verify = report.verify
    comparisons = len(verify.entries) if verify else 0
    while True:
        if verify:
            report = report._replace(verify=verify._replace(entries=verify.entries[:comparisons]))
        data = json.dumps(report.to_json(), indent=indent).encode()
        if len(data) < MAX_BYTES or not (report.events or comparisons):
            return data
        events = sorted(report.events, key=lambda event: (event.outcome == HIT, -event.seconds))
        kept, comparisons = tuple(events[: len(events) // 2]), comparisons // 2
        report = report._replace(events=kept, events_left_out=report.events_left_out + len(events) - len(kept))


def read_report(data: bytes) -> RunReport:
    """Reads a report, or raises ValueError. It is masked here too, since an earlier release may have written it."""
    if len(data) > MAX_BYTES:
        raise OverLimit(TOO_LONG)
    report = RunReport.from_json(parse_json(data, _MAX_ITEMS))
    events = tuple(event._replace(name=masked(event.name), reason=masked(event.reason)) for event in report.events)
    if verify := report.verify:
        entries = tuple(each._replace(name=masked(each.name), detail=masked(each.detail)) for each in verify.entries)
        verify = verify._replace(entries=entries)
    return report._replace(events=events, verify=verify)


def report_or_none(data: bytes, place: str) -> RunReport | None:
    """Reads a stored report. One that is damaged is passed over, with a warning if it is past a limit."""
    try:
        return read_report(data)
    except OverLimit as error:
        warn_once(place, f"the report {place} is refused: {error}.")
    except ValueError:
        pass
    return None
