"""The client of `kernelcache serve`. It follows no redirect, so a token goes to one host only."""

import base64
import http.client
import json
import re
import ssl
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote

import msgpack

from kernelcache.entries.envelope import FORMAT_VERSION
from kernelcache.entries.record import MAX_RECORD_BYTES, Record, encode_for_version_1
from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import ID
from kernelcache.support.blob import CHUNK_BYTES, Blob, Scratch
from kernelcache.support.units import Secret

# On every answer of the service, with the format version of its route. It tells a miss from another server's 404.
MARK = "kernelcache-format"
NO_SUCH_ENTRY = "there is no such entry"
_UPGRADE = "the service is of version 0.2, which cannot hold this entry; upgrade it"


def entries_route(version: int) -> str:
    """Returns the path under which the service offers entries to clients of a format version."""
    return f"/v{version}/entries"


class _OlderService(Refusal):
    """The service reads only format version 1."""


class HttpRemote(Remote):
    """A remote behind `kernelcache serve`, of this version or of 0.2."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        if address.options:
            raise self.fault(RemoteFault, "its URL takes no options; a token goes in KERNELCACHE_REMOTE_TOKEN")
        self._service_version = FORMAT_VERSION
        self._headers = _authorization(address)
        self._idle: list[http.client.HTTPConnection] = []
        self._tls = None
        if address.scheme == "https":
            with self.faults():
                self._tls = ssl.create_default_context()

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        status, data = self._request(
            "GET", f"/{entry_id}{'' if use else '?use=0'}", expected=(200, 404), scratch=scratch
        )
        if status == 404 and _text(data) != NO_SUCH_ENTRY:
            raise self.fault(Refusal, "the service has no such path")
        return data if status == 200 else None

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Offers a record, and returns whether it was stored. The service itself decides what to replace."""
        if version <= self._service_version:
            status, _ = self._request("PUT", f"/{entry_id}", data, expected=(200, 201))
            return status == 201
        raise self.fault(_OlderService, _UPGRADE)

    def upload(self, record: Record, signing_key: Secret | None, *, replace: bool = False) -> bool:
        """Signs a record and puts it, in the format that the service reads."""
        try:
            return super().upload(record, signing_key, replace=replace)
        except _OlderService:
            if (older := encode_for_version_1(record.entry)) is None:
                raise
        return super().upload(older, signing_key)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the entries whose ids start with `prefix`, with their index rows."""
        _, data = self._request("GET", f"?prefix={prefix}", expected=(200,))
        with self.faults():
            return [
                Listed(row["id"], int(row["bytes"]), float(row["last_used"]), row.get("format", 1), msgpack.packb(row))
                for row in json.loads(data.read())
                if ID.fullmatch(row["id"]) and row["id"].startswith(prefix)
            ]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        for entry_id in entry_ids:
            self._request("DELETE", f"/{entry_id}", expected=(204,))

    def __del__(self) -> None:
        for connection in getattr(self, "_idle", ()):
            connection.close()

    def _request(
        self, method: str, rest: str, body: Blob | None = None, *, expected: tuple[int, ...], scratch: Scratch = None
    ) -> tuple[int, Blob]:
        version = self._service_version
        path = quote(self.address.path, "/%") + entries_route(version) + rest
        with self.faults():
            answer = None
            # There may be no idle connection, or the server may have closed it.
            with suppress(IndexError, ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
                answer = self._exchange(self._idle.pop(), method, path, body, scratch)
            response, data = answer or self._exchange(self._connect(), method, path, body, scratch)
        # 507 is the service's own word for a full or read-only store.
        kind = Refusal if response.status < 500 or response.status == 507 else RemoteFault
        if response.getheader(MARK) is None:
            raise self.fault(kind, f"its answer, status {response.status}, is not from `kernelcache serve`")
        if response.status == 404 and response.getheader(MARK) == "1" and version > 1:
            self._service_version = 1
            if body is None:
                return self._request(method, rest, expected=expected, scratch=scratch)
            raise self.fault(_OlderService, _UPGRADE)
        if response.status not in expected:
            raise self.fault(kind, f"{_text(data)} (status {response.status})")
        return response.status, data

    def _connect(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(self.address.host, timeout=self.socket_timeout, context=self._tls)
        return http.client.HTTPConnection(self.address.host, timeout=self.socket_timeout)

    def _exchange(
        self, connection: http.client.HTTPConnection, method: str, path: str, body: Blob | None, scratch: Scratch
    ) -> tuple[http.client.HTTPResponse, Blob]:
        try:
            if body is None:
                connection.request(method, path, headers=self._headers)
            else:
                connection.request(method, path, body.chunks(), {**self._headers, "Content-Length": str(len(body))})
            response = connection.getresponse()
            if (response.length or 0) > MAX_RECORD_BYTES:
                raise OSError("its answer is larger than any record")
            data = Blob.collect(iter(lambda: response.read(CHUNK_BYTES), b""), MAX_RECORD_BYTES, scratch)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return response, data


def _text(answer: Blob) -> str:
    return answer.part(0, 1000).read().decode(errors="replace").strip()


def _authorization(address: Address) -> dict[str, str]:
    """Makes the header for a token, which stands in the URL as its password, or alone before the @."""
    user, token = (address.user, address.password) if address.password else (None, address.user)
    if token is None:
        return {}
    if user is None and re.fullmatch(rb"[!-~]+", token.value):
        return {"Authorization": f"Bearer {token.value.decode()}"}
    return {"Authorization": "Basic " + base64.b64encode((user.value if user else b"") + b":" + token.value).decode()}


connect = HttpRemote
