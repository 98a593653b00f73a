"""The zstd frames that hold the files of an entry."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kernelcache.errors import DamagedRecord
from kernelcache.support.blob import CHUNK_BYTES, MAX_IN_MEMORY, Blob, Chunk, Stream
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import hashlib

    import zstandard
else:
    hashlib = late("hashlib")
    zstandard = late("zstandard")

_LEVEL = 3
# A frame chooses how much memory its reader needs. Ours ask for 2 MiB.
_MAX_WINDOW_BYTES = 32 << 20
# Every zstd reader passes over a frame that starts so.
_SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18"


def compress(content: Stream, least: int = 0) -> Iterator[bytes]:
    """Yields one frame that holds the content, and then filler if that is shorter than `least` bytes."""
    for chunk in _frame_of(content):
        least -= len(chunk)
        yield chunk
    if least > 0:
        # Noise, so that it keeps its size in a bundle that another tool compresses.
        noise = hashlib.shake_128().digest(CHUNK_BYTES)
        yield _SKIPPABLE_FRAME + least.to_bytes(4, "little")
        yield from (noise[:left] for left in range(least, 0, -CHUNK_BYTES))


def _frame_of(content: Stream) -> Iterator[bytes]:
    frame = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True).compressobj(size=len(content))
    try:
        for chunk in content.chunks():
            yield frame.compress(chunk)
        yield frame.flush()
    except zstandard.ZstdError as error:
        # Such as when it has no memory.
        raise OSError(f"it cannot be compressed ({error})") from None


class Compressed(Stream):
    """The content of a frame, which is unpacked as it is read and never past the size that its record states."""

    def __init__(self, frame: Blob, size: int) -> None:
        self._frame = frame
        self._size = size

    def __len__(self) -> int:
        return self._size

    def chunks(self) -> Iterator[Chunk]:
        """Yields the content, or raises DamagedRecord."""
        return self._pieces(CHUNK_BYTES)

    def read(self) -> bytes:
        """Returns all of the content. If it is small, zstd writes it straight to its place."""
        return b"".join(self._pieces(MAX_IN_MEMORY)) if self._size <= MAX_IN_MEMORY else super().read()

    def _pieces(self, most: int) -> Iterator[bytes]:
        source: Any = _Reader(self._frame.chunks())
        reader = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).stream_reader(source)
        left = self._size
        try:
            while left and (chunk := reader.read(min(left, most))):
                left -= len(chunk)
                yield chunk
            if left or reader.read(1):
                raise DamagedRecord("a file in it does not unpack to its stated size")
        except zstandard.ZstdError as error:
            raise DamagedRecord(f"a file in it does not unpack ({error})") from None


class _Reader(io.RawIOBase):
    """Hands chunks to zstd, which takes as much as each read gives it."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks

    def read(self, size: int = -1) -> bytes:
        """Returns the next chunk, whatever its size."""
        return bytes(next(self._chunks, b""))
