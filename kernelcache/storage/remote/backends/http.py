"""The client of `kernelcache serve`. It follows no redirect, so a token goes to one host only."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import msgpack
import urllib3
from urllib3 import exceptions

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import ID
from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Listed, Oversized, Refusal, Remote, RemoteFault, Taker
from kernelcache.storage.remote.backends.http_batches import BatchReader
from kernelcache.storage.remote.backends.http_connections import basic_login, pool_for
from kernelcache.storage.remote.backends.routes import (
    BATCH,
    CROWDED,
    ENTRIES,
    MARK,
    MAX_USED_IDS,
    NO_SUCH_ENTRY,
    REMOVED,
    USED,
)
from kernelcache.storage.remote.downloads import receive
from kernelcache.support.blob import CHUNK_BYTES, Blob, Chunk, Scratch, TooLarge
from kernelcache.support.threads import side_by_side
from kernelcache.support.unpacking import parse_json

# The service answers an upload once it has checked and stored it, at no less than this rate.
_STORED_BYTES_A_SECOND = 2_000_000
# A longer search does not fit in a URL.
_MAX_SEARCH_TEXT = 600
# Of an answer that is neither a record nor a listing, only so much is read.
_MAX_TEXT_BYTES = 1000
_MAX_LISTING_BYTES = 1 << 30
# No listing is denser than this. One of empty maps would take 25 times its size in memory.
_BYTES_AN_ITEM = 6

# 507 is the service's own word for a full or read-only store.
_KINDS: dict[int, type[RemoteFault]] = {413: Oversized, 507: Refusal}
# Takes in what was asked for: its chunks, and their size if that is declared.
_Reader = Callable[[Iterator[Chunk], int | None], Blob]


class HttpRemote(Remote):
    """A remote behind `kernelcache serve`."""

    has_batches = True

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        options = {name: os.fsdecode(secret.value) for name, secret in address.options}
        if not options.keys() <= {"proxy"}:
            raise self.fault(RemoteFault, "its URL's one option is proxy; a token goes in KERNELCACHE_REMOTE_TOKEN")
        self._url = f"{address.scheme}://{address.host}{quote(address.path, '/%')}"
        self._headers = _authorization(address)
        with self.faults():
            self._pool = pool_for(address, options.get("proxy", ""))

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        path, read = f"/{entry_id}{'' if use else '?use=0'}", partial(receive, scratch=scratch)
        status, data = self._request("GET", path, (200, 404), read=read)
        return data if status == 200 else None

    def get_many(self, entry_ids: Sequence[str], take: Taker) -> Sequence[str]:
        """Fetches short records in as few requests as the service allows. Returns the ids of the long ones."""
        long_ones: list[str] = []
        for start in range(0, len(entry_ids), MAX_USED_IDS):
            reader = BatchReader(batch := entry_ids[start : start + MAX_USED_IDS], take)
            self._request("POST", BATCH, (200,), body=next(_bodies_with(batch)), read=reader.read)
            if not reader.goes_on:
                return []
            long_ones += reader.long_ones
        return long_ones

    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns some bytes of a record. A proxy that drops the range has the service send all of it."""
        wanted, read = {"Range": f"bytes={start}-{stop - 1}"}, partial(_first_bytes, stop)
        status, data = self._request("GET", f"/{entry_id}?use=0", (200, 206, 404, 416), headers=wanted, read=read)
        return {200: data.part(start, stop), 206: data}.get(status, Blob()).read()

    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Offers a record, and returns whether it was stored. The service itself decides what to replace."""
        status, _ = self._request("PUT", f"/{entry_id}", (200, 201), body=data)
        return status == 201

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the entries whose ids start with `prefix`, with their index rows."""
        return [each for each in self._listing(prefix=prefix) if each.id.startswith(prefix)]

    def entries_like(self, wanted: IndexRow) -> dict[str, Listed]:
        """Has the service search its index."""
        if len(wanted.name + wanted.target) > _MAX_SEARCH_TEXT:
            return super().entries_like(wanted)
        return {each.id: each for each in self._listing(like=wanted.id, name=wanted.name, target=wanted.target)}

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        side_by_side(lambda entry_id: self._request("DELETE", f"/{entry_id}", (204,)), entry_ids, REQUESTS_AT_ONCE)

    def mark_used(self, entry_ids: Collection[str]) -> None:
        """Tells the service that a job has used these entries."""
        for body in _bodies_with(entry_ids):
            self._request("POST", USED, (204,), body=body)

    def count_hits(self, entry_ids: Collection[str]) -> None:
        """Has the service count these entries as hits."""
        for body in _bodies_with(entry_ids):
            self._request("POST", f"{USED}?hits=1", (204,), body=body)

    def own_removals(self, entry_ids: Collection[str], before: float) -> dict[str, tuple[float, bool]]:
        """Asks the service what its store has evicted, or has lost to a command on its machine."""
        found: dict[str, tuple[float, bool]] = {}
        for body in _bodies_with(entry_ids):
            _, data = self._request("POST", f"{REMOVED}?before={before}", (200,), body=body, read=_whole_listing)
            with self.faults():
                answer = parse_json(data.read(), 5 * MAX_USED_IDS)
                found |= {entry_id: (float(moment), bool(evicted)) for entry_id, (moment, evicted) in answer.items()}
        return found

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
        _, data = self._request("GET", f"?{urlencode(query, errors='backslashreplace')}", (200,), read=_whole_listing)
        with self.faults():
            return [
                Listed(row["id"], int(row["bytes"]), float(row["last_used"]), msgpack.packb(row))
                for row in parse_json(data.read(), 1000 + len(data) // _BYTES_AN_ITEM)
                if ID.fullmatch(row["id"])
            ]

    def _request(self, method: str, rest: str, expected: tuple[int, ...], **options: Any) -> tuple[int, Blob]:
        url = self._url + ENTRIES + rest
        with self.faults(), progress.bounded(self.socket_timeout):
            try:
                response, data = self._exchange(method, url, **options)
            except exceptions.ProtocolError as error:
                # The server may have closed an idle connection just as it was taken.
                if not isinstance(error.args[-1], ConnectionError):
                    raise
                response, data = self._exchange(method, url, **options)
        kind = _KINDS.get(response.status, Refusal if response.status < 500 else RemoteFault)
        if MARK not in response.headers:
            raise self.fault(kind, f"its answer, status {response.status}, is not from `kernelcache serve`")
        if response.status == 404 and _text(data) != NO_SUCH_ENTRY:
            raise self.fault(Refusal, "the service has no such path; check the URL, and upgrade a service of 0.2")
        if response.status not in expected:
            raise self.fault(kind, f"{_text(data)} (status {response.status})")
        return response.status, data

    def _exchange(
        self,
        method: str,
        url: str,
        body: Blob | None = None,
        headers: Mapping[str, str] = {},
        read: _Reader | None = None,
    ) -> tuple[urllib3.BaseHTTPResponse, Blob]:
        progress.expect(len(body or ()))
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
            self.is_crowded = CROWDED in response.headers
            progress.moved()
            if read and response.status in (200, 206) and MARK in response.headers:
                size = None if "content-encoding" in response.headers else response.length_remaining
                return response, read(progress.watched(iter(partial(response.read1, CHUNK_BYTES), b"")), size)
            # These bytes are no sign of life, so a message that drips is silence.
            return response, Blob(response.read(_MAX_TEXT_BYTES))
        finally:
            # The connection of an answer that was read to its end is back in the pool by now, and stays open.
            response.close()
            response.release_conn()


def _bodies_with(entry_ids: Collection[str]) -> Iterator[Blob]:
    ids = [*entry_ids]
    return (Blob("\n".join(ids[start : start + MAX_USED_IDS]).encode()) for start in range(0, len(ids), MAX_USED_IDS))


def _first_bytes(count: int, chunks: Iterator[Chunk], size: int | None) -> Blob:
    """Reads until the answer ends, or has given more than `count` bytes."""
    progress.expect(min(size or 0, count))
    taken = bytearray()
    while len(taken) <= count and (chunk := next(chunks, None)):
        taken += chunk
    return Blob(bytes(taken[:count]))


def _whole_listing(chunks: Iterator[Chunk], size: int | None) -> Blob:
    if size and size > _MAX_LISTING_BYTES:
        raise TooLarge(_MAX_LISTING_BYTES)
    progress.expect(size or 0)
    return Blob.collect(chunks, _MAX_LISTING_BYTES)


def _text(answer: Blob) -> str:
    return answer.read().decode(errors="replace").strip()


def _authorization(address: Address) -> dict[str, str]:
    """Makes the header for a token, which stands in the URL as its password, or alone before the @."""
    if not address.password:
        address = address._replace(user=None, password=address.user)
    if address.password is None:
        return {}
    if address.user is None and re.fullmatch(rb"[!-~]+", address.password.value):
        return {"Authorization": f"Bearer {address.password.value.decode()}"}
    return {"Authorization": basic_login(address)}


connect = HttpRemote
