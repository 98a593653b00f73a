"""Runs of bytes that may be too long for memory."""

import io
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from kernelcache.support.files import OpenFile, open_file
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.units import format_size

if TYPE_CHECKING:
    import tempfile
else:
    tempfile = late("tempfile")

Chunk = bytes | memoryview
# Names the folder for a temporary file, once one is needed. None, in either place, stands for TMPDIR.
Scratch = Callable[[], str | None] | None
CHUNK_BYTES = 1 << 20
# Anything longer stays in a file, and so keeps a descriptor open.
MAX_IN_MEMORY = 8 << 20


class TooLarge(OSError):
    """There were more bytes than a stated limit."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"it is over the limit of {format_size(limit)}")


class NoRoom(OSError):
    """A temporary copy of many bytes cannot be written."""


class Stream(ABC):
    """Bytes that can be read in chunks, any number of times and from any thread."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yields all of the bytes, in order."""

    def read(self) -> bytes:
        """Returns all of the bytes at once."""
        # Unlike a join, this never holds them twice.
        whole = io.BytesIO()
        self.write_to(whole)
        return whole.getvalue()

    def write_to(self, file: IO[bytes]) -> None:
        """Writes all of the bytes to a buffered file, and flushes it."""
        for chunk in self.chunks():
            file.write(chunk)
        file.flush()


class NamedFile(Stream):
    """A file that is opened only while it is read. It must keep the size that it has now."""

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a plain file")
        self._path = os.path.abspath(path)
        self._size = status.st_size
        self.is_executable = bool(status.st_mode & stat.S_IXUSR)

    def __len__(self) -> int:
        return self._size

    def chunks(self) -> Iterator[Chunk]:
        """Yields all of the bytes, in order. Raises OSError if the file has changed its size."""
        with open_file(self._path, os.O_RDONLY) as file:
            yield from Blob(_FilePart(file, range(self._size))).chunks()
            if os.fstat(file.fileno()).st_size != self._size:
                raise OSError(f"{self._path} grew while it was being read")


class _FilePart(NamedTuple):
    """A range of an open file, which outlasts the file's removal."""

    file: OpenFile
    span: range


class Blob(Stream):
    """An immutable run of bytes, made of pieces in memory or in open files. Cutting and joining copy nothing."""

    def __init__(self, *pieces: "Chunk | _FilePart") -> None:
        self._pieces = [memoryview(piece) if isinstance(piece, bytes) else piece for piece in pieces]
        self._length = sum(map(_length, self._pieces))

    @classmethod
    def in_file(cls, file: OpenFile, limit: int | None = None) -> "Blob":
        """Stands for all of an open file, and reads none of it yet. Raises TooLarge if it is past the limit."""
        size = os.fstat(file.fileno()).st_size
        if limit is not None and size > limit:
            raise TooLarge(limit)
        return cls(_FilePart(file, range(size)))

    @classmethod
    def collect(cls, chunks: Iterable[Chunk], limit: int, scratch: Scratch = None) -> "Blob":
        """Takes a copy of chunks that come only once. Raises TooLarge as soon as they pass the limit."""
        spool = Spool(limit, scratch)
        for chunk in chunks:
            spool.write(chunk)
        return spool.finish()

    def __len__(self) -> int:
        return self._length

    def loaded(self) -> "Blob":
        """Reads a short run of one file into memory, so that the file can close. Any other is returned as it is."""
        if len(self._pieces) == 1 and isinstance(piece := self._pieces[0], _FilePart) and self._length <= MAX_IN_MEMORY:
            return Blob(os.pread(piece.file.fileno(), self._length, piece.span.start))
        return self

    def __add__(self, other: "Blob") -> "Blob":
        return Blob(*self._pieces, *other._pieces)

    def __reduce__(self) -> tuple[object, ...]:
        return Blob, (self.read(),)

    def part(self, start: int, stop: int | None = None) -> "Blob":
        """Returns the bytes from `start` up to `stop`, or as many of them as there are."""
        stop = self._length if stop is None else stop
        pieces: list[Chunk | _FilePart] = []
        for piece in self._pieces:
            if start < (length := _length(piece)) and stop > 0:
                cut = slice(max(start, 0), stop)
                pieces.append(_FilePart(piece.file, piece.span[cut]) if isinstance(piece, _FilePart) else piece[cut])
            start, stop = start - length, stop - length
        return Blob(*pieces)

    def view(self, start: int = 0, stop: int | None = None) -> memoryview:
        """Returns a part in memory, without a copy if it is there already."""
        if len(self._pieces) == 1 and isinstance(piece := self._pieces[0], memoryview):
            return piece[start:stop]
        return memoryview(self.part(start, stop).read())

    def chunks(self, most: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Yields all of the bytes, in order. Raises OSError if a file has become shorter."""
        for piece in self._pieces:
            if isinstance(piece, memoryview):
                for start in range(0, len(piece), most):
                    yield piece[start : start + most]
                continue
            position = piece.span.start
            while position < piece.span.stop:
                # A descriptor's own position is shared with other threads and with forked children.
                chunk = os.pread(piece.file.fileno(), min(most, piece.span.stop - position), position)
                if not chunk:
                    raise OSError("a file was cut short while it was being read")
                position += len(chunk)
                yield chunk


class Spool:
    """Gathers chunks into a Blob: in memory while they are few, then in a file with no name."""

    def __init__(self, limit: int, scratch: Scratch = None, *, in_memory: int = MAX_IN_MEMORY) -> None:
        self._limit = limit
        self._in_memory = in_memory
        self._scratch = scratch
        self._folder: str | None = None
        self._waiting: list[Chunk] = []
        self._file: OpenFile | None = None
        self._length = 0

    def write(self, chunk: Chunk) -> None:
        """Adds a chunk. Raises TooLarge if that passes the limit, and NoRoom if the file cannot take it."""
        self._length += len(chunk)
        if self._length > self._limit:
            raise TooLarge(self._limit)
        self._waiting.append(chunk)
        if self._length > self._in_memory:
            try:
                self._flush()
            except OSError as error:
                place = self._folder or "TMPDIR"
                raise NoRoom(f"a temporary copy cannot be written in {place}: {cause_of(error)}") from None

    def finish(self) -> Blob:
        """Returns all that was written."""
        return Blob(_FilePart(self._file, range(self._length)) if self._file else b"".join(self._waiting))

    def _flush(self) -> None:
        if self._file is None:
            self._folder = self._scratch() if self._scratch else None
            with tempfile.TemporaryFile(prefix="kernelcache-", dir=self._folder) as nameless:
                self._file = OpenFile(os.dup(nameless.fileno()), "r+")
        with open(self._file.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines(self._waiting)
        self._waiting.clear()


def _length(piece: "Chunk | _FilePart") -> int:
    return len(piece.span) if isinstance(piece, _FilePart) else len(piece)
