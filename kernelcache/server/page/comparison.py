"""Compares a run with the job's previous one."""

from collections.abc import Mapping
from typing import NamedTuple

from kernelcache.events.outcomes import HIT, MISS
from kernelcache.events.report import ENDED, ReportedEvent, RunReport


class Change(NamedTuple):
    """What the previous run had, and what this one has. "" stands for nothing."""

    name: str
    before: str
    now: str


class Comparison(NamedTuple):
    """How a run differs from the previous one."""

    previous: RunReport
    versions: list[Change]
    # The entries that only this run used, and those that only the previous one did, the costliest first.
    came: list[ReportedEvent]
    went: list[ReportedEvent]
    kept: int
    # Whether both reports list all that their jobs used, from start to end.
    is_complete: bool


def compare(run: RunReport, previous: RunReport) -> Comparison:
    """Compares two whole reports."""
    now, before = _used(run), _used(previous)
    return Comparison(
        previous,
        _changes(previous.versions, run.versions),
        [event for entry_id, event in now.items() if entry_id not in before],
        [event for entry_id, event in before.items() if entry_id not in now],
        len(now.keys() & before.keys()),
        all(each.state == ENDED and not each.events_left_out for each in (run, previous)),
    )


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[Change]:
    return [Change(name, before.get(name, ""), now.get(name, "")) for name in sorted({*before, *now})]


def _used(run: RunReport) -> dict[str, ReportedEvent]:
    """Returns the entries that a run asked for, by id. A root comes before what follows from it."""
    events = sorted(run.events, key=lambda event: (bool(event.root), -event.seconds))
    return {event.id: event for event in events if event.id and event.outcome in (HIT, MISS)}
