"""Takes builds back, or undoes that, on a job's remotes and in this machine's folder."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.envelope import MALFORMED, open_envelope
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.revocations import Revocation, new_revocation
from kernelcache.entries.revoked import Revoked, build_of
from kernelcache.entries.selection import Filter
from kernelcache.entries.signing import only_trusts
from kernelcache.errors import DamagedRecord, KernelCacheError, RefusedRecord
from kernelcache.settings.settings import Settings
from kernelcache.storage.local import revoked as revoked_files
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import revocation_log
from kernelcache.storage.remote.backend import Remote, RemoteFault
from kernelcache.storage.remote.pins import Pins
from kernelcache.storage.store_as_remote import StoreAsRemote
from kernelcache.support.masking import masked
from kernelcache.support.units import encodable
from kernelcache.support.user import user_at_host
from kernelcache.workflows.sharing.known_revocations import fetch_revocations
from kernelcache.workflows.sharing.transfer import RemoteEntries
from kernelcache.workflows.sharing.what_to_revoke import Choice

# How many entries are looked at to tell how a remote is signed.
_SAMPLES = 3


class Outcome(NamedTuple):
    """What came of revoking, or of undoing that."""

    label: str
    caveats: list[str]


class Revoker:
    """Writes revocations to some remotes, or where there are none, to the folder. Faults raise."""

    def __init__(self, settings: Settings, store: Store, remotes: Sequence[RemoteEntries]) -> None:
        self._keys, self._limit = settings.signing_key, settings.max_size
        self._store, self._remotes = store, remotes
        for remote in remotes:
            remote.check_exists()
        # Whether a remote lacks a revocation that this folder has seen there.
        self.has_lost_some = False
        self.revoked = self._read()

    def revoke(self, choice: Choice, reason: str) -> Outcome:
        """Revokes all builds so far of what is chosen, and removes its copies from the store and the remotes.

        A pinned copy stays until the next build replaces it, so that undoing a mistake gives a release back whole.
        """
        now, revoked = time.time(), self.revoked
        # Each is later than any build that followed an earlier revocation, and than one by a clock that is ahead.
        until = {
            entry_id: max([now, *(each.until_for(entry_id) + 1 for each in revoked.standing(entry_id))])
            for entry_id in choice.names
        }
        for row in choice.copies:
            until[row.id] = max(until[row.id], row.created)
        revocation = new_revocation(until, now, user_at_host(), _clean(reason), rule=choice.rule)
        caveats = self._publish(revocation, choice.copies)
        self._store.remove(choice.names.keys() - _pinned_in(StoreAsRemote(self._store, self._limit)))
        for remote in self._remotes:
            try:
                there = {row.id for row in choice.copies if row.remote == remote.place}
                remote.client.remove(there - _pinned_in(remote.client))
            except RemoteFault as fault:
                caveats.append(f"No job will use them, but their copies stay until they are compiled again: {fault}")
        return Outcome(revocation.label, caveats)

    def revoked_part_of(self, choice: Choice) -> Choice:
        """Leaves out of a choice what is not revoked."""
        names = {entry_id: choice.names[entry_id] for entry_id, its in self._standing(choice).items() if its}
        rule = choice.rule if any(each.rule == choice.rule for each in self.revoked.rules()) else None
        return choice._replace(names=names, copies=[row for row in choice.copies if row.id in names], rule=rule)

    def undo(self, choice: Choice, reason: str) -> Outcome:
        """Undoes the revocations of what is chosen, or only the one with its label."""
        standing = [each for its in self._standing(choice).values() for each in its]
        standing += [each for each in self.revoked.rules() if each.rule == choice.rule]
        names = {each.name for each in standing if choice.label in ("", each.label)}
        undoing = new_revocation(
            dict.fromkeys(choice.names, 0.0), time.time(), user_at_host(), _clean(reason), names, choice.rule
        )
        caveats = self._publish(undoing, [])
        if others := sorted({each.label for each in standing if each.name not in names}):
            caveats.append(f"Some are still revoked, by {', '.join(others)}")
        if gone := len(choice.names.keys() - {row.id for row in choice.copies}):
            caveats.append(
                f"No copy is left here of {gone:,}; `kernelcache push` on a node that has one shares it again"
            )
        return Outcome(undoing.label, caveats)

    def _read(self) -> Revoked:
        """Returns what is revoked in the remotes, or where there are none, for the jobs of this folder."""
        folder = self._store.folder
        listed = [each for remote in self._remotes for each in fetch_revocations(folder, remote.client)]
        seen = [each for remote in self._remotes for each in revoked_files.read(folder, remote.place)]
        self.has_lost_some = not {each.body for each in listed}.issuperset(each.body for each in seen)
        if not self._remotes:
            return revoked_files.in_folder(folder, self._keys)
        return Revoked([], [*listed, *seen], self._keys)

    def _standing(self, choice: Choice) -> dict[str, list[Revocation]]:
        builds = {row.id: build_of(row) for row in choice.copies}
        return {entry_id: self.revoked.standing(entry_id, builds.get(entry_id)) for entry_id in choice.names}

    def _publish(self, revocation: Revocation, copies: Sequence[IndexRow]) -> list[str]:
        """Writes a revocation, and returns any doubts whether the nodes will go by it."""
        for remote in self._remotes:
            remote.check_writable()
        self._check_can_sign(copies)
        folder, signed = self._store.folder, [revocation.signed(self._keys)]
        if not self._remotes:
            if signed[0] not in revoked_files.add(folder, revoked_files.HERE, signed):
                raise KernelCacheError(f"the list of revocations in {self._store.place} is full")
            return []
        for remote in self._remotes:
            listed = revocation_log.add(remote.client, signed)
            with suppress(OSError):
                revoked_files.add(folder, remote.place, listed)
        return [
            f"Entries of {remote.place} have another signer. A node that does not trust this key too ignores this"
            for remote in self._remotes
            if self._keys and (theirs := _signers(remote, copies)) and theirs.isdisjoint(self._keys.signers())
        ]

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
        if any(each.signatures for each in self.revoked.all) or any(_signers(each, copies) for each in self._remotes):
            return True
        # The folder may be a service's.
        for entry_id in () if self._remotes else _smallest(copies, ""):
            with suppress(DamagedRecord, *MALFORMED):
                if (data := self._store.read(entry_id, use=False)) and open_envelope(data).signature:
                    return True
        return False


def _pinned_in(place: Remote) -> set[str]:
    return {entry_id for pin in Pins(place).all() for entry_id in pin.ids}


def _signers(remote: RemoteEntries, copies: Iterable[IndexRow]) -> set[bytes]:
    """Names those who claim to have signed a few of a remote's entries."""
    ids = _smallest(copies, remote.place) or _latest(remote)
    return {signer for each in ids for signer in remote.signers(each)}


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
                refusal = str(error) if remote.signers(entry_id) else refusal
    return refusal


def _clean(reason: str) -> str:
    return encodable(masked(" ".join(reason.split())))
