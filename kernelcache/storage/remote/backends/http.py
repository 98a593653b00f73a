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

from kernelcache.entries.record import FORMAT_VERSION, MAX_RECORD_BYTES
from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import ID

ENTRIES = f"/v{FORMAT_VERSION}/entries"
# On every answer of the service. It tells a miss from the 404 of some other server.
MARK = "kernelcache-format"
NO_SUCH_ENTRY = "there is no such entry"


class HttpRemote(Remote):
    def __init__(self, address: Address, patience: float) -> None:
        super().__init__(address, patience)
        if address.options:
            raise self.fault(RemoteFault, "its URL takes no options; a token goes in KERNELCACHE_REMOTE_TOKEN")
        self._entries = quote(address.path, "/%") + ENTRIES
        self._headers = _authorization(address)
        self._idle: list[http.client.HTTPConnection] = []
        self._tls = None
        if address.scheme == "https":
            with self.faults():
                self._tls = ssl.create_default_context()

    def get(self, entry_id: str, *, use: bool = True) -> bytes | None:
        status, data = self._request("GET", f"/{entry_id}{'' if use else '?use=0'}", expected=(200, 404))
        if status == 404 and data != NO_SUCH_ENTRY.encode():
            raise self.fault(Refusal, "the service has no such path")
        return data if status == 200 else None

    def put(self, entry_id: str, data: bytes, *, replace: bool = False) -> bool:
        """The service itself decides whether what it holds is bad."""
        return self._request("PUT", f"/{entry_id}", data, expected=(200, 201))[0] == 201

    def list(self, prefix: str = "") -> list[Listed]:
        _, data = self._request("GET", f"?prefix={prefix}", expected=(200,))
        with self.faults():
            return [
                Listed(row["id"], int(row["bytes"]), float(row["last_used"]), msgpack.packb(row))
                for row in json.loads(data)
                if ID.fullmatch(row["id"]) and row["id"].startswith(prefix)
            ]

    def remove(self, entry_ids: Collection[str]) -> None:
        for entry_id in entry_ids:
            self._request("DELETE", f"/{entry_id}", expected=(204,))

    def __del__(self) -> None:
        for connection in getattr(self, "_idle", ()):
            connection.close()

    def _request(
        self, method: str, rest: str, body: bytes | None = None, *, expected: tuple[int, ...]
    ) -> tuple[int, bytes]:
        with self.faults():
            answer = None
            # There may be no idle connection, or the server may have closed it.
            with suppress(IndexError, ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
                answer = self._exchange(self._idle.pop(), method, rest, body)
            response, data = answer or self._exchange(self._connect(), method, rest, body)
        # 507 is the service's own word for a full or read-only store.
        kind = Refusal if response.status < 500 or response.status == 507 else RemoteFault
        if response.getheader(MARK) is None:
            raise self.fault(kind, f"its answer, status {response.status}, is not from `kernelcache serve`")
        if response.status not in expected:
            raise self.fault(kind, f"{data[:1000].decode(errors='replace').strip()} (status {response.status})")
        return response.status, data

    def _connect(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(self.address.host, timeout=self.patience, context=self._tls)
        return http.client.HTTPConnection(self.address.host, timeout=self.patience)

    def _exchange(
        self, connection: http.client.HTTPConnection, method: str, rest: str, body: bytes | None
    ) -> tuple[http.client.HTTPResponse, bytes]:
        try:
            connection.request(method, self._entries + rest, body, self._headers)
            response = connection.getresponse()
            too_long = (response.length or 0) > MAX_RECORD_BYTES
            data = b"" if too_long else response.read() if response.length else response.read(MAX_RECORD_BYTES)
            if too_long or response.read(1):
                raise OSError("its answer is larger than any record")
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return response, data


def _authorization(address: Address) -> dict[str, str]:
    """A token stands in the URL as its password, or alone before the @."""
    user, token = (address.user, address.password) if address.password else (None, address.user)
    if token is None:
        return {}
    if user is None and re.fullmatch(rb"[!-~]+", token.value):
        return {"Authorization": f"Bearer {token.value.decode()}"}
    return {"Authorization": "Basic " + base64.b64encode((user.value if user else b"") + b":" + token.value).decode()}


connect = HttpRemote
