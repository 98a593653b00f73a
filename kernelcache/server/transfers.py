"""Records on their way into and out of the service. However many move at once, few are in memory."""

import re
from collections.abc import Callable
from typing import TypeVar

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.server.served import SHORT_BYTES, Served
from kernelcache.storage.remote.backends.routes import NO_SUCH_ENTRY
from kernelcache.support.blob import Blob, Scratch, Spool, TooLarge
from kernelcache.support.log import printable
from kernelcache.support.units import format_size

T = TypeVar("T")

_BINARY = "application/octet-stream"
# How many long records are checked or signed at once. A check may unpack 8 MiB, and must leave threads for lookups.
_LONG_AT_ONCE = 4


class Transfers:
    """Answers the requests that carry a record."""

    def __init__(self, served: Served, max_upload: int) -> None:
        self._served = served
        self._max_upload = max_upload
        self._scratch = served.store.folder.scratch
        self._turns = anyio.CapacityLimiter(_LONG_AT_ONCE)

    async def download(self, request: Request, entry_id: str) -> Response:
        """Sends a record, or an unchecked range of one."""
        wanted = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{1,18})", request.headers.get("range", ""))
        if wanted:
            return await run_in_threadpool(self._range, entry_id, int(wanted[1]), int(wanted[2]) + 1)
        use = request.method == "GET" and request.query_params.get("use") != "0"
        data = await run_in_threadpool(self._served.get, entry_id, use=use)
        if data and self._served.would_sign(entry_id, data):
            data = await self._in_turn(self._served.signed, entry_id, data)
        return _sending(data)

    async def upload(self, request: Request, entry_id: str) -> Response:
        """Takes a record in, and stores it if it is sound."""
        too_large = f"the entry is over the service's limit of {format_size(self._max_upload)}; see --max-upload"
        data = await body_of(request, self._max_upload, too_large, self._scratch)
        try:
            stored = await self._in_turn(self._served.put, entry_id, data)
        except DamagedRecord as damage:
            status = 403 if isinstance(damage, RefusedRecord) else 400
            raise HTTPException(status, printable(f"the service does not take the entry, as {damage}")) from None
        return Response(status_code=201 if stored else 200)

    async def _in_turn(self, work: Callable[[str, Blob], T], entry_id: str, data: Blob) -> T:
        """Runs work that reads all of a record on a thread. Long records take turns."""
        limiter = self._turns if len(data) > SHORT_BYTES else None
        return await anyio.to_thread.run_sync(work, entry_id, data, limiter=limiter)

    def _range(self, entry_id: str, start: int, stop: int) -> Response:
        if (data := self._served.unchecked(entry_id)) is None:
            raise HTTPException(404, NO_SUCH_ENTRY)
        if start >= (stop := min(stop, len(data))):
            raise HTTPException(416, "the record has no such bytes", {"content-range": f"bytes */{len(data)}"})
        response = _sending(data.part(start, stop))
        response.status_code = 206
        response.headers["content-range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return response


async def body_of(request: Request, limit: int, if_too_large: str, scratch: Scratch = None) -> Blob:
    """Takes in a request's body, or refuses it as soon as it is known to be past the limit."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, if_too_large)
    body = Spool(limit, scratch, in_memory=SHORT_BYTES)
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
    if len(data) <= SHORT_BYTES:
        return Response(data.view(), media_type=_BINARY)
    return StreamingResponse(data.chunks(SHORT_BYTES), headers={"content-length": str(len(data))}, media_type=_BINARY)
