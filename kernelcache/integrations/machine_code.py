"""Reads what a processor runs out of an ELF file, for `run --verify`. The rest has paths and times in it."""

import io

from kernelcache.support.imports import import_now

# The flag of a section that is loaded into memory.
_IS_LOADED = 0x2


def loaded_sections(binary: bytes) -> list[tuple[str, bytes]]:
    """Lists the name and content of each section of code or constants. Raises if the file is not ELF."""
    elf = import_now("elftools.elf.elffile").ELFFile(io.BytesIO(binary))
    return [
        (each.name, each.data())
        for each in elf.iter_sections()
        # A cubin says in .nv.info how each kernel is launched.
        if (each["sh_type"] == "SHT_PROGBITS" and each["sh_flags"] & _IS_LOADED) or each.name.startswith(".nv.info")
    ]
