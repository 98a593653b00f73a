"""S3, or any object store that speaks its protocol and honours conditional writes."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from obstore import exceptions
from obstore.store import S3Store

from kernelcache.entries.envelope import FORMAT_VERSION, VERSIONS
from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.settings.folder import root_name
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends import aws
from kernelcache.storage.remote.backends.names import SHARED, id_of, name_of
from kernelcache.support import forks
from kernelcache.support.blob import CHUNK_BYTES, MAX_IN_MEMORY, Blob, Scratch
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.storage.remote.backends import helper_process
else:
    helper_process = late("kernelcache.storage.remote.backends.helper_process")

# obstore's timeout is for a whole request, so it must allow for a large entry.
_REQUEST_TIMEOUTS = 3


class S3Remote(Remote):
    """A remote in a bucket."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        with self.faults():
            settings: Any = aws.configuration(address)
            self._store = S3Store(
                address.host,
                prefix=unquote(address.path).lstrip("/") or None,
                config=settings,
                credential_provider=aws.own_keys(settings),
                client_options={
                    "allow_http": settings.get("endpoint", "").lower().startswith("http:"),
                    "connect_timeout": timedelta(seconds=socket_timeout),
                    "timeout": timedelta(seconds=socket_timeout * _REQUEST_TIMEOUTS),
                },
                # S3 asks its clients to try a 500 or a 503 again. By default obstore does so for minutes.
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=socket_timeout),
                    "backoff": {"init_backoff": timedelta(milliseconds=20), "max_backoff": timedelta(seconds=0.1)},
                },
            )

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked. A miss takes one request for each version."""
        with self.faults():
            for version in VERSIONS:
                try:
                    found = self._store.get(_root(version) + name_of(entry_id))
                except FileNotFoundError as error:
                    if _code(error) == "NoSuchBucket":
                        raise
                    continue
                if found.meta["size"] > MAX_RECORD_BYTES:
                    raise DamagedRecord("it is larger than any record")
                return Blob.collect(map(bytes, found.stream(CHUNK_BYTES)), MAX_RECORD_BYTES, scratch)
        return None

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        name = _root(version) + name_of(entry_id)
        with self.faults():
            if len(data) > MAX_IN_MEMORY:
                return self._put_in_parts(name, data, replace)
            try:
                self._store.put(name, data.read(), mode="overwrite" if replace else "create", use_multipart=False)
            except exceptions.AlreadyExistsError:
                return False
        return True

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with a prefix of two digits or more, or all."""
        with self.faults():
            return [
                Listed(entry_id, found["size"], found["last_modified"].timestamp(), version)
                for version in VERSIONS
                for found in self._store.list(_root(version) + prefix[:2]).collect()
                if (entry_id := id_of(found["path"].removeprefix(_root(version)))) and entry_id.startswith(prefix)
            ]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries, in every version."""
        with self.faults():
            self._store.delete([_root(version) + name_of(entry_id) for entry_id in entry_ids for version in VERSIONS])

    def _put_in_parts(self, name: str, data: Blob, replace: bool) -> bool:
        """Streams a large record. Such an upload has no condition, so of two racing writers the later one wins."""
        if not replace:
            with suppress(FileNotFoundError):
                self._store.head(name)
                return False
        self._store.put(name, map(bytes, data.chunks()), use_multipart=True, max_concurrency=4)
        return True

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Picks the cause out of obstore's text, which can quote the key's id and the session token too."""
        if code := _code(error):
            return RemoteFault if code in ("InternalError", "ServiceUnavailable", "SlowDown") else Refusal, code
        text = str(error)
        if status := re.search(r"status code: (\d{3}[ A-Za-z]*)", text):
            return Refusal if status[1] < "5" else RemoteFault, status[1]
        if not isinstance(error, exceptions.BaseError):
            return super().cause(error)
        if "redirect" in text.lower():
            return Refusal, "the bucket is in another region; set AWS_REGION"
        whose = "no AWS credentials were found: " if "/latest/" in text.partition("\n")[0] else ""
        reasons = re.findall(r'message: "([^"]*)"|(TimedOut|InvalidCertificate|dns error)', text)
        return RemoteFault, whose + ("".join(reasons[-1]) if reasons else text.partition("\n")[0].rpartition(" - ")[2])


def _root(version: int) -> str:
    return f"{root_name(version)}/{SHARED}/"


def _code(error: BaseException) -> str:
    match = re.search(r"<Code>(\w+)</Code>", str(error))
    return match[1] if match else ""


def connect(address: Address, socket_timeout: float) -> Remote:
    """Makes a client. In a forked child it runs in a helper, as obstore would wait for threads that are gone."""
    if "obstore" in forks.inherited_modules:
        return helper_process.RemoteInHelper(address, socket_timeout)
    return S3Remote(address, socket_timeout)
