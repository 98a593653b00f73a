"""What `run --verify` compares of two builds of one compile, which may have been made in other folders.

It is all of their bytes, unless those differ by a path or by a name that nvcc makes up from one. Then it is their code
and data. Only if the path or the name is among those can they not be compared.
"""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import zstandard
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from kernelcache.entries.entry import BINARY

_SCRATCH_NAME = re.compile(rb"(?<=tmpxft_)[0-9a-f]{8}_[0-9a-f]{8}")
# nvcc names a module by a hash of its path, and at times by its process. gcc's code for the link has a random number.
_MADE_UP_NAME = rb"_[0-9a-f]{8}_\d+_\w+|\.gnu\.lto_[\w.]+"
_FILE_IN_PTX = re.compile(rb"^\s*\.file\s.*\n", re.MULTILINE)
_ZSTD_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))
_LINE_INFORMATION = (b".nv_debug_line_sass", b"\t.file\t")
_IS_LOADED, _IS_COMPRESSED = 0x2, 0x800

Parts = dict[str, bytes]


def parts_to_compare(
    stored: bytes, fresh: bytes, source: str, folders: Iterable[str]
) -> Callable[[bytes], Parts | None]:
    """Returns the function that gives the comparable parts of either build. `folders` are those of this node."""
    paths = b"|".join(re.escape(os.fsencode(each)) for each in folders if each != "/")
    name = re.escape(os.fsencode(os.path.basename(source)))
    of_this_node = re.compile(rb'(?:%s)[^\0\n"]*|/?%s|%s' % (paths or b"(?!)", name, _MADE_UP_NAME))
    old, new = (set(of_this_node.findall(_opened(each))) for each in (stored, fresh))
    # nvcc's line information has the time of each file.
    dated = {mark for mark in _LINE_INFORMATION if mark in _opened(fresh)}
    if _whole(stored) == _whole(fresh) or (old == new and not dated and not _has_a_compressed_section(fresh)):
        return _whole
    ours, either = (new - old) | dated, (old ^ new) | dated
    if not fresh.startswith(b"\x7fELF"):
        return _text if _text(stored) == _text(fresh) or not _has_any(_text(fresh)[BINARY], ours) else _nothing
    if b".gnu.lto_" in fresh:
        return _nothing
    if not stored.startswith(b"\x7fELF"):
        return _whole
    before, now = _loaded(stored), _loaded(fresh)
    changed = {name for name in before.keys() | now.keys() if before.get(name) != now.get(name)}
    # A string's length can be in the code too, so nothing else that differs proves anything.
    is_excused = any(_has_any(each.get(name, b""), either) for name in changed for each in (before, now))
    return _nothing if is_excused else _loaded


def _whole(binary: bytes) -> Parts:
    return {BINARY: _SCRATCH_NAME.sub(b"0" * 17, binary)}


def _text(binary: bytes) -> Parts:
    return {BINARY: re.sub(rb"\d*(_INTERNAL|_GLOBAL__N_)(?:%s)" % _MADE_UP_NAME, rb"\1", _FILE_IN_PTX.sub(b"", binary))}


def _nothing(_: bytes) -> None:
    return None


def _loaded(binary: bytes) -> Parts:
    """Returns an ELF file's code and data, and what it links to. A section with a made-up name goes by its position."""
    parts: Parts = {}
    for section in ELFFile(io.BytesIO(binary)).iter_sections():
        if section["sh_flags"] & _IS_LOADED and section["sh_type"] != "SHT_NOBITS":
            is_named = section.name not in parts and not re.search(_MADE_UP_NAME, section.name.encode())
            parts[section.name if is_named else f"section {len(parts)}"] = section.data()
        elif isinstance(section, SymbolTableSection):
            names = (each.name.encode() for each in section.iter_symbols() if each["st_shndx"] == "SHN_UNDEF")
            parts["undefined symbols"] = re.sub(_MADE_UP_NAME, b"", b"\n".join(names))
    return parts


def _has_a_compressed_section(binary: bytes) -> bool:
    sections = ELFFile(io.BytesIO(binary)).iter_sections() if binary.startswith(b"\x7fELF") else ()
    return any(each["sh_flags"] & _IS_COMPRESSED for each in sections)


def _has_any(data: bytes, marks: set[bytes]) -> bool:
    opened = _opened(data)
    return any(mark in opened for mark in marks)


def _opened(binary: bytes) -> bytes:
    """Adds to a binary the content of the device code that is compressed in it."""

    def frames() -> Iterator[bytes]:
        for start in _ZSTD_FRAME.finditer(binary):
            with suppress(zstandard.ZstdError):
                yield zstandard.ZstdDecompressor().decompressobj().decompress(memoryview(binary)[start.start() :])

    return b"\0".join([_whole(binary)[BINARY], *frames()])
