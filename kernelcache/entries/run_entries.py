"""Run data: reports, jobs' lists, pins, and the lists of what was removed or revoked. It is not the cache's contents.

No job loads it, so no signature is asked of it, and a node that cannot sign can still write it. It takes none of the
kernels' room. Each kind has a bound of its own, but for pins and revocations, which are never trimmed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kernelcache.entries.key import HALF_ID, Key
from kernelcache.support.units import encodable

REPORT, JOB_LIST, REMOVALS, REVOCATIONS, PIN = RUN_ROLES = ("report", "job list", "removals", "revocations", "pin")


class Bound(NamedTuple):
    """How much of one kind of run data a place keeps."""

    entries: int
    bytes: int

    def excess(self, latest_first: Iterable[tuple[str, int]]) -> list[str]:
        """Takes ids with their sizes, and returns those that there is no room for."""
        entries, room, past = self.entries, self.bytes, []
        for entry_id, size in latest_first:
            if entries and size <= room:
                entries, room = entries - 1, room - size
            else:
                past.append(entry_id)
        return past


def report_key(job: str, run_id: str) -> Key:
    """Makes the key of a run's final report. The ids of all reports start alike, and those of one job's for longer."""
    return Key({"run report": "1"}, toolchain=job, sibling=run_id)


def heartbeat_key(job: str, run_id: str, number: int = 0) -> Key:
    """Makes the key of a run's report so far. It is not the final report's, so a late one cannot replace that.

    With no number, its id ends as the final report's does. Numbers are for a remote that lets nothing be replaced.
    """
    return Key({"run heartbeat": "1"}, toolchain=job, sibling=f"{run_id}/{number}" if number else run_id)


def list_key(job: str, machine: str) -> Key:
    """Makes the key of a job's list. The ids of all lists start alike, and those of one job's for longer."""
    return Key({"list": "what a job has used"}, toolchain=encodable(job), sibling=machine)


def removals_key(name: str) -> Key:
    """Makes the key of a remote's log of removals. Its id starts alike under any name."""
    return Key({"removals": "1"}, toolchain=name)


def revocations_key(name: str) -> Key:
    """Makes the key of a list of revocations. Its id starts alike under any name."""
    return Key({"revocations": "1"}, toolchain=name)


def pin_key(name: str, part: str) -> Key:
    """Makes the key of a part of a pin. The ids of all parts start alike, and those of one pin's for longer."""
    return Key({"pin": "1"}, toolchain=name, sibling=part)


REPORT_PREFIX = report_key("", "").id[:HALF_ID]
HEARTBEAT_PREFIX = heartbeat_key("", "").id[:HALF_ID]
LIST_PREFIX = list_key("", "").id[:HALF_ID]
REMOVALS_PREFIX = removals_key("").id[:HALF_ID]
REVOCATIONS_PREFIX = revocations_key("").id[:HALF_ID]
PIN_PREFIX = pin_key("", "").id[:HALF_ID]
ROLES_BY_PREFIX = {
    REPORT_PREFIX: REPORT,
    HEARTBEAT_PREFIX: REPORT,
    LIST_PREFIX: JOB_LIST,
    REMOVALS_PREFIX: REMOVALS,
    REVOCATIONS_PREFIX: REVOCATIONS,
    PIN_PREFIX: PIN,
}
# The kinds that are trimmed.
BOUNDS = {
    REPORT_PREFIX: Bound(20_000, 500_000_000),
    HEARTBEAT_PREFIX: Bound(10_000, 100_000_000),
    LIST_PREFIX: Bound(5000, 200_000_000),
    REMOVALS_PREFIX: Bound(1, 5_000_000),
}


def run_role_of(entry_id: str) -> str | None:
    """Returns the role that an id is kept for, if any. A remote's listing has only ids to go by."""
    return ROLES_BY_PREFIX.get(entry_id[:HALF_ID])


def is_run_data(entry_id: str) -> bool:
    """Whether an id is one of those that are kept for run data."""
    return run_role_of(entry_id) is not None


def can_change(entry_id: str) -> bool:
    """Whether an id is of run data that a later record replaces, as all is but a final report."""
    return is_run_data(entry_id) and not entry_id.startswith(REPORT_PREFIX)
