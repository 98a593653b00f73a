"""Records on their way into and out of the service. However many move at once, few are in memory."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import anyio
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.server.served import Served
from kernelcache.storage.remote.backends.routes import NO_SUCH_ENTRY, PAD, PADDING
from kernelcache.support.blob import Blob, Chunk, NoRoom, Scratch, Spool, TooLarge
from kernelcache.support.log import printable
from kernelcache.support.units import format_size

T = TypeVar("T")

_BINARY = "application/octet-stream"
# A longer record moves in pieces of this size, from or to a file.
_PIECE_BYTES = 512 << 10
# How many of those are checked at once. A check may unpack 8 MiB, and must leave threads for small lookups.
_CHECKS_AT_ONCE = 4
# Padding goes out this often, for at most a fixed time and then as long as a check at the slowest rate would take.
_PAD_SECONDS = 0.1
_PADDED_SECONDS, _SLOWEST_BYTES_A_SECOND = 10, 5_000_000


class Transfers:
    """Answers the requests that carry a record."""

    def __init__(self, served: Served, max_upload: int) -> None:
        self._served = served
        self._max_upload = max_upload
        self._scratch = served.store.folder.scratch
        self._checks = anyio.CapacityLimiter(_CHECKS_AT_ONCE)

    async def download(self, request: Request, entry_id: str) -> Response:
        """Sends a checked record, or an unchecked range of one."""
        wanted = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{1,18})", request.headers.get("range", ""))
        if wanted:
            return await run_in_threadpool(self._range, entry_id, int(wanted[1]), int(wanted[2]) + 1)
        use = request.method == "GET" and request.query_params.get("use") != "0"
        get = partial(self._served.get, entry_id, use=use)

        def get_if_short() -> tuple[int, Blob | None]:
            size = self._served.size(entry_id)
            return size, get() if size <= _PIECE_BYTES else None

        size, data = await run_in_threadpool(get_if_short)
        if size > _PIECE_BYTES:
            check = asyncio.create_task(self._checking(lambda: self._out_of_memory(get())))
            if PADDING in request.headers and not (await asyncio.wait([check], timeout=_PAD_SECONDS))[0]:
                seconds = _PADDED_SECONDS + size // _SLOWEST_BYTES_A_SECOND
                return StreamingResponse(_padded(check, seconds), headers={PADDING: str(seconds)}, media_type=_BINARY)
            data = await check
        return _sending(data)

    async def upload(self, request: Request, entry_id: str) -> Response:
        """Takes a record in, and stores it if it is sound."""
        too_large = f"the entry is over the service's limit of {format_size(self._max_upload)}; see --max-upload"
        data = await body_of(request, self._max_upload, too_large, self._scratch)
        put = partial(self._served.put, entry_id, data)
        try:
            stored = await (self._checking(put) if len(data) > _PIECE_BYTES else run_in_threadpool(put))
        except DamagedRecord as damage:
            status = 403 if isinstance(damage, RefusedRecord) else 400
            raise HTTPException(status, printable(f"the service does not take the entry, as {damage}")) from None
        return Response(status_code=201 if stored else 200)

    async def _checking(self, check: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(check, limiter=self._checks)

    def _range(self, entry_id: str, start: int, stop: int) -> Response:
        if (data := self._served.unchecked(entry_id)) is None:
            raise HTTPException(404, NO_SUCH_ENTRY)
        if start >= (stop := min(stop, len(data))):
            raise HTTPException(416, "the record has no such bytes", {"content-range": f"bytes */{len(data)}"})
        response = _sending(data.part(start, stop))
        response.status_code = 206
        response.headers["content-range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return response

    def _out_of_memory(self, data: Blob | None) -> Blob | None:
        """Moves a record to a file if there is room, since a slow reader would keep it in memory for long."""
        if data is None or data.bytes_in_memory <= _PIECE_BYTES:
            return data
        copy = Spool(MAX_RECORD_BYTES, self._scratch, in_memory=0)
        try:
            for chunk in data.chunks():
                copy.write(chunk)
        except NoRoom:
            return data
        return copy.finish()


async def body_of(request: Request, limit: int, if_too_large: str, scratch: Scratch = None) -> Blob:
    """Takes in a request's body, or refuses it as soon as it is known to be past the limit."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, if_too_large)
    body = Spool(limit, scratch, in_memory=_PIECE_BYTES)
    try:
        async for chunk in request.stream():
            body.write(chunk)
    except TooLarge:
        raise HTTPException(413, if_too_large) from None
    except ClientDisconnect:
        raise HTTPException(400, "the upload was cut short") from None
    return body.finish()


def _sending(data: Blob | None) -> Response:
    if data is None:
        raise HTTPException(404, NO_SUCH_ENTRY)
    if len(data) <= _PIECE_BYTES:
        return Response(data.view(), media_type=_BINARY)
    return StreamingResponse(data.chunks(_PIECE_BYTES), headers={"content-length": str(len(data))}, media_type=_BINARY)


async def _padded(check: "asyncio.Task[Blob | None]", seconds: float) -> AsyncIterator[Chunk]:
    """Yields padding while a record is being checked, so that its reader does not take that for silence."""
    for _ in range(int(seconds / _PAD_SECONDS)):
        yield PAD
        if (await asyncio.wait([check], timeout=_PAD_SECONDS))[0]:
            break
    if data := await check:
        async for chunk in iterate_in_threadpool(data.chunks(_PIECE_BYTES)):
            yield bytes(chunk)
