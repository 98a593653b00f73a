"""What of NVRTC's output is the same in every build, for `run --verify` to compare."""

import io
import re
from collections.abc import Mapping

from kernelcache.entries.entry import BINARY, Content, Entry, contents_of

# Internal symbols and anonymous namespaces are named after the process. Line tables and __FILE__ hold paths.
_ONE_OFF_NAME = re.compile(rb"_INTERNAL_|_GLOBAL__N_")
_LINE_TABLE = re.compile(rb"\.debug_line|\n\s*\.file\s")
_SOURCE_PATH = re.compile(rb"\0/[^\0]{1,4096}\.(?:cu|cuh|h|hpp|inl)\0|/include/")
_CODE_OR_DATA = re.compile(r"(?:\.rela?)?(?:\.text|\.nv\.(?:constant\d+|global\.init|info|shared))")


def repeatable_parts(entry: Entry) -> Mapping[str, Content] | None:
    """Returns the files of an entry that NVRTC built. Of a cubin with one-off names or paths, only its code and data.

    Returns None where those cannot be told from the rest.
    """
    binary, files = entry.binary, dict(contents_of(entry))
    if not any(each.search(binary) for each in (_ONE_OFF_NAME, _LINE_TABLE, _SOURCE_PATH)):
        return files
    if not binary.startswith(b"\x7fELF"):
        return None
    sections = _code_and_data(binary)
    if any(_SOURCE_PATH.search(b"\0" + data) or _ONE_OFF_NAME.search(data) for data in sections.values()):
        return None
    del files[BINARY]
    return files | sections


def _code_and_data(cubin: bytes) -> dict[str, bytes]:
    """Returns a cubin's sections that a GPU runs or reads, or that say how to load those."""
    from elftools.elf.elffile import ELFFile

    sections: dict[str, bytes] = {}
    for section in ELFFile(io.BytesIO(cubin)).iter_sections():
        if kind := _CODE_OR_DATA.match(section.name):
            # One with a one-off name goes by its position.
            is_one_off = _ONE_OFF_NAME.search(section.name.encode())
            sections[f"{kind[0]} {len(sections)}" if is_one_off else section.name] = section.data()
    return sections
