"""Takes builds back, or undoes that, on a job's remotes and in this machine's folder."""

import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from kernelcache.entries.envelope import MALFORMED, open_envelope, signature_in
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import ID
from kernelcache.entries.revocations import Revocation, Revoked, new_revocation
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter, resolve_id
from kernelcache.entries.signing import only_trusts
from kernelcache.errors import ArgumentError, DamagedRecord, KernelCacheError, RefusedRecord
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local import revoked as revoked_files
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import revocation_log
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.support.masking import masked
from kernelcache.support.units import encodable, tidy
from kernelcache.support.user import user_name
from kernelcache.workflows.sharing.known_revocations import known_revocations
from kernelcache.workflows.sharing.transfer import RemoteEntries

# How many entries are looked at to tell how a remote is signed.
_SAMPLES = 3


class Outcome(NamedTuple):
    """What came of revoking."""

    label: str
    # Why copies stay in a remote.
    faults: list[str]


class RevokedIds:
    """The ids that have a revoked build, as a Listing."""

    place = "the list of revocations"

    def __init__(self, revoked: Revoked) -> None:
        self._ids = sorted(revoked.ids())

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`."""
        return [each for each in self._ids if each.startswith(prefix)]


class Revoker:
    """The places in which builds are looked for, and revoked. A bundle is only looked in. Faults raise."""

    def __init__(self, settings: Settings, store: Store, remotes: Sequence[RemoteEntries], bundles: BundleSet) -> None:
        self._keys = settings.signing_key
        self._store, self._remotes, self._bundles = store, remotes, bundles
        for remote in remotes:
            remote.check_exists()

    @cached_property
    def revoked(self) -> Revoked:
        """What had been revoked before."""
        return known_revocations(self._store.folder, self._keys, [remote.client for remote in self._remotes])

    def resolve(self, text: str) -> str:
        """Returns the id that a user means. A whole id need not be here, as it may be only in nodes' stores."""
        if not ID.fullmatch(entry_id := tidy(text).lower()):
            entry_id = resolve_id(text, self._store, self._bundles, *self._remotes, RevokedIds(self.revoked))
        if is_run_data(entry_id):
            raise ArgumentError(f"{entry_id[:8]} is no build, but a report, a list or a pin")
        return entry_id

    def ids_under(self, label: str) -> list[str]:
        """Lists the entries that the revocation with a label still revokes."""
        revoked = self.revoked
        return [entry_id for entry_id in revoked.ids() if any(it.label == label for it in revoked.standing(entry_id))]

    def matching(self, wanted: Filter) -> list[IndexRow]:
        """Lists every copy of the entries that match."""
        here = wanted.select(row for row in (*self._store.rows(), *self._bundles.rows()) if not is_run_data(row.id))
        return [*here, *(row for remote in self._remotes for row in remote.described(remote.select(wanted)))]

    def copies_of(self, entry_ids: Collection[str]) -> list[IndexRow]:
        """Lists every copy of these entries."""
        here = [row for place in (self._store, self._bundles) for each in entry_ids for row in place.rows(each)]
        return [*here, *(row for remote in self._remotes for row in remote.rows_of(entry_ids))]

    def revoke(self, entry_ids: Collection[str], copies: Sequence[IndexRow], reason: str) -> Outcome:
        """Revokes all builds so far of these entries, and removes their `copies`."""
        now = time.time()
        # Each is later than any build that followed an earlier revocation, and than one by a clock that is ahead.
        until = {entry_id: max(now, self.revoked.until(entry_id) + 1) for entry_id in entry_ids}
        for row in copies:
            until[row.id] = max(until[row.id], row.created)
        self._publish(revocation := new_revocation(until, now, _who(), _clean(reason)), copies)
        self._store.remove(entry_ids)
        faults = []
        for remote in self._remotes:
            try:
                remote.client.remove([row.id for row in copies if row.remote == remote.place])
            except RemoteFault as fault:
                faults.append(str(fault))
        return Outcome(revocation.label, faults)

    def undo(self, entry_ids: Collection[str], reason: str, only: str = "") -> None:
        """Undoes the revocations of these entries, or `only` the one with that label."""
        standing = (each for entry_id in entry_ids for each in self.revoked.standing(entry_id))
        names = {each.name for each in standing if only in ("", each.label)}
        self._publish(new_revocation(dict.fromkeys(entry_ids, 0.0), time.time(), _who(), _clean(reason), names), [])

    def _publish(self, revocation: Revocation, copies: Sequence[IndexRow]) -> None:
        for remote in self._remotes:
            remote.check_writable()
        self._check_can_sign(copies)
        signed = [revocation.signed(self._keys)]
        for remote in self._remotes:
            revocation_log.add(remote.client, signed)
        for place in (revoked_files.HERE, *(remote.place for remote in self._remotes)):
            held = revoked_files.add(self._store.folder, place, signed)
            if not (self._remotes or revocation.body in {each.body for each in held}):
                raise KernelCacheError(f"the list of revocations in {self._store.place} is full")

    def _check_can_sign(self, copies: Sequence[IndexRow]) -> None:
        """Raises where the nodes would ignore what this machine writes, as far as that can be told here."""
        if only_trusts(self._keys) or (self._keys is None and self._is_signed_anywhere(copies)):
            raise KernelCacheError(
                "entries here are signed, so only a signer can revoke one, or undo that; "
                "set KERNELCACHE_PRIVATE_KEY or KERNELCACHE_SIGNING_KEY"
            )
        for remote in self._remotes if self._keys else ():
            # What is to be revoked may itself be signed with a key that is no longer trusted.
            if _refusal_of_all(remote, _smallest(copies, remote.place)) and (
                refusal := _refusal_of_all(remote, _latest(remote))
            ):
                raise KernelCacheError(f"this machine's key refuses an entry of {remote.place}, as {refusal}")

    def _is_signed_anywhere(self, copies: Sequence[IndexRow]) -> bool:
        if self.revoked.is_signed:
            return True
        for remote in self._remotes:
            for entry_id in _smallest(copies, remote.place) or _latest(remote):
                if signature_in(partial(remote.client.read_part, entry_id)):
                    return True
        # The folder may be a service's.
        for entry_id in () if self._remotes else _smallest(copies, ""):
            with suppress(DamagedRecord, *MALFORMED):
                if (data := self._store.read(entry_id, use=False)) and open_envelope(data).signature:
                    return True
        return False


def _smallest(copies: Iterable[IndexRow], remote: str) -> list[str]:
    """Picks a few entries to tell how a remote is signed by."""
    return [row.id for row in sorted(copies, key=lambda row: row.bytes) if row.remote == remote][:_SAMPLES]


def _latest(remote: RemoteEntries) -> list[str]:
    return [row.id for row in sorted(remote.select(Filter()), key=lambda row: -row.last_used)][:_SAMPLES]


def _refusal_of_all(remote: RemoteEntries, entry_ids: Sequence[str]) -> str:
    """Says why this machine refuses the signed ones of these entries, or returns "" if it takes any."""
    refusal = ""
    for entry_id in entry_ids:
        with suppress(DamagedRecord):
            try:
                if remote.get(entry_id):
                    return ""
            except RefusedRecord as error:
                refusal = str(error) if signature_in(partial(remote.client.read_part, entry_id)) else refusal
    return refusal


def _who() -> str:
    return encodable(f"{user_name()}@{os.uname().nodename}")


def _clean(reason: str) -> str:
    return encodable(masked(" ".join(reason.split())))
