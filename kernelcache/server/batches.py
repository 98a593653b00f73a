"""Streams many records in one answer.

The nodes of a job ask for the same ones together, so a record that has been checked and signed is kept for a moment.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable

import msgpack
from starlette.responses import Response, StreamingResponse

from kernelcache.server.lanes import Lane, Turnstile
from kernelcache.server.served import Served
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.writes import writes_of
from kernelcache.storage.remote.backends.routes import MAX_BATCHED_BYTES
from kernelcache.support.log import warn_once

_packed: Callable[[object], bytes] = msgpack.packb
_NO_RECORD, _TOO_LONG = _packed(None), _packed(False)
# An answer goes out in pieces of this size, and a slow reader has only its next two in memory.
_PIECE_BYTES = 128 << 10
_KEPT_BYTES, _KEPT_SECONDS = 128 << 20, 10.0
# What keeping an item takes, beside its bytes.
_OVERHEAD_BYTES = 500
_SENDERS_A_ROUND = 8
_LOADERS, _LOADED_AT_ONCE = 2, 32


class Batches:
    """Answers the requests for batches. Its async methods alone touch what is kept, so that takes no lock."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._looking, self._loaders = Lane(1), Lane(_LOADERS)
        self._loading: dict[str, asyncio.Task[dict[str, bytes]]] = {}
        self._sending = Turnstile(_SENDERS_A_ROUND)
        # Each write's item of an answer, after the time when it was loaded. The oldest is first.
        self._kept: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._kept_bytes = 0

    async def answer(self, entry_ids: list[str]) -> Response:
        """Sends one item for each id, in their order."""
        writes = await self._looking.run_shared(" ".join(entry_ids), lambda: self._writes_of(entry_ids))
        self._forget_old()
        return StreamingResponse(self._pieces(entry_ids, writes), media_type="application/octet-stream")

    def _writes_of(self, entry_ids: list[str]) -> list[str]:
        """Names each entry's write, or gives "" for one that is not there."""
        writes = self._served.mending(lambda: writes_of(self._served.store, entry_ids))
        return [writes.get(each, "") for each in entry_ids]

    async def _pieces(self, entry_ids: list[str], writes: list[str]) -> AsyncIterator[bytes]:
        parts: list[memoryview] = []
        room = _PIECE_BYTES
        for at, write in enumerate(writes):
            item = self._kept_item(write)
            if item is None and parts:
                # Loading may have to wait its turn, which must not add to the reader's silence.
                yield await self._in_turn(parts)
                parts, room = [], _PIECE_BYTES
            if item is None:
                ahead = slice(at, at + _LOADED_AT_ONCE)
                item = self._kept_item(write) or (await self._loaded(entry_ids[ahead], writes[ahead]))[write]
            rest = memoryview(item)
            while len(rest) >= room:
                yield await self._in_turn([*parts, rest[:room]])
                parts, rest, room = [], rest[room:], _PIECE_BYTES
            parts.append(rest)
            room -= len(rest)
        yield b"".join(parts)

    async def _in_turn(self, parts: list[memoryview]) -> bytes:
        await self._sending.pass_through()
        return b"".join(parts)

    def _kept_item(self, write: str) -> bytes | None:
        if not write:
            return _NO_RECORD
        return kept[1] if (kept := self._kept.get(write)) else None

    async def _loaded(self, entry_ids: list[str], writes: list[str]) -> dict[str, bytes]:
        """Loads the first few of these items, or joins another answer's loading of the first one."""
        if (loading := self._loading.get(writes[0])) is None:
            lacking = {write: each for each, write in zip(entry_ids, writes) if self._kept_item(write) is None}
            loading = self._loading[writes[0]] = asyncio.create_task(self._load(lacking))
            loading.add_done_callback(lambda _: self._loading.pop(writes[0]))
        # A reader that hangs up must not end it for the others.
        return await asyncio.shield(loading)

    async def _load(self, ids_by_write: dict[str, str]) -> dict[str, bytes]:
        items = await self._loaders.run(lambda: self._items(ids_by_write))
        for write, item in items.items():
            if write not in self._kept:
                self._kept[write] = time.monotonic(), item
                self._kept_bytes += len(item) + _OVERHEAD_BYTES
        self._forget_old()
        return items

    def _items(self, ids_by_write: dict[str, str]) -> dict[str, bytes]:
        """Makes the items of these writes, or of the first few if they fill a piece."""
        items: dict[str, bytes] = {}
        for write, entry_id in ids_by_write.items():
            items[write] = self._item(entry_id)
            if sum(map(len, items.values())) >= _PIECE_BYTES:
                break
        return items

    def _item(self, entry_id: str) -> bytes:
        served = self._served
        try:
            data = served.get(entry_id, use=False)
            if data and len(data) <= MAX_BATCHED_BYTES and served.would_sign(entry_id, data):
                data = served.signed(entry_id, data)
        except StoreFault as fault:
            # The status has been sent. A lookup of the entry will meet the fault, and report it.
            warn_once((served.store.folder, "store"), f"{fault}.")
            return _NO_RECORD
        if data is None:
            return _NO_RECORD
        return _TOO_LONG if len(data) > MAX_BATCHED_BYTES else _packed(data.view())

    def _forget_old(self) -> None:
        oldest = time.monotonic() - _KEPT_SECONDS
        while self._kept and (self._kept_bytes > _KEPT_BYTES or next(iter(self._kept.values()))[0] < oldest):
            self._kept_bytes -= len(self._kept.popitem(last=False)[1][1]) + _OVERHEAD_BYTES
