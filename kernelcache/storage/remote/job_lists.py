"""A job's list: which entries its runs on one kind of machine have used, and when. It is an entry on the remote.

Prefetch reads it for what to fetch, and `prune` for what to keep. It is not signed: a wrong one costs only bandwidth.
"""

import itertools
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgpack

from kernelcache.entries.entry import Entry, size_of
from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX
from kernelcache.entries.record import decode, encode
from kernelcache.entries.run_entries import JOB_LIST, list_key, run_role_of
from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Remote
from kernelcache.support.log import warn_once
from kernelcache.support.threads import side_by_side
from kernelcache.support.units import format_size
from kernelcache.support.unpacking import OverLimit, unpack

MAX_USES = 20_000
# A list that is larger than any that is written here is neither fetched nor unpacked.
_MAX_BYTES, _MAX_ITEMS = 64 * MAX_USES, 1 + 5 * MAX_USES
_FORGET_AFTER_SECONDS = 366 * 86_400
# The "last runs" are this many, of those within a week of the latest. Runs that use the same entries count as one.
_RECENT_RUNS, RECENT_SECONDS = 16, 7 * 86_400
_READERS = 16
# Kinds of machine whose lists are read for one job.
_MAX_LISTS = 64
# The least pause before a list is read back, and for how long a writer whose uses were overwritten tries again.
_PAUSE_SECONDS, RETRY_SECONDS = 0.04, 2.0


class Use(NamedTuple):
    """The latest use of one entry."""

    id: str
    # The length of its record, or 0 if that is not known.
    bytes: int
    time: float
    # It is not, if only another entry's recipe needs it. It is then kept, and not fetched ahead.
    is_looked_up: bool = True


class JobList(NamedTuple):
    """One list, as it was read."""

    machine: str
    # The latest run's first, and each run's in the order of their first use.
    uses: Sequence[Use]
    written: float = 0.0


def read_list(remote: Remote, job: str, machine: str) -> JobList | None:
    """Reads a job's list for one kind of machine. One that is damaged counts as none."""
    return _read(remote, list_key(job, machine).id)


def read_lists(remote: Remote, job: str) -> list[JobList]:
    """Reads a job's lists for every kind of machine, the latest first."""
    listed = remote.entries(list_key(job, "any").id[:SIBLING_PREFIX]).values()
    lists = [_read(remote, each.id) for each in sorted(listed, key=lambda each: -each.time)[:_MAX_LISTS]]
    return sorted(filter(None, lists), key=lambda each: -each.written)


def read_every_list(remote: Remote, job: str) -> tuple[list[JobList], int]:
    """Reads all of a job's lists, however many. Also counts those that cannot be read."""
    list_ids = list(remote.entries(list_key(job, "any").id[:SIBLING_PREFIX]))
    lists = side_by_side(lambda entry_id: _read(remote, entry_id), list_ids, _READERS)
    return list(filter(None, lists)), lists.count(None)


def add_uses(remote: Remote, job: str, machine: str, uses: Sequence[Use], since: float) -> None:
    """Adds uses to a job's list, unless it has a use of each from `since` or later, as another node's of this run.

    Of those who write at the same moment one wins, so each reads the list back, and for a while writes again.
    """
    uses, deadline = uses[:MAX_USES], time.monotonic() + RETRY_SECONDS
    for attempt in itertools.count():
        started, worked_from = time.monotonic(), time.thread_time()
        earlier = read_list(remote, job, machine) or JobList(machine, ())
        times = {use.id: use.time for use in earlier.uses}
        if all(times.get(use.id, -1) >= min(since, use.time) for use in uses):
            return
        _write(remote, job, machine, uses, earlier)
        if time.monotonic() >= deadline:
            return
        # A rival that read before this write needs about as much work to make its own. Those who lost spread out.
        spread = _PAUSE_SECONDS + attempt * (_PAUSE_SECONDS + time.monotonic() - started)
        pause = _PAUSE_SECONDS + time.thread_time() - worked_from + spread * os.urandom(1)[0] / 255
        pause = min(pause, RETRY_SECONDS / 2)
        progress.moved(extra_seconds=pause)
        time.sleep(pause)
        progress.moved()


def _write(remote: Remote, job: str, machine: str, uses: Sequence[Use], earlier: JobList) -> None:
    """Replaces a list with one that has these uses, and then the earlier ones."""
    now, sizes = time.time(), {use.id: use.bytes for use in earlier.uses}
    latest = {use.id: use._replace(bytes=use.bytes or sizes.get(use.id, 0)) for use in uses}
    kept = [use for use in earlier.uses if use.id not in latest and now - use.time < _FORGET_AFTER_SECONDS]
    rows = [(bytes.fromhex(use.id), *use[1:]) for use in [*latest.values(), *kept][:MAX_USES]]
    entry = Entry(
        list_key(job, machine),
        msgpack.packb(rows),
        name=job,
        origin="job",
        role=JOB_LIST,
        # The service keeps the later of two, and another node's clock may be ahead.
        created=max(now, earlier.written + 0.001),
    )
    remote.upload(encode(entry), None, replace=True)


def worth_fetching(lists: Iterable[JobList], limit: int) -> list[Use]:
    """Picks what the last runs looked up, the latest run's first, within a limit on their bytes."""
    chosen: dict[str, Use] = {}
    for each in lists:
        runs = sorted({use.time for use in each.uses}, reverse=True)[:_RECENT_RUNS]
        recent = {moment for moment in runs if runs[0] - moment <= RECENT_SECONDS}
        for use in each.uses:
            if use.is_looked_up and use.time in recent and use.bytes <= limit and use.id not in chosen:
                chosen[use.id] = use
                limit -= use.bytes
    return list(chosen.values())[:MAX_USES]


def read_all(remote: Remote, entry_ids: Iterable[str]) -> dict[str, Sequence[Use]]:
    """Reads the uses of each list among these ids. One that is damaged has none."""
    list_ids = [entry_id for entry_id in entry_ids if run_role_of(entry_id) == JOB_LIST]
    lists = side_by_side(lambda entry_id: _read(remote, entry_id), list_ids, _READERS)
    return {entry_id: each.uses if each else () for entry_id, each in zip(list_ids, lists)}


def _read(remote: Remote, entry_id: str) -> JobList | None:
    # Damage passes in silence: on a bucket mount, a list that another node is writing looks damaged.
    with suppress(DamagedRecord, *MALFORMED):
        try:
            with progress.at_most(_MAX_BYTES):
                data = remote.get(entry_id, use=False)
            return None if data is None else _list_in(decode(data, entry_id).entry)
        except (progress.Oversized, OverLimit) as error:
            warn_once((str(remote.address), JOB_LIST), f"a job's list in {remote.address} is ignored, as {error}.")
    return None


def _list_in(entry: Entry) -> JobList:
    if size_of(entry) > _MAX_BYTES:
        raise OverLimit(f"it is over the limit of {format_size(_MAX_BYTES)}")
    now = time.time()
    return JobList(entry.key.sibling, [_parsed(row, now) for row in unpack(entry.binary, _MAX_ITEMS)], entry.created)


def _parsed(row: tuple[bytes, int, float, bool], now: float) -> Use:
    raw_id, size, moment, is_looked_up = row
    if len(raw_id) != HALF_ID or type(size) is not int or size < 0 or not moment >= 0:
        raise ValueError("it is no use of an entry")
    # A clock that is far ahead must not make every other run look old.
    return Use(raw_id.hex(), size, min(moment, now), bool(is_looked_up))
