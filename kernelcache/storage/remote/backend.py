"""What a remote is to the cache: records by id. The back ends are in `backends`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kernelcache.entries import record
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import DamagedRecord, IndexRow
from kernelcache.errors import KernelCacheError
from kernelcache.settings.address import BACK_ENDS, Address
from kernelcache.support.imports import import_now
from kernelcache.support.units import Secret

# How long a client waits on a silent connection. A job has stopped waiting for it long before.
PATIENCE_SECONDS = 10.0
_MAX_CAUSE = 300


class RemoteFault(KernelCacheError):
    """A remote cannot do what was asked. The message names the cause, and holds no credential."""


class Refusal(RemoteFault):
    """The remote is there and said no, so it may still do other things."""


class Listed(NamedTuple):
    id: str
    bytes: int
    # When it was stored; at the service, when it was last used.
    time: float
    # Its index row, where the remote keeps one.
    index_row: object = None


class Remote(ABC):
    """Safe from threads, but not across fork. Making one touches no network. Any method may raise RemoteFault.

    What it returns is unchecked.
    """

    def __init__(self, address: Address, patience: float) -> None:
        self.address = address
        self.patience = patience

    @abstractmethod
    def get(self, entry_id: str, *, use: bool = True) -> bytes | None:
        """Raises DamagedRecord if what is there is no record at all. Without `use`, it is no job's lookup."""

    @abstractmethod
    def put(self, entry_id: str, data: bytes, *, replace: bool = False) -> bool:
        """Stores it whole, if the id is absent or what it holds was found bad. Returns whether it did."""

    @abstractmethod
    def list(self, prefix: str = "") -> list[Listed]:
        """All entries, or with the first half of an id, all builds of one kernel."""

    @abstractmethod
    def remove(self, entry_ids: Collection[str]) -> None:
        """An id that is not there is no fault."""

    def sweep(self) -> None:  # noqa: B027
        """Deletes what killed writers left behind, where they can leave anything."""

    def probe(self) -> None:
        """Raises if a lookup would."""
        self.list("0" * HALF_ID)

    def row(self, listed: Listed, signing_key: Secret | None = None, *, fetch: bool = True) -> IndexRow:
        """Blank but for its id, size and time if its record is bad, or is needed and not to be fetched."""
        index = listed.index_row
        if index is None and fetch:
            with suppress(DamagedRecord):
                if (data := self.get(listed.id, use=False)) is not None:
                    index = record.encode_index(record.decode(data, listed.id, signing_key))
        return record.decode_index(index, listed.id, listed.bytes, listed.time)._replace(remote=str(self.address))

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """What one of its client's errors comes to."""
        return RemoteFault, str(getattr(error, "strerror", None) or error) or type(error).__name__

    def fault(self, kind: type[RemoteFault], cause: str) -> RemoteFault:
        cause = self.address.without_secrets(cause)[:_MAX_CAUSE].strip().rstrip(".")
        return kind(f"the remote {self.address} {'refused' if kind is Refusal else 'cannot be used'}: {cause}")

    @contextmanager
    def faults(self) -> Iterator[None]:
        """Turns all that a client can raise into a RemoteFault, with no chain back to what may hold a password."""
        try:
            yield
        except (RemoteFault, DamagedRecord, KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        # A panic of a Rust library is no Exception.
        except BaseException as error:
            raise self.fault(*self.cause(error)) from None


def open_remote(address: Address, timeout: float) -> Remote:
    """Imports the back end only now, since some clients take longer to import than a warm start."""
    name = BACK_ENDS[address.scheme]
    try:
        module = import_now(f"kernelcache.storage.remote.backends.{name}")
        # The first look-up of a host name would import it, on another thread.
        import_now("encodings.idna")
    except ImportError as error:
        raise RemoteFault(f"the remote {address} needs `pip install 'kernelcache[{name}]'` ({error})") from None
    except OSError as error:
        raise RemoteFault(f"the remote {address} cannot be used: {error.strerror}") from None
    remote: Remote = module.connect(address, max(timeout, PATIENCE_SECONDS))
    return remote
