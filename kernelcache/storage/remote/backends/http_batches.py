"""Reads the service's answer to a batch: for each id a record, nil if it has none, or false if it is too long."""

from collections.abc import Iterator, Sequence

import msgpack

from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Taker
from kernelcache.storage.remote.backends.routes import MAX_BATCHED_BYTES
from kernelcache.support.blob import CHUNK_BYTES, Blob, Chunk

_MALFORMED = "its answer to a batch is cut short or malformed"
# Room for the unfinished record and the next chunk, and for no other kind of item that has a length.
_LIMITS = {"max_buffer_size": 2 * MAX_BATCHED_BYTES + CHUNK_BYTES, "max_bin_len": MAX_BATCHED_BYTES}
_LIMITS |= dict.fromkeys(("max_str_len", "max_array_len", "max_map_len", "max_ext_len"), 0)


class BatchReader:
    """Hands on the records of one batch as they arrive."""

    def __init__(self, entry_ids: Sequence[str], take: Taker) -> None:
        self._ids, self._take = entry_ids, take
        self._taken = 0
        self.long_ones: list[str] = []
        # False once the taker has had enough.
        self.goes_on = True

    def read(self, chunks: Iterator[Chunk], _: int | None) -> Blob:
        """Reads one answer. If the request was made again, it passes over what the last answer brought."""
        items = _items_in(chunks)
        for number, entry_id in enumerate(self._ids):
            item = next(items, _MALFORMED)
            if not (isinstance(item, bytes) or item is None or item is False):
                raise OSError(_MALFORMED)
            if number == self._taken:
                self._taken += 1
                if item is False:
                    self.long_ones.append(entry_id)
                self.goes_on = self._take(entry_id, Blob(item) if item else None)
                if not self.goes_on:
                    return Blob()
                # The taker's time is not the service's silence.
                progress.moved()
        # Only a connection whose answer was read to its end is used again.
        for _item in items:
            raise OSError(_MALFORMED)
        return Blob()


def _items_in(chunks: Iterator[Chunk]) -> Iterator[object]:
    unpacker = msgpack.Unpacker(**_LIMITS)
    for chunk in chunks:
        # The answer declares no size. The number of ids and the limit on a record bound what this can earn.
        progress.expect(len(chunk))
        try:
            unpacker.feed(chunk)
            items = list(unpacker)
        except (ValueError, msgpack.UnpackException):
            raise OSError(_MALFORMED) from None
        yield from items
