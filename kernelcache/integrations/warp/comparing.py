"""What `run --verify` compares of a Warp module for the CPU."""

import io
import re

from kernelcache.entries.entry import Entry

_IS_LOADED = 0x2
# Warp's own headers name themselves in their messages.
_FOLDER_OF_A_HEADER = re.compile(rb"/[^\0]*/(?=native/[^\0]+\.h\0)")
# A source's folder is made for each build.
_FOLDER_OF_THE_SOURCE = re.compile(rb"/[^\0]*_p\d+_t\d+/(?=[^\0/]+\.cpp)")


def parts_of_object(entry: Entry) -> dict[str, bytes]:
    """Returns an object's code and data, by section. Its symbols and its debug information name the build's folder."""
    from elftools.elf.elffile import ELFFile

    sections = ELFFile(io.BytesIO(entry.binary)).iter_sections()
    loaded = (each for each in sections if each["sh_flags"] & _IS_LOADED and each["sh_type"] != "SHT_NOBITS")
    return {
        f"{section.name} (section {number})": _FOLDER_OF_THE_SOURCE.sub(
            b"", _FOLDER_OF_A_HEADER.sub(b"", section.data())
        )
        for number, section in enumerate(loaded)
    }
