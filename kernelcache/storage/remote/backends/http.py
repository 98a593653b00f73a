"""The client of `kernelcache serve`. It follows no redirect, so a token goes to one host only."""

import base64
import json
import os
import re
import ssl
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import msgpack
import urllib3
from urllib3 import exceptions

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import MAX_RECORD_BYTES, Record, encode_for_version_1
from kernelcache.entries.signing import Keys
from kernelcache.entries.versions import FORMAT_VERSION
from kernelcache.errors import ArgumentError
from kernelcache.settings.address import Address, parse_address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import MAX_CONNECTIONS, Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import ID
from kernelcache.storage.remote.backends.routes import (
    MARK,
    MAX_USED_IDS,
    NO_SUCH_ENTRY,
    PAD,
    PADDING,
    USED,
    entries_route,
)
from kernelcache.support.blob import CHUNK_BYTES, Blob, Chunk, Scratch
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from urllib import request as urllib_request
else:
    urllib_request = late("urllib.request")

_UPGRADE = "the service is of version 0.2, which cannot hold this entry; upgrade it"
# The service answers an upload once it has checked and stored it, at no less than this rate.
_STORED_BYTES_A_SECOND = 2_000_000
# Past these, one whole listing is quicker than searches, or a search does not fit in a URL.
_MAX_SEARCHES, _MAX_SEARCH_TEXT = 8, 600


class _OlderService(Refusal):
    """The service reads only format version 1."""


class HttpRemote(Remote):
    """A remote behind `kernelcache serve`, of this version or of 0.2."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        options = {name: os.fsdecode(secret.value) for name, secret in address.options}
        if not options.keys() <= {"proxy"}:
            raise self.fault(RemoteFault, "its URL's one option is proxy; a token goes in KERNELCACHE_REMOTE_TOKEN")
        self._service_version = FORMAT_VERSION
        self._url = f"{address.scheme}://{address.host}{quote(address.path, '/%')}"
        self._headers = _authorization(address)
        with self.faults():
            self._pool = _pool(address, options.get("proxy", ""))

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        status, data = self._request(
            "GET", f"/{entry_id}{'' if use else '?use=0'}", (200, 404), headers={PADDING: "1"}, scratch=scratch
        )
        if status == 404 and _text(data) != NO_SUCH_ENTRY:
            raise self.fault(Refusal, "the service has no such path")
        # Padding with nothing after it is a miss.
        return data if status == 200 and data else None

    def read_part(self, entry_id: str, version: int, start: int, stop: int) -> bytes:
        """Returns some bytes of a record. The service picks the version, and one of 0.2 sends all of it."""
        wanted = {"Range": f"bytes={start}-{stop - 1}"}
        status, data = self._request("GET", f"/{entry_id}?use=0", (200, 206, 404, 416), headers=wanted)
        return {200: data.part(start, stop), 206: data}.get(status, Blob()).read()

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Offers a record, and returns whether it was stored. The service itself decides what to replace."""
        if version <= self._service_version:
            status, _ = self._request("PUT", f"/{entry_id}", (200, 201), body=data)
            return status == 201
        raise self.fault(_OlderService, _UPGRADE)

    def upload(self, record: Record, signing_key: Keys | None, *, replace: bool = False) -> bool:
        """Signs a record and puts it, in the format that the service reads."""
        try:
            return super().upload(record, signing_key, replace=replace)
        except _OlderService:
            if (older := encode_for_version_1(record.entry)) is None:
                raise
        return super().upload(older, signing_key)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the entries whose ids start with `prefix`, with their index rows."""
        return [each for each in self._listing(prefix=prefix) if each.id.startswith(prefix)]

    def entries_like(self, wanted: Collection[IndexRow]) -> dict[str, Listed]:
        """Has the service search its index, once for each name. One of 0.2 lists all that it has."""
        searches = {(row.name, row.target): row.id for row in wanted}
        if len(searches) > _MAX_SEARCHES or any(len(name + target) > _MAX_SEARCH_TEXT for name, target in searches):
            return super().entries_like(wanted)
        found: dict[str, Listed] = {}
        for (name, target), entry_id in searches.items():
            found |= {each.id: each for each in self._listing(like=entry_id, name=name, target=target)}
            if self._service_version == 1:
                break
        return found

    def holds_version_1(self) -> bool:
        """Asks the service for one such entry. One of 0.2 lists all that it has."""
        return any(each.version == 1 for each in self._listing(sample="1"))

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        self._for_each(lambda entry_id: self._request("DELETE", f"/{entry_id}", (204,)), entry_ids)

    def mark_used(self, entry_ids: Collection[str]) -> None:
        """Tells the service that a job has used these entries. One of 0.2 cannot be told."""
        ids = [*entry_ids]
        with suppress(_OlderService):
            for start in range(0, len(ids) if self._service_version > 1 else 0, MAX_USED_IDS):
                self._request("POST", USED, (204,), body=Blob("\n".join(ids[start : start + MAX_USED_IDS]).encode()))

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Picks the system's own error out of those that urllib3 wraps around it."""
        whose = "its proxy failed: " if isinstance(error, exceptions.ProxyError) else ""
        while isinstance(error, exceptions.HTTPError):
            inner = [each for each in (*error.args, error.__cause__) if isinstance(each, BaseException)]
            if not inner:
                break
            error = inner[0]
        return RemoteFault, whose + super().cause(error)[1]

    def _listing(self, **query: str) -> Sequence[Listed]:
        _, data = self._request("GET", f"?{urlencode(query, errors='backslashreplace')}", (200,))
        with self.faults():
            return [
                Listed(row["id"], int(row["bytes"]), float(row["last_used"]), row.get("format", 1), msgpack.packb(row))
                for row in json.loads(data.read())
                if ID.fullmatch(row["id"])
            ]

    def _request(self, method: str, rest: str, expected: tuple[int, ...], **options: Any) -> tuple[int, Blob]:
        version = self._service_version
        url = self._url + entries_route(version) + rest
        with self.faults():
            try:
                response, data = self._exchange(method, url, **options)
            except exceptions.ProtocolError as error:
                # The server may have closed an idle connection just as it was taken.
                if not isinstance(error.args[-1], ConnectionError):
                    raise
                response, data = self._exchange(method, url, **options)
        # 507 is the service's own word for a full or read-only store.
        kind = Refusal if response.status < 500 or response.status == 507 else RemoteFault
        if MARK not in response.headers:
            raise self.fault(kind, f"its answer, status {response.status}, is not from `kernelcache serve`")
        # With the read-only token, a service of 0.2 refuses a POST before it looks at the path.
        is_unknown = response.status == 404 or (response.status, method) == (403, "POST")
        if is_unknown and response.headers[MARK] == "1" and version > 1:
            self._service_version = 1
            if "body" not in options:
                return self._request(method, rest, expected, **options)
            raise self.fault(_OlderService, _UPGRADE)
        if response.status not in expected:
            raise self.fault(kind, f"{_text(data)} (status {response.status})")
        return response.status, data

    def _exchange(
        self, method: str, url: str, body: Blob | None = None, headers: Mapping[str, str] = {}, scratch: Scratch = None
    ) -> tuple[urllib3.BaseHTTPResponse, Blob]:
        sent = {} if body is None else {"Content-Length": str(len(body))}
        storing_seconds = len(body or ()) / _STORED_BYTES_A_SECOND
        response = self._pool.urlopen(
            method,
            url,
            body=None if body is None else progress.watched(body.chunks(progress.PIECE_BYTES)),
            headers={**self._headers, **headers, **sent},
            timeout=urllib3.Timeout(connect=self.socket_timeout, read=self.socket_timeout + storing_seconds),
            retries=False,
            redirect=False,
            preload_content=False,
        )
        try:
            progress.moved()
            if int(response.headers.get("content-length", 0)) > MAX_RECORD_BYTES:
                raise OSError("its answer is larger than any record")
            return response, Blob.collect(_content(response), MAX_RECORD_BYTES, scratch)
        except BaseException:
            response.close()
            raise
        finally:
            response.release_conn()


def _content(response: urllib3.BaseHTTPResponse) -> Iterator[Chunk]:
    """Yields an answer's bytes as they come, without the padding before them."""
    is_padding = PADDING in response.headers
    # Padding is slow on purpose, for at most as many seconds as the header says.
    progress.allow(float(response.headers.get(PADDING, 0)))
    while chunk := response.read1(CHUNK_BYTES):
        progress.moved(len(chunk))
        if is_padding:
            chunk = chunk.lstrip(PAD)
            is_padding = not chunk
        yield chunk


def _pool(address: Address, proxy_url: str) -> urllib3.PoolManager:
    """Makes the pool of connections. They go through a proxy only if the URL names one, or says `env`."""
    options: dict[str, Any] = {"maxsize": MAX_CONNECTIONS}
    if address.scheme == "https":
        # One for all connections, since loading the certificates takes longer than a lookup.
        options["ssl_context"] = ssl.create_default_context()
    if proxy_url.lower() == "env":
        is_exempt = urllib_request.proxy_bypass(address.host)
        proxy_url = "" if is_exempt else urllib_request.getproxies().get(address.scheme, "")
    if not proxy_url:
        return urllib3.PoolManager(**options)
    with suppress(ArgumentError):
        proxy = parse_address(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if proxy.scheme in ("http", "https"):
            login = {"Proxy-Authorization": _basic(proxy)} if proxy.user or proxy.password else {}
            return urllib3.ProxyManager(str(proxy), proxy_headers=login, **options)
    raise ValueError("its proxy must be an http:// or https:// URL, or env")


def _text(answer: Blob) -> str:
    return answer.part(0, 1000).read().decode(errors="replace").strip()


def _authorization(address: Address) -> dict[str, str]:
    """Makes the header for a token, which stands in the URL as its password, or alone before the @."""
    if not address.password:
        address = address._replace(user=None, password=address.user)
    if address.password is None:
        return {}
    if address.user is None and re.fullmatch(rb"[!-~]+", address.password.value):
        return {"Authorization": f"Bearer {address.password.value.decode()}"}
    return {"Authorization": _basic(address)}


def _basic(address: Address) -> str:
    pair = (secret.value if secret else b"" for secret in (address.user, address.password))
    return "Basic " + base64.b64encode(b":".join(pair)).decode()


connect = HttpRemote
