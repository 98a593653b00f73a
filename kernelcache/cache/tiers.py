"""Tiers: the places that one cache looks in, each opened when a lookup first gets as far."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelcache.entries.entry import Entry, size_of
from kernelcache.entries.key import Key
from kernelcache.errors import BundleError
from kernelcache.events.event import Event, Events
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.tier import LocalTier
from kernelcache.storage.revocation_watch import RevocationWatch
from kernelcache.storage.tier import Tier
from kernelcache.support.imports import late
from kernelcache.support.log import inform, printable, warn_once
from kernelcache.support.table import Table

if TYPE_CHECKING:
    from kernelcache.storage import bundle as bundle_files
    from kernelcache.storage.local import debts
    from kernelcache.storage.local import prefetched as prefetched_files
    from kernelcache.storage.remote import tier as remote_tier
else:
    bundle_files = late("kernelcache.storage.bundle")
    debts = late("kernelcache.storage.local.debts")
    prefetched_files = late("kernelcache.storage.local.prefetched")
    remote_tier = late("kernelcache.storage.remote.tier")

# More kernels than a large program uses.
TABLE_CAPACITY = 4096
TABLE_BYTES = 256_000_000

# Those that every cache in this process reads, by their place.
added_bundles: "dict[str, bundle_files.Bundle]" = {}


class Tiers:
    """One cache's settings, its table in memory, and the tiers behind that."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = folder = None if settings.disable else choose_folder(settings.directory)
        if folder and folder.network:
            inform(lambda: printable(f"{folder.moved_because}, so it is a remote for {folder.path}"))
        elif folder and folder.moved_because:
            advice = "Set KERNELCACHE_DIR to choose another folder on a local disk."
            warn_once(folder, f"{folder.moved_because}, so kernels are kept in {folder.path}. {advice}")
        self.events = Events(folder)
        self.table: Table[Key, Entry] = Table(TABLE_CAPACITY, TABLE_BYTES)
        # The ids and places of the damaged records that have been reported.
        self.reported: Table[tuple[str, str], bool] = Table(TABLE_CAPACITY)
        # The ids that `run --verify` has counted as hits. Such an entry stays out of the table, and may be read again.
        self.verified: Table[str, bool] = Table(TABLE_CAPACITY)
        # The hits that were counted though nothing had loaded their entries yet, by process and entry id.
        self.untried: Table[tuple[int, str], Event] = Table(TABLE_CAPACITY)
        # A weak reference, as a cache that is dropped frees its store at once.
        remotes = weakref.WeakMethod(self._list_remotes)
        self.revocations = RevocationWatch(folder, settings, lambda: (remotes() or list)())
        self.local = LocalTier(folder, settings.max_size, self.events, self.revocations.check) if folder else None
        self._own_bundles: list[bundle_files.Bundle] | None = None
        self._remotes: list[remote_tier.RemoteTier] | None = None
        self._has_sent_owed = False

    def remember(self, key: Key, entry: Entry, record_bytes: int = 0) -> Entry:
        """Puts an entry in the table, and returns the one that the table holds. Its recipe is in `record_bytes`."""
        return self.table.insert(key, entry, size_of(entry) + record_bytes)

    def send_owed(self) -> None:
        """Begins to send the uploads that earlier processes left owed. It does that once until `close`."""
        if self._has_sent_owed:
            return
        self._has_sent_owed = True
        if self.folder and (self.folder.network or self.settings.remote) and self.folder.may_owe():
            # The import fails where no file can be opened.
            with suppress(OSError):
                due = [ledger.path for ledger in debts.ledgers_of(self.folder, self.settings) if ledger.is_due()]
                for remote in self.remotes if due else ():
                    if remote.sender.ledger.path in due:
                        self.events.note_debt(remote.sender.ledger.path)
                        remote.sender.send_owed()

    def groups(self, *, remotely: bool = True) -> Iterator[Iterable[Tier]]:
        """Yields the tiers that count as equally near: those on this machine, and then each remote alone.

        What has been prefetched from a remote comes just before it, so that taking it costs no listing there.
        """
        if self.local:
            yield _OnThisMachine(self.local, self)
        if remotely:
            for remote in self.remotes:
                yield [self.prefetched(remote.place)]
                yield [remote]

    def all(self) -> "list[LocalTier | bundle_files.Bundle | remote_tier.RemoteTier]":
        """Lists the store, the bundles and the remotes."""
        return [self.local, *self.bundles, *self.remotes] if self.local else []

    def writable(self) -> "list[LocalTier | remote_tier.RemoteTier]":
        """Lists the store and the remotes."""
        return [self.local, *self.remotes] if self.local else []

    def prefetched(self, remote: str) -> "prefetched_files.Prefetched":
        """Returns what has been fetched ahead from one of the remotes."""
        assert self.folder, "a cache with no folder has no remote"
        return prefetched_files.Prefetched(self.folder, remote, self.settings.signing_key, self.revocations.check)

    @property
    def bundles(self) -> "list[bundle_files.Bundle]":
        """Those of the settings that can be read, and those of `add_bundle`."""
        if self.settings.disable or self.settings.config_fault:
            return []
        if self._own_bundles is None:
            self._own_bundles = list(self._open_bundles())
        added = list(added_bundles.values())
        return self._own_bundles + [each.checked_with(self.settings.signing_key) for each in added]

    @property
    def remotes(self) -> list["remote_tier.RemoteTier"]:
        """The cache folder if it is on a network file system, and the remote of the settings."""
        if self._remotes is None:
            if self.folder is None or self.settings.config_fault or not (self.folder.network or self.settings.remote):
                return []
            try:
                remote_tiers = remote_tier.remote_tiers
            except OSError as error:
                self.events.fault("sharing", f"no remote can be used: {error.strerror}.")
                return []
            self._remotes = remote_tiers(self.folder, self.settings, self.events, self.revocations.check)
        return self._remotes

    def close(self) -> None:
        """Closes the tiers that have been opened, and empties the table."""
        for remote in self._remotes or ():
            remote.close()
        if self.local:
            self.local.close()
        self._own_bundles = None
        self._has_sent_owed = False
        self.revocations.forget()
        self.table.clear()
        self.events.counters.close()

    def _list_remotes(self) -> list["remote_tier.RemoteTier"]:
        return self.remotes

    def _open_bundles(self) -> "Iterator[bundle_files.Bundle]":
        for path in self.settings.bundles:
            try:
                yield bundle_files.Bundle(path, self.settings.signing_key)
            except BundleError as error:
                self.events.fault(path, f"{error}. Going on without it; see KERNELCACHE_BUNDLES.")


class _OnThisMachine:
    """The store and the bundles. A hit in the store opens no bundle, whose index may be large."""

    def __init__(self, local: LocalTier, tiers: Tiers) -> None:
        self._local = local
        self._tiers = tiers

    def __iter__(self) -> Iterator[Tier]:
        yield self._local
        yield from self._tiers.bundles
