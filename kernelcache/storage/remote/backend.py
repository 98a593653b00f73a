"""What a remote is to the cache: records by id. The back ends are in `backends`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from kernelcache.entries.entry import Entry
from kernelcache.entries.envelope import sign
from kernelcache.entries.index_row import IndexRow, decode_index, encode_index
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import Record
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.signing import Keys
from kernelcache.errors import DamagedRecord, KernelCacheError, UnreadableRecord
from kernelcache.settings.address import BACK_ENDS, Address
from kernelcache.storage.remote.headers import read_description
from kernelcache.support.blob import Blob, NoRoom, Scratch
from kernelcache.support.imports import import_now
from kernelcache.support.job_signals import Interrupted
from kernelcache.support.limits import cause_of

# How long a client waits on a silent connection. A job has stopped waiting for it long before.
SOCKET_TIMEOUT_SECONDS = 10.0
# How many idle connections a client keeps: as many as `-j` allows.
MAX_CONNECTIONS = 256
# Of a command or a listing that makes a request for each entry.
REQUESTS_AT_ONCE = 16
_MAX_CAUSE = 300

# Gets an id and its unchecked record, or None if the batch has none for it. Returns whether the batch is to go on.
Taker = Callable[[str, Blob | None], bool]


class RemoteFault(KernelCacheError):
    """A remote cannot do what was asked. The message names the cause, and holds no credential."""


class Refusal(RemoteFault):
    """The remote is there and said no, so it may still do other things."""


class Oversized(Refusal):
    """The remote refuses one record for its size, and would take others."""


class Listed(NamedTuple):
    """What a remote's listing says of one record."""

    id: str
    bytes: int
    # When it was stored; at the service, when it was last used.
    time: float
    # Its index row, where the remote keeps one.
    index_row: object = None


class Remote(ABC):
    """A client of one remote. Making one touches no network, and any method may raise RemoteFault.

    A client is safe from threads, but not across fork. It reports the bytes that it moves to `progress`.
    """

    # Whether `get_many` fetches anything.
    has_batches = False
    # Whether its last answer said that a fleet is using it, so that a silence may be only a queue.
    is_crowded = False

    def __init__(self, address: Address, socket_timeout: float) -> None:
        self.address = address
        self.socket_timeout = socket_timeout

    @abstractmethod
    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked, or raises DamagedRecord if it is none. `use` marks a job's lookup."""

    @abstractmethod
    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns a record's bytes from `start` up to `stop`, or as many of them as there are."""

    @abstractmethod
    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Stores a record whole, if its name is free or it is to replace what is there. Returns whether it did."""

    @abstractmethod
    def list(self, prefix: str = "") -> list[Listed]:
        """Lists every record, or those whose ids start with half an id or more."""

    @abstractmethod
    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries. An id that is not there is no fault."""

    def get_many(self, entry_ids: Sequence[str], take: Taker) -> Sequence[str]:
        """Hands records to `take` in order, as they arrive. None counts as used.

        Returns the ids that are left for `get`: those of long records, or all where a remote has no batches.
        """
        return entry_ids

    def upload(self, record: Record, signing_key: Keys | None, *, replace: bool = False) -> bool:
        """Signs a record and puts it. Returns whether it was stored."""
        return self.put(record.entry.id, sign(record.data, record.entry.id, signing_key), replace=replace)

    def entries(self, prefix: str = "") -> dict[str, Listed]:
        """Lists the records by their ids."""
        return {each.id: each for each in self.list(prefix)}

    def entries_like(self, wanted: IndexRow) -> dict[str, Listed]:
        """Lists entries to compare a miss with: all of the cache's, unless the remote can search by name."""
        return {entry_id: each for entry_id, each in self.entries().items() if not is_run_data(entry_id)}

    def mark_used(self, entry_ids: Collection[str]) -> None:  # noqa: B027
        """Tells a remote that keeps times of use that a job has used these entries, from wherever it had them."""

    def count_hits(self, entry_ids: Collection[str]) -> None:  # noqa: B027
        """Tells a remote that counts hits that a job has taken these entries from what was fetched ahead."""

    def own_removals(self, entry_ids: Collection[str], before: float) -> dict[str, tuple[float, bool]]:
        """Returns when a remote that manages itself last dropped each of these entries, and whether it evicted it."""
        return {}

    def sweep(self) -> None:  # noqa: B027
        """Deletes what killed writers left behind, where they can leave anything."""

    def probe(self) -> None:
        """Raises if a lookup would."""
        self.list("0" * HALF_ID)

    def describe(self, entry_id: str) -> Entry | None:
        """Reads only a record's header, and returns an entry with no files, or None. No signature is checked."""
        with suppress(DamagedRecord):
            return read_description(partial(self.read_part, entry_id), entry_id)
        return None

    def row(self, listed: Listed, *, fetch: bool = True) -> IndexRow:
        """Describes an entry. The row is blank if its header is bad, or is needed and not to be fetched."""
        index = listed.index_row
        if index is None and fetch and (entry := self.describe(listed.id)):
            index = encode_index(entry)
        return decode_index(index, listed.id, listed.bytes, listed.time)._replace(remote=str(self.address))

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Says what kind of fault one of its client's errors is, and why."""
        return RemoteFault, cause_of(error)

    def fault(self, kind: type[RemoteFault], cause: str) -> RemoteFault:
        """Makes a fault whose message names this remote, and holds no credential."""
        cause = self.address.without_secrets(cause)[:_MAX_CAUSE].strip().rstrip(".")
        outcome = "refused" if kind in (Refusal, Oversized) else "cannot be used"
        return kind(f"the remote {self.address} {outcome}: {cause}")

    @contextmanager
    def faults(self) -> Iterator[None]:
        """Turns all that a client can raise into a RemoteFault, with no chain back to what may hold a password."""
        try:
            yield
        except (NoRoom, MemoryError) as shortage:
            raise UnreadableRecord(cause_of(shortage)) from None
        except (RemoteFault, DamagedRecord, KeyboardInterrupt, SystemExit, GeneratorExit, Interrupted):
            raise
        # A panic of a Rust library is no Exception.
        except BaseException as error:
            raise self.fault(*self.cause(error)) from None


def open_remote(address: Address, timeout: float) -> Remote:
    """Makes a client. Its back end is imported only now, since some take longer to import than a warm start."""
    name = BACK_ENDS[address.scheme]
    try:
        module = import_now(f"kernelcache.storage.remote.backends.{name}")
        # The first look-up of a host name would import it, on another thread.
        import_now("encodings.idna")
    except ImportError as error:
        package = "urllib3" if name == "http" else f"'kernelcache[{name}]'"
        raise RemoteFault(f"the remote {address} needs `pip install {package}` ({error})") from None
    except OSError as error:
        raise RemoteFault(f"the remote {address} cannot be used: {error.strerror}") from None
    except Exception as error:
        raise RemoteFault(f"the remote {address} cannot be used: its client does not import ({error!r})") from None
    remote: Remote = module.connect(address, max(timeout, SOCKET_TIMEOUT_SECONDS))
    return remote
