"""The uploads that a cache folder owes to each remote.

A debt is a file. It is made before its entry is stored and removed once the remote has that, so it outlasts any outage
and any end of its process. Whoever stores or sends the entry holds the file's lock.
"""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import xxhash

from kernelcache.entries.envelope import open_envelope
from kernelcache.entries.record import Record
from kernelcache.entries.signing import only_trusts
from kernelcache.settings.address import Address
from kernelcache.settings.folder import OWED, Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.store import Store
from kernelcache.support.files import (
    abandoned_drafts,
    age_of,
    draft_in,
    is_same_file,
    locked,
    names_in,
    open_file,
    remove_file,
)

# For a record that is too large for the remote or the link. No other failure ends a debt.
MAX_TRIES = 10
# For a remote that is no longer used, or never lets this node write.
_MAX_AGE_SECONDS = 30 * 24 * 3600
# After so many setbacks in a row, jobs leave a ledger alone for a rest, which doubles with each further one.
_PROMPT_TRIES, _FIRST_REST_SECONDS, _MAX_REST_SECONDS = 3, 30.0, 300.0
_SETBACKS = "setbacks"
_REPAIR = "-repair"
_NAME = re.compile(rf"([0-9a-f]{{64}})-([0-9a-f]{{32}})-([0-9]{{1,12}})({_REPAIR})?")
# One URL can stand for several remotes. These choose among them, and unlike credentials they are not rotated.
_PLACING_OPTIONS = ("account", "db", "endpoint", "endpoint_url")
_PLACING_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_PROFILE", "AWS_DEFAULT_PROFILE"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}


class Debt(NamedTuple):
    """One record that a remote is owed. No method raises."""

    path: str
    entry_id: str
    # Another record with this id, such as one that has since been imported, is not owed.
    checksum: str
    size: int
    # Whether what the remote has under this id is bad.
    is_repair: bool

    def is_for(self, record: Record) -> bool:
        """Whether this is the record that is owed."""
        return _checksum_of(record) == self.checksum

    @contextmanager
    def taken(self) -> Iterator[bool]:
        """Keeps others from the debt during a block. It gives False if the debt has ended, or another has taken it."""
        with ExitStack() as stack:
            is_ours = False
            with suppress(OSError):
                file = stack.enter_context(open_file(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
                is_ours = stack.enter_context(locked(file, seconds=0)) and is_same_file(file, self.path)
            yield is_ours

    def is_free(self) -> bool:
        """Whether it is still owed, and nobody is sending it."""
        with self.taken() as is_ours:
            return is_ours

    def end(self) -> None:
        """Removes the debt."""
        remove_file(self.path)

    def note_too_large(self) -> bool:
        """Counts a try that failed for the record's size, and returns whether the debt has ended for that."""
        if is_last := _add_one_to(self.path) >= MAX_TRIES:
            self.end()
        return is_last


class Ledger:
    """What one cache folder owes to one remote. No method raises."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name
        self.path = os.path.join(folder.root, OWED, name)
        self._setbacks = os.path.join(self.path, _SETBACKS)

    def debts(self) -> list[Debt]:
        """Lists the debts, including those that are being sent."""
        return _debts_in(self.path)

    def debt_for(self, record: Record, *, is_repair: bool) -> Debt:
        """Names a record's debt, whether or not it has been noted."""
        entry_id, checksum, size = record.entry.id, _checksum_of(record), len(record.data)
        name = f"{entry_id}-{checksum}-{size}{_REPAIR if is_repair else ''}"
        return Debt(os.path.join(self.path, name), entry_id, checksum, size, is_repair)

    @contextmanager
    def noting(self, debt: Debt) -> Iterator[None]:
        """Notes a debt, and keeps others from it during the block that stores its entry."""
        with ExitStack() as stack:
            with suppress(OSError):
                # A draft is locked from the start.
                _, draft = stack.enter_context(draft_in(self._folder.make(OWED, self._name)))
                self._folder.share(draft)
                os.replace(draft, debt.path)
            yield

    def is_due(self) -> bool:
        """Whether a job should send what is owed."""
        # Whoever cannot remove a debt would send it in every job.
        if not any(map(_NAME.fullmatch, names_in(self.path))) or not os.access(self.path, os.W_OK):
            return False
        with suppress(OSError):
            setbacks = os.stat(self._setbacks)
            if (beyond := setbacks.st_size - _PROMPT_TRIES) >= 0:
                rest = min(_FIRST_REST_SECONDS * 2 ** min(beyond, 20), _MAX_REST_SECONDS)
                return abs(time.time() - setbacks.st_mtime) >= rest
        return True

    def note_setback(self) -> None:
        """Notes that sending old debts has cost a job a timeout, or an upload that was refused."""
        with suppress(OSError):
            self._folder.open(self._setbacks).close()
        _add_one_to(self._setbacks)

    def note_success(self) -> None:
        """Notes that the remote has taken an upload."""
        remove_file(self._setbacks)

    def settle(self, entry_ids: Collection[str]) -> None:
        """Ends the debts of entries that the remote is known to have."""
        for debt in self.debts():
            if debt.entry_id in entry_ids:
                debt.end()


def ledger_for(folder: Folder, address: Address, settings: Settings) -> Ledger:
    """Returns a remote's ledger. Jobs that sign and jobs that do not each send only their own kind's entries."""
    place: list[object] = [str(address), settings.signing_key is not None]
    place += sorted((name, secret.value) for name, secret in address.options if name in _PLACING_OPTIONS)
    place += [os.environ.get(name, "") for name in _PLACING_VARIABLES.get(address.scheme, ())]
    if address.scheme == "az":
        in_string = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").lower()
        place += [address.user and address.user.value, *re.findall("(?:accountname|endpoint)=([^;]*)", in_string)]
    return Ledger(folder, xxhash.xxh3_128_hexdigest(ascii(place).encode()))


def ledgers_of(folder: Folder, settings: Settings) -> list[Ledger]:
    """Returns the ledgers of the remotes that a job with these settings uploads to."""
    addresses = folder.remotes(settings.remote) if may_upload(settings) else []
    return [ledger_for(folder, address, settings) for address in addresses]


def may_upload(settings: Settings) -> bool:
    """Whether a job with these settings shares what it compiles."""
    return not (settings.remote_read_only or settings.config_fault or only_trusts(settings.signing_key))


def count_in(path: str) -> int:
    """Counts the entries that are owed in a ledger's folder."""
    return len({debt.entry_id for debt in _debts_in(path)})


def sweep(store: Store) -> None:
    """Ends the debts that are too old, or whose entries have left the store. Raises StoreFault as the store does."""
    root = os.path.join(store.folder.root, OWED)
    for path in (os.path.join(root, name) for name in names_in(root)):
        abandoned_drafts(path, delete=True)
        for debt in _debts_in(path):
            with debt.taken() as is_ours:
                if is_ours and (age_of(debt.path) > _MAX_AGE_SECONDS or not store.ids(debt.entry_id)):
                    debt.end()
        if age_of(path) > _MAX_AGE_SECONDS:
            Ledger(store.folder, os.path.basename(path)).note_success()
            with suppress(OSError):
                os.rmdir(path)


def _debts_in(path: str) -> list[Debt]:
    matches = filter(None, map(_NAME.fullmatch, names_in(path)))
    return [Debt(os.path.join(path, each[0]), each[1], each[2], int(each[3]), bool(each[4])) for each in matches]


def _checksum_of(record: Record) -> str:
    return open_envelope(record.data).checksum.hex()


def _add_one_to(path: str) -> int:
    """Adds one to a count that is a file's length, and returns it. Many processes can do that at once."""
    with suppress(OSError), open_file(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK) as file:
        file.write(b".")
        return file.tell()
    return 0
