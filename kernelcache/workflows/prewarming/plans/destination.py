"""Destination: the remote and the bundle that a plan is built into, or checked against."""

import base64
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from kernelcache.entries.envelope import open_envelope
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import Record
from kernelcache.entries.revocations import record_of
from kernelcache.entries.revoked import Revoked
from kernelcache.errors import ArgumentError, BundleError
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle import Bundle, check_destination, real_path, write_bundle
from kernelcache.storage.local import revoked as revoked_files
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.support.rehearsal import GRAPH_HITS_VARIABLE
from kernelcache.workflows.prewarming.plans.cells import Cell, Order
from kernelcache.workflows.prewarming.plans.signed import check_keys, is_signed
from kernelcache.workflows.prewarming.plans.variables import variables_of
from kernelcache.workflows.sharing.known_revocations import known_revocations
from kernelcache.workflows.sharing.transfer import RemoteEntries


class Written(NamedTuple):
    """How many entries a bundle has got, and how many were left out of it as revoked."""

    entries: int
    revoked: int


class Destination:
    """Where a plan's entries are to be. Making one raises KernelCacheError if that cannot work."""

    def __init__(self, settings: Settings, output: str | None, *, is_a_check: bool, is_on_ray: bool) -> None:
        self._output, self._is_a_check, self._is_on_ray = output, is_a_check, is_on_ray
        self._folder = choose_folder(settings.directory)
        # A build that only reads the remote does without it while it is down.
        self._needs_remote = is_a_check or not settings.remote_read_only
        self._signed_place = ""
        self._keys = settings.signing_key
        self._remote = settings.remote and RemoteEntries(settings.remote, settings)
        if settings.disable:
            raise ArgumentError("KERNELCACHE_DISABLE is set, so a plan can be neither built nor checked")
        bundles = self._to_check(settings) if is_a_check else self._to_build_on(settings)
        if self._remote and self._has_signed_remote():
            self._signed_place = self._remote.place
        # Ray's workers may have keys that the driver lacks.
        if not is_on_ray:
            check_keys(self._keys, self._signed_place, is_a_check=is_a_check)
        revoked = self._revoked()
        self._revocations = base64.b64encode(record_of(filter(revoked.trusts, revoked.all)).read()).decode()
        remote = None if is_a_check and output else settings.remote
        self._variables = variables_of(settings._replace(bundles=bundles, remote=remote))
        if is_a_check:
            self._variables["KERNELCACHE_REMOTE_READ_ONLY"] = "1"
        # A graph's hit hides its kernels, which a new bundle is to have too.
        if is_a_check or not output or self._earlier():
            self._variables[GRAPH_HITS_VARIABLE] = "1"

    def order_for(self, cell: Cell, folder: str, own_bundle: str) -> Order:
        """Makes a cell's order. If it is built on this machine for a bundle, it leaves its entries in `own_bundle`."""
        bundle = self._output if self._is_a_check else self._output and not self._is_on_ray and own_bundle
        return Order(
            cell, folder, self._variables, self._is_a_check, bundle or "", self._revocations, self._signed_place
        )

    def why_not_arrived(self, ids: Sequence[str]) -> str:
        """Says why a worker's entries are not in the remote, or returns "". A folder may be another one there."""
        if not (self._is_on_ray and self._remote and ids):
            return ""
        try:
            is_there = ids[-1] in self._remote.client.entries(ids[-1][:HALF_ID])
        except RemoteFault as fault:
            return str(fault)
        return "" if is_there else f"its worker has written to a {self._remote.place} that is not the driver's"

    def write(self, built: Sequence[tuple[Order, Sequence[str]]]) -> Written | None:
        """Adds the entries of some cells to the bundle, unless all have come to nothing. With no cell it is written."""
        if self._is_a_check or not self._output or (built and not any(ids for _, ids in built)):
            return None
        revoked, left_out = self._revoked(), list[str]()

        def unrevoked(records: Iterator[Record]) -> Iterator[Record]:
            for record in records:
                if revoked.of(record.entry):
                    left_out.append(record.entry.id)
                else:
                    yield record

        with ExitStack() as stack:
            # Shards may end together. Not every file system has locks.
            with suppress(OSError):
                folder = os.open(os.path.dirname(real_path(self._output)), os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
            places = {entry_id: order.bundle for order, ids in built for entry_id in ids}
            return Written(write_bundle(self._output, unrevoked(self._records(places)), self._keys), len(left_out))

    def _revoked(self) -> Revoked:
        """Returns what is revoked now, in the remote and in this machine's folder."""
        try:
            if self._remote:
                return known_revocations(self._folder, self._keys, self._remote.client)
        except RemoteFault:
            if self._needs_remote:
                raise
        return revoked_files.in_folder(self._folder, self._keys)

    def _has_signed_remote(self) -> bool:
        try:
            return bool(self._keys is None and self._remote and is_signed(self._remote))
        except RemoteFault:
            if self._needs_remote:
                raise
        return False

    def _to_check(self, settings: Settings) -> tuple[str, ...]:
        bundles = (self._output,) if self._output else settings.bundles
        if not (bundles or self._remote):
            raise ArgumentError("there is nothing to check; set KERNELCACHE_REMOTE or KERNELCACHE_BUNDLES, or give -o")
        for path in bundles:
            Bundle(path)
        if self._remote and not self._output:
            self._remote.check_exists()
            self._remote.client.probe()
        return bundles

    def _to_build_on(self, settings: Settings) -> tuple[str, ...]:
        if self._remote and (self._is_on_ray or not self._output):
            self._remote.check_writable()
        elif self._is_on_ray:
            raise ArgumentError("the tasks of --ray meet only in a remote; set KERNELCACHE_REMOTE")
        elif not self._output:
            raise ArgumentError("a plan is built into a remote or a bundle; set KERNELCACHE_REMOTE, or give -o FILE")
        if self._remote and not settings.remote_read_only:
            self._remote.client.probe()
        if not self._output:
            return settings.bundles
        check_destination(self._output)
        try:
            earlier = self._earlier()
            signatures = [bool(open_envelope(each.data).signature) for each in (earlier.records() if earlier else ())]
        except BundleError as error:
            raise BundleError(f"{error}. A plan keeps what its bundle holds; remove it, or give another -o") from None
        self._signed_place = self._output if any(signatures) else ""
        others = tuple(path for path in settings.bundles if path != self._output)
        return (self._output, *others) if earlier and not self._is_on_ray else others

    def _earlier(self) -> Bundle | None:
        """Opens the bundle as an earlier build has left it, if it holds anything. Raises BundleError."""
        if not (self._output and os.path.isfile(self._output) and os.path.getsize(self._output)):
            return None
        return bundle if (bundle := Bundle(self._output, self._keys)).ids() else None

    def _records(self, places: dict[str, str]) -> Iterator[Record]:
        """Yields the cells' records, each from its cell's bundle or else the remote, among those that were there."""
        earlier, opened = self._earlier(), dict[str, Bundle]()
        for entry_id in sorted({*places, *(earlier.ids() if earlier else ())}):
            if entry_id not in places:
                yield from earlier.records([entry_id]) if earlier else ()
            elif path := places[entry_id]:
                if path not in opened:
                    opened[path] = Bundle(path)
                yield from opened[path].records([entry_id])
            elif record := self._remote and self._remote.get(entry_id):
                yield record
            else:
                raise BundleError(f"{self._output} is not written, as entry {entry_id[:8]} has left the remote")
