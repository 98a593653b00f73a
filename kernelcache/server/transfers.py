"""Records on their way into and out of the service. However many move at once, few are in memory."""

import re
from collections.abc import AsyncIterator
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from kernelcache.entries.run_entries import is_run_data
from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.server.lanes import Lane, Turnstile
from kernelcache.server.served import SHORT_BYTES, Served
from kernelcache.storage.remote.backends.routes import NO_SUCH_ENTRY
from kernelcache.support.blob import Blob, Chunk, Scratch, Spool, TooLarge
from kernelcache.support.log import printable
from kernelcache.support.units import format_size

_BINARY = "application/octet-stream"
# How many long records are checked or signed at once. A check may unpack 8 MiB, and must leave threads for lookups.
_LONG_AT_ONCE = 4
# Writes, and reads that no job's lookup waits for, have a few threads of their own, so that no lookup queues behind a
# fleet's. The store takes one write at a time anyway.
_WRITES_AT_ONCE, _READS_AT_ONCE = 2, 4
# A slow reader of a long record has two such pieces in memory.
_PIECE_BYTES = 256 << 10
_SENDERS_A_ROUND = 24


class Transfers:
    """Answers the requests that carry a record."""

    def __init__(self, served: Served, max_upload: int) -> None:
        self._served = served
        self._max_upload = max_upload
        self._scratch = served.store.folder.scratch
        self._long, self._writes = Lane(_LONG_AT_ONCE), Lane(_WRITES_AT_ONCE)
        self._bulk, self._run_data = Lane(_READS_AT_ONCE), Lane(_READS_AT_ONCE)
        self._senders = Turnstile(_SENDERS_A_ROUND)

    async def download(self, request: Request, entry_id: str) -> Response:
        """Sends a record, or an unchecked range of one."""
        wanted = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{1,18})", request.headers.get("range", ""))
        if wanted:
            return await run_in_threadpool(self._range, entry_id, int(wanted[1]), int(wanted[2]) + 1)
        is_lookup = request.method == "GET" and request.query_params.get("use") != "0"
        lane = self._run_data if is_run_data(entry_id) else self._bulk
        read = partial(self._served.get, entry_id, use=is_lookup)
        data = await (run_in_threadpool(read) if is_lookup else lane.run_shared(entry_id, read))
        if data and self._served.would_sign(entry_id, data):
            run = self._long.run if len(data) > SHORT_BYTES else run_in_threadpool if is_lookup else lane.run
            data = await run(partial(self._served.signed, entry_id, data))
        return self._sending(data, is_bulk=not is_lookup)

    async def upload(self, request: Request, entry_id: str) -> Response:
        """Takes a record in, and stores it if it is sound."""
        too_large = f"the entry is over the service's limit of {format_size(self._max_upload)}; see --max-upload"
        data = await body_of(request, self._max_upload, too_large, self._scratch)
        try:
            lane = self._long if len(data) > SHORT_BYTES else self._writes
            stored = await lane.run(partial(self._served.put, entry_id, data))
        except DamagedRecord as damage:
            status = 403 if isinstance(damage, RefusedRecord) else 400
            raise HTTPException(status, printable(f"the service does not take the entry, as {damage}")) from None
        return Response(status_code=201 if stored else 200)

    async def remove(self, entry_id: str) -> Response:
        """Removes an entry, if it is there."""
        served = self._served
        await self._writes.run(lambda: served.mending(lambda: served.store.remove([entry_id])))
        return Response(status_code=204)

    def _range(self, entry_id: str, start: int, stop: int) -> Response:
        if (data := self._served.unchecked(entry_id)) is None:
            raise HTTPException(404, NO_SUCH_ENTRY)
        if start >= (stop := min(stop, len(data))):
            raise HTTPException(416, "the record has no such bytes", {"content-range": f"bytes */{len(data)}"})
        response = self._sending(data.part(start, stop), is_bulk=False)
        response.status_code = 206
        response.headers["content-range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return response

    def _sending(self, data: Blob | None, *, is_bulk: bool) -> Response:
        if data is None:
            raise HTTPException(404, NO_SUCH_ENTRY)
        if len(data) <= SHORT_BYTES:
            return Response(data.view(), media_type=_BINARY)
        pieces = self._bulk_pieces(data) if is_bulk else data.chunks(_PIECE_BYTES)
        return StreamingResponse(pieces, headers={"content-length": str(len(data))}, media_type=_BINARY)

    async def _bulk_pieces(self, data: Blob) -> AsyncIterator[Chunk]:
        for start in range(0, len(data), _PIECE_BYTES):
            # Those who opened the record together share its pieces in memory, for as long as they keep pace.
            piece = await self._bulk.run_shared((data, start), partial(data.view, start, start + _PIECE_BYTES))
            await self._senders.pass_through()
            yield piece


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
