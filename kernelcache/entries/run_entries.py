"""Run reports and jobs' lists: two kinds of entry that are about jobs, and so no part of the cache's contents.

No job loads one, so no signature is asked of them, and a node that cannot sign can still write them.
"""

from kernelcache.entries.key import HALF_ID, Key
from kernelcache.support.units import encodable

REPORT, JOB_LIST = RUN_ROLES = ("report", "job list")


def report_key(job: str, run_id: str) -> Key:
    """Makes a report's key. The ids of all reports start alike, and those of one job's for longer."""
    return Key({"run report": "1"}, toolchain=job, sibling=run_id)


def list_key(job: str, machine: str) -> Key:
    """Makes the key of a job's list. The ids of all lists start alike, and those of one job's for longer."""
    return Key({"list": "what a job has used"}, toolchain=encodable(job), sibling=machine)


REPORT_PREFIX = report_key("", "").id[:HALF_ID]
_ROLES_BY_PREFIX = {REPORT_PREFIX: REPORT, list_key("", "").id[:HALF_ID]: JOB_LIST}


def run_role_of(entry_id: str) -> str | None:
    """Returns the role that an id is kept for, if any. A remote's listing has only ids to go by."""
    return _ROLES_BY_PREFIX.get(entry_id[:HALF_ID])


def is_run_data(entry_id: str) -> bool:
    """Whether an id is a report's or a list's."""
    return run_role_of(entry_id) is not None
