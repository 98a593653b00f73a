"""Run data: reports, jobs' lists and a remote's log of removals. These entries are no part of the cache's contents.

No job loads one, so no signature is asked of them, and a node that cannot sign can still write them.
"""

from kernelcache.entries.key import HALF_ID, Key
from kernelcache.support.units import encodable

REPORT, JOB_LIST, REMOVALS = RUN_ROLES = ("report", "job list", "removals")


def report_key(job: str, run_id: str) -> Key:
    """Makes a report's key. The ids of all reports start alike, and those of one job's for longer."""
    return Key({"run report": "1"}, toolchain=job, sibling=run_id)


def list_key(job: str, machine: str) -> Key:
    """Makes the key of a job's list. The ids of all lists start alike, and those of one job's for longer."""
    return Key({"list": "what a job has used"}, toolchain=encodable(job), sibling=machine)


def removals_key(name: str) -> Key:
    """Makes the key of one part of a remote's log of removals. The ids of all parts start alike."""
    return Key({"removals": "1"}, toolchain=name)


REPORT_PREFIX = report_key("", "").id[:HALF_ID]
LIST_PREFIX = list_key("", "").id[:HALF_ID]
REMOVALS_PREFIX = removals_key("").id[:HALF_ID]
_ROLES_BY_PREFIX = {REPORT_PREFIX: REPORT, LIST_PREFIX: JOB_LIST, REMOVALS_PREFIX: REMOVALS}


def run_role_of(entry_id: str) -> str | None:
    """Returns the role that an id is kept for, if any. A remote's listing has only ids to go by."""
    return _ROLES_BY_PREFIX.get(entry_id[:HALF_ID])


def is_run_data(entry_id: str) -> bool:
    """Whether an id is one of those that are kept for run data."""
    return run_role_of(entry_id) is not None
