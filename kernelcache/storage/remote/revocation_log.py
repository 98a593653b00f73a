"""A remote's revocations. A job reads them all with one request, and two people who revoke at once lose none.

Each revocation is first stored as an entry of its own. Its writer then copies all of those into the list, and looks
again afterwards, until the list lacks none. So whoever writes over another's list also mends it.
"""

import random
import time
from collections.abc import Iterable
from contextlib import suppress

from kernelcache.entries.revocations import (
    LIST_ID,
    MAX_LIST_BYTES,
    Revocation,
    merged,
    record_of,
    revocations_in,
)
from kernelcache.entries.run_entries import REVOCATIONS_PREFIX, revocations_key
from kernelcache.errors import DamagedRecord, UnreadableRecord
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.support.threads import side_by_side
from kernelcache.support.units import format_size

_MAX_WRITES = 20


class ForRun:
    """A remote that `kernelcache run` asks for its job. A fault is left for the job's own lookups to meet."""

    def __init__(self, breaker: CircuitBreaker) -> None:
        self.place = str(breaker.address)
        self._breaker = breaker

    def revocations(self) -> list[Revocation] | None:
        """Returns its revocations, or None if it does not answer."""
        with suppress(RemoteFault):
            return self._breaker.in_time(read)
        return None


def read(remote: Remote) -> list[Revocation]:
    """Returns the revocations, unchecked. Raises RemoteFault."""
    if (listed := _list_in(remote, LIST_ID)) is not None:
        return listed
    # The list is damaged, or on a bucket mount, is being written.
    return _single_ones(remote, but=[])


def read_thoroughly(remote: Remote) -> tuple[list[Revocation], bool]:
    """Returns the revocations, with any that the list has lost, and whether it is sound and has them all."""
    listed = _list_in(remote, LIST_ID)
    together = merged(listed or [], _single_ones(remote, but=listed or []))
    return together, together == listed


def add(remote: Remote, revocations: list[Revocation]) -> list[Revocation]:
    """Adds revocations or signatures, mends the list, and returns all that the remote then has. Raises RemoteFault."""
    _check_room(remote, merged(read(remote), revocations), revocations)
    for each in revocations:
        remote.put(_id_of(each), record_of([each], each.name), replace=True)
    for attempt in range(_MAX_WRITES):
        found, is_whole = read_thoroughly(remote)
        _check_room(remote, together := merged(found, revocations), revocations)
        if is_whole and together == found:
            return together
        remote.put(LIST_ID, record_of(together), replace=True)
        time.sleep(random.SystemRandom().uniform(0, 0.02 * attempt))
    raise remote.fault(Refusal, "its list of revocations does not keep what is written to it")


def _check_room(remote: Remote, together: list[Revocation], new: list[Revocation]) -> None:
    if not {each.body for each in together}.issuperset(each.body for each in new):
        raise remote.fault(Refusal, f"its list of revocations would pass the limit of {format_size(MAX_LIST_BYTES)}")


def _single_ones(remote: Remote, but: Iterable[Revocation]) -> list[Revocation]:
    ids = sorted(remote.entries(REVOCATIONS_PREFIX).keys() - {LIST_ID, *map(_id_of, but)})
    lists = side_by_side(lambda entry_id: _list_in(remote, entry_id), ids, REQUESTS_AT_ONCE)
    return merged([], (each for listed in lists for each in listed or ()))


def _list_in(remote: Remote, entry_id: str) -> list[Revocation] | None:
    """Returns the revocations in one entry, or None if it is damaged."""
    try:
        with progress.at_most(2 * MAX_LIST_BYTES):
            data = remote.get(entry_id, use=False)
        return [] if data is None else revocations_in(data, entry_id)
    except UnreadableRecord as shortage:
        raise remote.fault(RemoteFault, f"its revocations are not known, as {shortage}") from None
    except DamagedRecord:
        return None


def _id_of(revocation: Revocation) -> str:
    return revocations_key(revocation.name).id
