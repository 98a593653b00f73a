"""Writes a run's report as JSON, within the limits that every reader holds it to."""

import json
import os

from kernelcache.errors import KernelCacheError
from kernelcache.events.report import RunReport
from kernelcache.settings.folder import can_write
from kernelcache.support.files import draft_in
from kernelcache.support.limits import cause_of

MAX_BYTES = 64 << 20


def report_bytes(report: RunReport, indent: int | None = None) -> bytes:
    """Returns a report's JSON. Past the limit, it lists fewer of its events and comparisons."""
    count = max(len(report.events), len(report.verify.entries if report.verify else ()))
    while len(data := json.dumps(report.to_json(), indent=indent).encode()) >= MAX_BYTES and count:
        report = report.cut_to(count := count // 2)
    return data


def write(path: str, report: RunReport) -> str:
    """Writes the file of `run --report`, whole or not at all. Returns why it could not, or ""."""
    data = report_bytes(report, indent=1) + b"\n"
    try:
        if is_a_stream(path):
            # Opened anew, these would have an offset of their own in a file that the shell has redirected them to.
            ours = {"/dev/stdout": 1, "/dev/stderr": 2}.get(path)
            with open(ours or path, "ab", closefd=not ours) as stream:
                stream.write(data)
            return ""
        os.makedirs(folder := os.path.dirname(path := os.path.realpath(path)), exist_ok=True)
        with draft_in(folder) as (file, draft):
            file.write(data)
            file.flush()
            os.replace(draft, path)
    except OSError as error:
        return f"the report cannot be written to {path}: {cause_of(error)}"
    return ""


def check_destination(path: str) -> None:
    """Raises before the job starts, and not after days of it, if its report cannot go there."""
    if os.path.isdir(path):
        raise KernelCacheError(f"the report cannot be written to {path}: it is a folder")
    if not is_a_stream(path) and not can_write(os.path.dirname(os.path.realpath(path))):
        raise KernelCacheError(f"the report cannot be written to {path}: its folder is read-only")
    if not is_a_stream(path) and os.path.exists(path) and not may_be_a_report(path):
        raise KernelCacheError(f"{path} is not a report, so it is not overwritten; choose another name")


def is_a_stream(path: str) -> bool:
    """Whether it is such as a pipe or /dev/stdout, which a rename would destroy."""
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or (os.path.exists(path) and not os.path.isfile(path))


def may_be_a_report(path: str) -> bool:
    """Whether a file is empty or JSON, and not such as a script."""
    with open(path, "rb") as file:
        return path.lower().endswith(".json") or file.read(1) in (b"", b"{")
