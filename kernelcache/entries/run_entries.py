"""The keys under which a remote holds run reports and jobs' lists. They are memos, so that every kind of remote can.

They are no part of the cache's contents. No job loads one, so no signature is asked of them, and a node that cannot
sign can still write them.
"""

from kernelcache.entries.key import HALF_ID, Key
from kernelcache.support.units import encodable

ORIGIN = "run"


def report_key(job: str, run_id: str) -> Key:
    """Makes a report's key. The ids of all reports start alike, and those of one job's for longer."""
    return Key({"run report": "1"}, toolchain=job, sibling=run_id)


def list_key(job: str, machine: str) -> Key:
    """Makes the key of a job's list. The ids of all lists start alike, and those of one job's for longer."""
    return Key({"list": "what a job has used"}, toolchain=encodable(job), sibling=machine)


REPORT_PREFIX = report_key("", "").id[:HALF_ID]
_LIST_PREFIX = list_key("", "").id[:HALF_ID]


def is_report(entry_id: str) -> bool:
    """Whether an id is a run report's."""
    return entry_id.startswith(REPORT_PREFIX)


def is_job_list(entry_id: str) -> bool:
    """Whether an id is that of a job's list."""
    return entry_id.startswith(_LIST_PREFIX)


def is_run_data(entry_id: str) -> bool:
    """Whether an id is a report's or a list's."""
    return is_report(entry_id) or is_job_list(entry_id)
