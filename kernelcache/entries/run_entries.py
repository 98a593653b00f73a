"""The keys under which a remote holds run reports. They are memos, so that every kind of remote can."""

from kernelcache.entries.key import HALF_ID, Key

ORIGIN = "run"


def report_key(job: str, run_id: str) -> Key:
    """Makes a report's key. The ids of all reports start alike, and those of one job's for longer."""
    return Key({"run report": "1"}, toolchain=job, sibling=run_id)


REPORT_PREFIX = report_key("", "").id[:HALF_ID]


def is_report(entry_id: str) -> bool:
    """Whether an id is a run report's, which is no part of the cache's contents."""
    return entry_id.startswith(REPORT_PREFIX)
