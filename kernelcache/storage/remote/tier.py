"""The remote tier of a cache: checked lookups, and signed uploads."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from kernelcache.entries import record
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import DamagedRecord, IndexRow
from kernelcache.entries.selection import least_recently_used
from kernelcache.events.counters import Counters
from kernelcache.settings.address import Address
from kernelcache.settings.settings import Settings
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import Link
from kernelcache.storage.remote.uploads import Upload, Uploads
from kernelcache.support import forks
from kernelcache.support.table import Table

T = TypeVar("T")

_REMEMBERED_IDS = 4096
# How many of a remote's latest entries a strict miss is compared with. Each may have to be fetched.
_COMPARED = 50
# A folder that the cache looks after is trimmed one shelf at a time, so that no upload takes long. Each is
# measured about this often while uploads add up to its share of the limit.
_SHELVES, _TRIMS = 256, 20

# By address and timeout, so that all caches in a process pay for a dead remote once.
_links: dict[tuple[Address, float], tuple[Link, Uploads]] = {}


class RemoteTier:
    """No method raises for a fault of the remote."""

    def __init__(
        self, address: Address, settings: Settings, counters: Counters, fault: Callable[[str, str], None], *, own: bool
    ) -> None:
        """`own` is for KERNELCACHE_DIR on a network file system, which the cache trims and clears."""
        self.address = address
        self.place = str(address)
        self.own = own
        self._settings = settings
        self._counters = counters
        self._fault = fault
        link = Link(address, settings.remote_timeout)
        self._link, self._uploads = _links.setdefault((address, link.timeout), (link, Uploads(link)))
        # Ids that are there or on their way.
        self._shared: Table[str, bool] = Table(_REMEMBERED_IDS)
        # Ids that hold something bad: the binary that did not load, or None for a bad record.
        self._bad: Table[str, tuple[bytes | None]] = Table(_REMEMBERED_IDS)

    @property
    def trouble(self) -> str:
        return self._link.trouble

    def get(self, entry_id: str, *, touch: bool, insist: bool = False) -> Entry | None:
        """Raises DamagedRecord, and the next upload of that id then replaces what is there."""
        self._shared.discard(entry_id)
        try:
            data = self._ask(lambda remote: remote.get(entry_id, use=touch), None, insist)
            entry = None if data is None else record.decode(data, entry_id, self._settings.signing_key)
        except DamagedRecord:
            self._bad.insert(entry_id, (None,))
            raise
        if entry:
            self._shared.insert(entry_id, True)
            self._link.credit(entry.compile_seconds)
        return entry

    def reject(self, entry: Entry) -> None:
        self._shared.discard(entry.id)
        self._bad.insert(entry.id, (entry.binary,))

    def builds(self, entry_id: str, *, insist: bool) -> list[str]:
        """The ids of the same kernel by any toolchain, the latest first."""
        listed = self._ask(lambda remote: remote.list(entry_id[:HALF_ID]), list[Listed](), insist)
        return [each.id for each in sorted(listed, key=lambda each: -each.time)]

    def rows_near(self, entry_id: str, *, widely: bool) -> list[IndexRow]:
        """As many as come within the timeout. They only explain a miss, so a failure begins no rest."""
        rows: list[IndexRow] = []

        def gather(remote: Remote) -> None:
            for prefix in (entry_id[:HALF_ID], "")[: 1 + widely]:
                for rank, listed in enumerate(sorted(remote.list(prefix), key=lambda each: -each.time)):
                    rows.append(remote.row(listed, self._settings.signing_key, fetch=rank < _COMPARED))
                if rows:
                    return

        if not self.trouble:
            with suppress(RemoteFault):
                self._link.in_time(gather)
        return rows.copy()

    def share(self, entry: Entry) -> None:
        if self._settings.remote_read_only or self._shared.get(entry.id):
            return
        self._shared.insert(entry.id, True)
        replace = self._bad.get(entry.id) not in (None, (entry.binary,))
        self._bad.discard(entry.id)
        data = record.sign(record.encode(entry), entry.id, self._settings.signing_key)
        entry_id = entry.id

        def send(remote: Remote) -> None:
            if remote.put(entry_id, data, replace=replace):
                self._counters.add(uploads=1)
                if self.own:
                    self._trim(remote, entry_id, len(data))

        if len(data) <= record.MAX_RECORD_BYTES:
            self._uploads.add(Upload(send, len(data), self._report_upload))

    def finish_uploads(self) -> None:
        self._uploads.wait()

    def remove(self, entry_ids: Collection[str] | None) -> None:
        """None stands for all. It was asked for, so it takes as long as it takes."""
        if not self._settings.remote_read_only:
            self._uploads.wait()
            self._shared.clear()
            try:
                remote = self._link.remote()
                remote.remove([each.id for each in remote.list()] if entry_ids is None else entry_ids)
            except RemoteFault as fault:
                self._report(fault)

    def _ask(self, action: Callable[[Remote], T], otherwise: T, insist: bool) -> T:
        try:
            return self._link.ask(action, otherwise, insist=insist)
        except RemoteFault as fault:
            self._report(fault)
            return otherwise

    def _report(self, fault: RemoteFault) -> None:
        self._fault(
            self.place,
            f"{fault}. Going on without it for now; see KERNELCACHE_{'DIR' if self.own else 'REMOTE'}. "
            "`kernelcache push` sends what it lacks.",
        )

    def _report_upload(self, fault: RemoteFault) -> None:
        if isinstance(fault, Refusal):
            is_closed = re.search("(?i)read.?only|denied|permi|forbidden", str(fault))
            advice = " If it is meant for reading only, set KERNELCACHE_REMOTE_READ_ONLY=1." * bool(is_closed)
            self._fault(f"upload to {self.place}", f"an upload failed, as {fault}.{advice}")
        else:
            self._report(fault)

    def _trim(self, remote: Remote, added: str, size: int) -> None:
        """By chance, since no process knows what the others have added."""
        share = self._settings.max_size // _SHELVES + 1
        if int.from_bytes(os.urandom(8)) % share < size * _TRIMS:
            rows = [remote.row(listed, fetch=False) for listed in remote.list(added[:2]) if listed.id != added]
            if oldest := least_recently_used(rows, size + sum(row.bytes for row in rows) - share):
                remote.remove([row.id for row in oldest])
                self._counters.add(evictions=len(oldest))


def remote_tiers(
    network: Address | None, settings: Settings, counters: Counters, fault: Callable[[str, str], None]
) -> list[RemoteTier]:
    """`network` is the cache folder, if it is on a network file system."""
    tiers = [RemoteTier(network, settings, counters, fault, own=True)] if network else []
    if settings.remote and str(settings.remote) != str(network):
        tiers.append(
            RemoteTier(settings.remote.with_token(settings.remote_token), settings, counters, fault, own=False)
        )
    return tiers


def _finish() -> None:
    for _, uploads in list(_links.values()):
        uploads.wait()


def _start_child() -> None:
    for link, uploads in _links.values():
        link.start_child()
        uploads.reset()


os.register_at_fork(after_in_child=_start_child)
forks.at_any_exit(_finish)
