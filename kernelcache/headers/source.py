"""Source: the inputs of one NVRTC compile, before any header has been looked for."""

import codecs
import os
from typing import NamedTuple

from kernelcache.errors import ArgumentError

# Of one source and its user's headers together. The largest header libraries have a tenth of this.
MAX_SOURCE_BYTES = 256 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Options(NamedTuple):
    """NVRTC's options, sorted by kind."""

    include_dirs: list[str]
    pre_includes: list[str]
    architectures: list[str]
    others: list[str]
    # Why a key cannot cover them, if it cannot.
    unknowable: str

    @property
    def search_beside(self) -> bool:
        """Whether a quoted include is first looked for beside the file that includes it."""
        return not {"--no-source-include", "-no-source-include"} & set(self.others)

    def for_nvrtc(self) -> tuple[str, ...]:
        """Returns the options as NVRTC takes them, without the architectures."""
        return (
            *(f"--include-path={path}" for path in self.include_dirs),
            *(f"--pre-include={path}" for path in self.pre_includes),
            *self.others,
        )


class Source(NamedTuple):
    """CUDA source as its caller gave it."""

    text: bytes
    # Quoted includes are looked for beside it. With None there is nothing beside the source.
    path: str | None
    options: Options
    name_expressions: tuple[str, ...]

    @property
    def folder(self) -> str | None:
        """The folder of `path`."""
        return None if self.path is None else os.path.dirname(self.path) or "."


def read_source(path: str) -> bytes:
    """Reads a source file and normalizes it with `clean`. Raises ArgumentError if it is too large."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe or a device has no size, and may have no end.
        if size > MAX_SOURCE_BYTES or len(data := file.read(-1 if size else MAX_SOURCE_BYTES + 1)) > MAX_SOURCE_BYTES:
            raise ArgumentError(f"{path} is larger than the {MAX_SOURCE_BYTES >> 20} MiB that a source may have")
    return clean(data, path)


def clean(data: bytes, label: str) -> bytes:
    """Normalizes source text: UTF-16 and UTF-32 to UTF-8, no byte order mark, and LF line ends.

    NVRTC refuses a byte order mark, and takes UTF-16 for an empty program. Trailing NULs are dropped, and any other NUL
    raises ArgumentError. Other bytes stay as they are.
    """
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and len(data) > 1 and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        data = data.decode(encoding).encode() if encoding else data.removeprefix(codecs.BOM_UTF8)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{label} looks like {encoding}, but is not ({error.reason})") from None
    if b"\0" in data.rstrip(b"\0"):
        raise ArgumentError(f"{label} has a NUL byte in it, where NVRTC would stop reading")
    return data.rstrip(b"\0").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
