"""Reads a run's report from JSON that anyone may have written."""

from typing import Any

import msgspec

from kernelcache.events import report_file
from kernelcache.events.comparisons import Comparison, Verification
from kernelcache.events.report import ENDED, RUNNING, STATES, ReportedEvent, RunReport, Totals
from kernelcache.support.log import warn_once
from kernelcache.support.masking import masked
from kernelcache.support.unpacking import OverLimit, parse_json

TOO_LONG = "it is over the limit of 64 MiB"
_MAX_ITEMS = 1_000_000
_MAX_NUMBER = 1e11
# An earlier release may not have masked these.
_MASKED = ("name", "reason", "detail")


def read_report(data: bytes) -> RunReport:
    """Reads a report, with or without its events. Raises ValueError if it is none."""
    if len(data) > report_file.MAX_BYTES:
        raise OverLimit(TOO_LONG)
    fields = parse_json(data, _MAX_ITEMS)
    try:
        # Release 0.3.0 wrote no state.
        if fields.setdefault("state", RUNNING if fields["status"] is None else ENDED) not in STATES:
            raise ValueError("its state is not known")
        if verify := fields.get("verify"):
            entries = [_row(Comparison, each) for each in verify.get("entries", ())]
            fields["verify"] = _row(Verification, verify | {"entries": entries})
        fields["events"] = [_row(ReportedEvent, each) for each in fields.get("events", ())]
        fields |= {"totals": _row(Totals, fields), "not_covered": fields["not_covered_because"]}
        return msgspec.convert(_row(RunReport, fields), RunReport)
    except (LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise ValueError(f"it is not a run report ({error!r})") from None


def report_or_none(data: bytes, place: str) -> RunReport | None:
    """Reads a stored report. One that is damaged is passed over, with a warning if it is past a limit."""
    try:
        return read_report(data)
    except OverLimit as error:
        warn_once(place, f"the report {place} is refused: {error}.")
    except ValueError:
        pass
    return None


def _row(kind: Any, fields: dict[str, Any]) -> list[Any]:
    """Lists an object's values in the order of a named tuple's, which is how msgspec takes one."""
    fields = kind._field_defaults | fields
    row = [masked(fields[name]) if name in _MASKED else fields[name] for name in kind._fields]
    for name, value in zip(kind._fields, row):
        if isinstance(value, int | float) and not 0 <= (abs(value) if name == "status" else value) < _MAX_NUMBER:
            raise ValueError(f"its {name} is out of range")
    return row
