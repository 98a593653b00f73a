"""Reads each kernel's registers and memory out of a cubin, without loading it."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

# In a .nv.info section: the layout of an attribute that carries its own length, and two such attributes.
_SIZED = 0x04
_FRAME_SIZE = 0x11
_REGISTER_COUNT = 0x2F


class Resources(NamedTuple):
    """What one function of a cubin uses."""

    function: str
    registers: int
    # With what the driver reserves in each block: 1 kB from sm_90 on, if the kernel uses any.
    shared_bytes: int
    stack_bytes: int


def resources(binary: bytes) -> list[Resources]:
    """Lists what each function of a cubin uses. The list is empty for any other binary."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    try:
        elf = ELFFile(io.BytesIO(binary))
        sections = {section.name: section for section in elf.iter_sections()}
        symbols = sections[".symtab"]
        if elf["e_machine"] != "EM_CUDA" or not isinstance(symbols, SymbolTableSection):
            return []
        values = {
            (kind, symbols.get_symbol(at).name): value for kind, at, value in _attributes(sections[".nv.info"].data())
        }
    except (ELFError, KeyError, ValueError, OverflowError, struct.error):
        return []
    shared = {
        name.removeprefix(".nv.shared."): section["sh_size"]
        for name, section in sections.items()
        if name.startswith(".nv.shared.")
    }
    return sorted(
        Resources(name, registers, shared.get(name, 0), values.get((_FRAME_SIZE, name), 0))
        for (kind, name), registers in values.items()
        if kind == _REGISTER_COUNT
    )


def _attributes(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The kind, symbol and value of each attribute that is wanted."""
    offset = 0
    while offset < len(data):
        layout, kind, size = struct.unpack_from("<BBH", data, offset)
        if layout == _SIZED and kind in (_FRAME_SIZE, _REGISTER_COUNT):
            yield kind, *struct.unpack_from("<II", data, offset + 4)
        offset += 4 + (size if layout == _SIZED else 0)
