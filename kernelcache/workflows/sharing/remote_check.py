"""Downloads and checks every entry of a remote, as a job with these settings would."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kernelcache.entries.entry import Entry, as_stream, contents_of
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import decode
from kernelcache.entries.selection import Filter
from kernelcache.entries.signing import Keys
from kernelcache.errors import DamagedRecord, RefusedRecord, UnreadableRecord
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE
from kernelcache.support.blob import Scratch
from kernelcache.support.threads import side_by_side
from kernelcache.workflows.sharing.transfer import Progress, RemoteEntries


class RemoteCheck(NamedTuple):
    """What a check has found."""

    checked: int
    damaged: list[tuple[IndexRow, str]]
    # The ids of those of them that only lack a signature which this machine trusts.
    refused: set[str]


def check_remote(
    shared: RemoteEntries, keys: Keys | None, scratch: Scratch, more: Callable[[Entry], str], progress: Progress
) -> RemoteCheck:
    """`more` says what else is wrong with a sound entry, or "". Raises UnreadableRecord if one cannot be checked."""
    client, rows = shared.client, shared.select(Filter())
    refused: list[str] = []

    def problem_of(row: IndexRow) -> str:
        try:
            if (data := client.get(row.id, use=False, scratch=scratch)) is None:
                # The service holds a damaged record back. Otherwise it has just been removed.
                return "the service finds it damaged" if client.read_part(row.id, 0, 1) else ""
            entry = decode(data, row.id, keys).entry
            # A large entry's files are unpacked only on demand.
            for content in contents_of(entry).values():
                deque(as_stream(content).chunks(), maxlen=0)
            return more(entry)
        except UnreadableRecord:
            raise
        except DamagedRecord as damage:
            if isinstance(damage, RefusedRecord):
                refused.append(row.id)
            return str(damage)

    problems = side_by_side(problem_of, rows, REQUESTS_AT_ONCE, lambda each: progress(each, "Verifying", len(rows)))
    bad = [row for row, problem in zip(rows, problems) if problem]
    damaged = list(zip(shared.described(bad), filter(None, problems)))
    return RemoteCheck(len(rows), damaged, set(refused))
