"""S3, or any object store that speaks its protocol and honours conditional writes."""

import re
from collections.abc import Collection
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from obstore import exceptions
from obstore.store import S3Store

from kernelcache.entries.record import MAX_RECORD_BYTES, DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.settings.folder import ROOT_NAME
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends import aws
from kernelcache.storage.remote.backends.names import SHARED, id_of, name_of
from kernelcache.support import forks
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.storage.remote.backends import helper_process
else:
    helper_process = late("kernelcache.storage.remote.backends.helper_process")

# obstore's timeout is for a whole request, so it must allow for a large entry.
_REQUEST_PATIENCES = 3


class S3Remote(Remote):
    def __init__(self, address: Address, patience: float) -> None:
        super().__init__(address, patience)
        with self.faults():
            settings: Any = aws.configuration(address)
            self._store = S3Store(
                address.host,
                prefix=f"{unquote(address.path)}/{ROOT_NAME}/{SHARED}".lstrip("/"),
                config=settings,
                credential_provider=aws.own_keys(settings),
                client_options={
                    "allow_http": settings.get("endpoint", "").lower().startswith("http:"),
                    "connect_timeout": timedelta(seconds=patience),
                    "timeout": timedelta(seconds=patience * _REQUEST_PATIENCES),
                },
                # S3 asks its clients to try a 500 or a 503 again. By default obstore does so for minutes.
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=patience),
                    "backoff": {"init_backoff": timedelta(milliseconds=20), "max_backoff": timedelta(seconds=0.1)},
                },
            )

    def get(self, entry_id: str, *, use: bool = True) -> bytes | None:
        with self.faults():
            try:
                found = self._store.get(name_of(entry_id))
            except FileNotFoundError as error:
                if _code(error) == "NoSuchBucket":
                    raise
                return None
            if found.meta["size"] > MAX_RECORD_BYTES:
                raise DamagedRecord("it is larger than any record")
            return bytes(found.bytes())

    def put(self, entry_id: str, data: bytes, *, replace: bool = False) -> bool:
        with self.faults():
            try:
                self._store.put(name_of(entry_id), data, mode="overwrite" if replace else "create", use_multipart=False)
            except exceptions.AlreadyExistsError:
                return False
        return True

    def list(self, prefix: str = "") -> list[Listed]:
        with self.faults():
            return [
                Listed(entry_id, found["size"], found["last_modified"].timestamp())
                for found in self._store.list(prefix[:2] or None).collect()
                if (entry_id := id_of(found["path"])) and entry_id.startswith(prefix)
            ]

    def remove(self, entry_ids: Collection[str]) -> None:
        with self.faults():
            self._store.delete([name_of(entry_id) for entry_id in entry_ids])

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """obstore's own text holds the server's whole answer, which can quote the key's id and the session token."""
        if code := _code(error):
            return RemoteFault if code in ("InternalError", "ServiceUnavailable", "SlowDown") else Refusal, code
        text = str(error)
        if status := re.search(r"status code: (\d{3}[ A-Za-z]*)", text):
            return Refusal if status[1] < "5" else RemoteFault, status[1]
        if not isinstance(error, exceptions.BaseError):
            return super().cause(error)
        if "redirect" in text.lower():
            return Refusal, "the bucket is in another region; set AWS_REGION"
        whose = "no AWS credentials were found: " * ("/latest/" in text.partition("\n")[0])
        reasons = re.findall(r'message: "([^"]*)"|(TimedOut|InvalidCertificate|dns error)', text)
        return RemoteFault, whose + ("".join(reasons[-1]) if reasons else text.partition("\n")[0].rpartition(" - ")[2])


def _code(error: BaseException) -> str:
    match = re.search(r"<Code>(\w+)</Code>", str(error))
    return match[1] if match else ""


def connect(address: Address, patience: float) -> Remote:
    """obstore's threads start once in a process, and a forked child that lacks them waits for ever."""
    if "obstore" in forks.inherited_modules:
        return helper_process.RemoteInHelper(address, patience)
    return S3Remote(address, patience)
