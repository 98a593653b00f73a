"""What S3, Google Cloud Storage and Azure Blob Storage have in common, through obstore."""

import os
import random
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from obstore import exceptions

from kernelcache.errors import ArgumentError
from kernelcache.settings.address import Address, parse_address
from kernelcache.settings.folder import root_name
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import SHARED, id_of, name_of
from kernelcache.storage.remote.downloads import receive
from kernelcache.support import forks
from kernelcache.support.blob import MAX_IN_MEMORY, Blob, Scratch
from kernelcache.support.imports import late
from kernelcache.support.locks import Lock
from kernelcache.support.threads import side_by_side
from kernelcache.support.units import tidy

if TYPE_CHECKING:
    from kernelcache.storage.remote.backends import helper_process
else:
    helper_process = late("kernelcache.storage.remote.backends.helper_process")

T = TypeVar("T")

# The longest pause before each new try of a request that the store was too busy for.
BACK_OFFS = (0.2, 0.4, 0.8, 1.6, 3.2)
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_BUSY_CODES = ("RequestTimeout", "SlowDown", "InternalError", "ServiceUnavailable", "ServerBusy")
_NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
# obstore counts the time to send a request as silence, so one with more bytes than this gets more time.
_QUICKLY_SENT_BYTES, _SENDING_TIMEOUTS = 256 << 10, 12
_PARTS_AT_ONCE = 4
# Not the job's own generator, which it may have seeded.
_chance = random.SystemRandom()


class _Conflict(OSError):
    """Another write to the same name was under way, and has left nothing there yet."""


class BucketRemote(Remote):
    """A remote in a bucket or a container. A subclass says how to reach it."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        self._root = f"{root_name(address.layout)}/{SHARED}/"
        # obstore's clients by their purpose, each with the configuration that it was made with.
        self._stores: dict[str, tuple[dict[str, str], Any]] = {}
        self._making_a_store = Lock()

    @abstractmethod
    def configuration(self) -> dict[str, str]:
        """Returns obstore's configuration, as it is now."""

    @abstractmethod
    def make_store(self, configuration: dict[str, str], **options: Any) -> Any:
        """Makes obstore's client."""

    def allows_http(self, configuration: dict[str, str]) -> bool:
        """Whether the user has named an endpoint without TLS."""
        return configuration.get("endpoint", "").lower().startswith("http:")

    def mend(self, error: Exception) -> bool:
        """Changes the configuration if an error shows how to, and returns whether to try again."""
        return False

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""

        def download(name: str) -> Blob | None:
            if (found := self._open(name)) is None:
                return None
            size = found.meta["size"]
            with progress.bounded(self.socket_timeout):
                return receive(progress.watched(self._chunks(name, found)), size, scratch)

        return self.retrying(partial(download, self.object_name(entry_id)))

    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns some bytes of a record."""

        def download(name: str) -> bytes:
            try:
                found = self._open(name, range=(start, stop))
            except exceptions.BaseError as error:
                # Some servers answer a range that starts at the very end with no bytes, which obstore rejects.
                if status_of(error) == 416 or "Wanted range starting" in str(error):
                    return b""
                raise
            if found is None:
                return b""
            with progress.bounded(self.socket_timeout):
                progress.expect(stop - start)
                return Blob.collect(progress.watched(self._chunks(name, found)), stop - start).read()

        return self.retrying(partial(download, self.object_name(entry_id)))

    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        send = self._put_in_parts if len(data) > MAX_IN_MEMORY else self._put_whole
        return self.retrying(partial(send, self.object_name(entry_id), data, replace), is_awaited=False)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with a prefix of two digits or more, or all."""
        return [*self.retrying(partial(self._list, prefix))]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries, with a request for each object."""

        def delete(name: str) -> None:
            with suppress(FileNotFoundError):
                self.store("single deletes").delete(name)

        names = [*map(self.object_name, entry_ids)]
        side_by_side(lambda name: self.retrying(partial(delete, name)), names, REQUESTS_AT_ONCE)

    def object_name(self, entry_id: str) -> str:
        """Names a record's object, below the remote's prefix."""
        return self._root + name_of(entry_id)

    def store(self, purpose: str = "") -> Any:
        """Returns obstore's client for a purpose. It is made anew when the credentials or the region have changed."""
        configuration = self.configuration()
        with self._making_a_store:
            if purpose not in self._stores or self._stores[purpose][0] != configuration:
                self._stores[purpose] = configuration, self._new_store(purpose, configuration)
            return self._stores[purpose][1]

    def retrying(self, request: Callable[[], T], *, is_awaited: bool = True) -> T:
        """Makes a request, again after a pause while the store is busy. To a job that awaits it, that is silence."""
        pauses, may_reconnect, may_mend = iter(BACK_OFFS), True, True
        with self.faults():
            while True:
                try:
                    return request()
                except (exceptions.BaseError, _Conflict) as error:
                    if _is_busy(error) and (pause := next(pauses, 0)):
                        progress.held_up(self.cause(error)[1])
                        if not is_awaited:
                            progress.moved(extra_seconds=pause)
                        time.sleep(_chance.uniform(pause / 2, pause))
                    elif may_mend and self.mend(error):
                        may_mend = False
                    elif may_reconnect and not status_of(error) and "TimedOut" not in str(error):
                        # The server may have closed an idle connection just as it was taken.
                        may_reconnect = False
                    else:
                        raise

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Picks the cause out of obstore's text, which can quote the key's id and the session token too."""
        text = str(error)
        if status := re.search(r"status code: (\d{3}[ A-Za-z]*)", text):
            return RemoteFault if _is_busy(error) or status[1] >= "5" else Refusal, code_of(error) or status[1]
        if code := code_of(error):
            return RemoteFault if _is_busy(error) else Refusal, code
        if not isinstance(error, exceptions.BaseError):
            return super().cause(error)
        first_line = text.partition("\n")[0]
        whose = "no credentials were found: " if "token request" in first_line.lower() else ""
        reasons = re.findall(r'message: "([^"]*)"|(TimedOut|InvalidCertificate|dns error)', text)
        return RemoteFault, whose + ("".join(reasons[-1]) if reasons else first_line.rpartition(" - ")[2])

    def _new_store(self, purpose: str, configuration: dict[str, str]) -> Any:
        timeout = timedelta(seconds=self.socket_timeout)
        is_for_sending = purpose == "long uploads"
        whole_request = timeout * (_SENDING_TIMEOUTS if is_for_sending else 1)
        if purpose == "single deletes" and self.address.scheme == "s3":
            configuration = configuration | {"disable_bulk_delete": "true"}
        return self.make_store(
            configuration,
            prefix=unquote(self.address.path).lstrip("/") or None,
            client_options={
                "allow_http": self.allows_http(configuration),
                "connect_timeout": timeout,
                # obstore holds an error message in memory however long it is, so a request gets no longer than silence.
                "timeout": whole_request,
            },
            # Only obstore can send one part of an upload again. Otherwise it would take seconds over a dead server.
            retry_config={
                "max_retries": 2 if is_for_sending else 0,
                "backoff": {"init_backoff": timedelta(seconds=BACK_OFFS[0])},
            },
        )

    def _chunks(self, name: str, found: Any) -> Iterator[bytes]:
        """Yields a download's bytes. When its request runs out of time while they come, another asks for the rest."""
        position, stop = found.range
        while position < stop:
            start = position
            try:
                for chunk in found.stream(1):
                    position += len(chunk)
                    yield bytes(chunk)
                return
            except exceptions.BaseError as error:
                if position == start or "TimedOut" not in str(error):
                    raise
            if position < stop:
                found = self.store().get(name, options={"range": (position, stop)})

    def _open(self, name: str, **options: object) -> Any:
        """Starts a download, or returns None if the bucket has no such object."""
        found = None
        try:
            found = self.store().get(name, options=options)
        except FileNotFoundError as error:
            if code_of(error) in _NO_BUCKET_CODES:
                raise
        progress.moved()
        return found

    def _exists(self, name: str) -> bool:
        return self._open(name, head=True) is not None

    def _list(self, prefix: str) -> Collection[Listed]:
        store, listed = self.store(), dict[str, Listed]()

        def read_pages() -> None:
            for batch in store.list(self._root + prefix[:2]):
                before = len(listed)
                for found in batch:
                    if entry_id := id_of(found["path"].removeprefix(self._root)):
                        listed[entry_id] = Listed(entry_id, found["size"], found["last_modified"].timestamp())
                progress.listed(before, len(listed))
            progress.moved()

        # obstore does not return between pages that are empty.
        progress.Progress(self.socket_timeout).wait_for(read_pages)
        return [each for each in listed.values() if each.id.startswith(prefix)]

    def _put_whole(self, name: str, data: Blob, replace: bool) -> bool:
        store = self.store("long uploads" if len(data) > _QUICKLY_SENT_BYTES else "")
        try:
            store.put(name, data.read(), mode="overwrite" if replace else "create", use_multipart=False)
        except exceptions.AlreadyExistsError as error:
            # obstore says this of S3's 409 too, which means only that two writes met. Both may have failed.
            if status_of(error) == 409 and code_of(error) != "BlobAlreadyExists" and not self._exists(name):
                raise _Conflict("it keeps answering 409 Conflict to an upload") from None
            return False
        return True

    def _put_in_parts(self, name: str, data: Blob, replace: bool) -> bool:
        """Streams a large record. Such an upload has no condition, so of two racing writers the later one wins."""
        if not replace and self._exists(name):
            return False
        progress.expect(len(data))
        chunks = map(bytes, progress.watched(data.chunks()))
        try:
            self.store("long uploads").put(name, chunks, use_multipart=True, max_concurrency=_PARTS_AT_ONCE)
        except exceptions.BaseError as error:
            # In Azure the earlier one wins, and the other's parts are gone.
            if code_of(error) == "InvalidBlockList" and self._exists(name):
                return False
            raise
        return True


def code_of(error: BaseException) -> str:
    """Returns the store's own name for an error, or ""."""
    match = re.search(r"<Code>(\w+)</Code>", str(error))
    return match[1] if match else ""


def status_of(error: BaseException) -> int:
    """Returns the HTTP status behind an error, or 0 if there was no answer."""
    match = re.search(r"status code: (\d{3})", str(error))
    return int(match[1]) if match else 0


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, _Conflict) or status_of(error) in _BUSY_STATUSES or code_of(error) in _BUSY_CODES


def options_of(address: Address, *allowed: str) -> dict[str, str]:
    """Returns a URL's options. Raises ValueError for one that is not allowed."""
    options = {name.removesuffix("_url"): os.fsdecode(secret.value) for name, secret in address.options}
    if not options.keys() <= set(allowed):
        raise ValueError(f"its URL takes no option but {' and '.join(allowed)}")
    return options


def variable(*names: str) -> str:
    """Returns the first of these environment variables that is set, tidied, or ""."""
    return next(filter(None, (tidy(os.environ.get(name, "")) for name in names)), "")


def checked_endpoint(text: str) -> str:
    """Returns an endpoint, or "". Raises ValueError for one that would make obstore panic."""
    with suppress(ArgumentError):
        if not text or parse_address(text).scheme in ("http", "https"):
            return text
    raise ValueError("its endpoint must be an http:// or https:// URL")


def connect_to(kind: Callable[[Address, float], Remote], address: Address, socket_timeout: float) -> Remote:
    """Makes a client. In a forked child it runs in a helper, as obstore would wait for threads that are gone."""
    if "obstore" in forks.inherited_modules:
        return helper_process.RemoteInHelper(address, socket_timeout)
    return kind(address, socket_timeout)
