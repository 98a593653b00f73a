"""What of NVRTC's output is the same in every build, for `run --verify` to compare."""

import io
import re
from collections.abc import Mapping

from kernelcache.entries.entry import BINARY, Content, Entry, contents_of

# Internal symbols and anonymous namespaces are named after the process. Line tables and __FILE__ hold paths.
_ONE_OFF_NAME = re.compile(rb"_INTERNAL_|_GLOBAL__N_")
_LINE_TABLE = re.compile(rb"\.debug_line|\n\s*\.file\s")
_SOURCE_PATH = re.compile(rb"\0/[^\0]{1,4096}\.(?:cu|cuh|h|hpp|inl)\0|/include/")
_ONE_OFF_SYMBOL = re.compile(rb"\b\w*(?:_INTERNAL_|_GLOBAL__N_)\w*")
# A string that starts with "/" and ends with ".h" or the like.
_PATH_IN_PTX = re.compile(rb"\{47, [\d, ]*46, (?:104|99, 117)\b")
_CODE_OR_DATA = re.compile(r"(?:\.rela?)?(?:\.text|\.nv\.(?:constant\d+|global\.init|info|shared))")


def repeatable_parts(entry: Entry) -> Mapping[str, Content] | None:
    """Returns the files of an entry that NVRTC built. Of a cubin with one-off names or paths, only its code and data.

    Returns None where those cannot be told from the rest.
    """
    binary, files = entry.binary, dict(contents_of(entry))
    if not any(each.search(binary) for each in (_ONE_OFF_NAME, _LINE_TABLE, _SOURCE_PATH, _PATH_IN_PTX)):
        return files
    if not binary.startswith(b"\x7fELF"):
        return _of_ptx(binary, files)
    sections = _code_and_data(binary)
    if any(_SOURCE_PATH.search(b"\0" + data) or _ONE_OFF_NAME.search(data) for data in sections.values()):
        return None
    del files[BINARY]
    return files | sections


def _of_ptx(text: bytes, files: dict[str, Content]) -> Mapping[str, Content] | None:
    """Numbers the one-off names. PTX spells a string in numbers, so a path in its data is looked for as that."""
    if not text.lstrip().startswith((b"//", b".version")) or _LINE_TABLE.search(text) or _PATH_IN_PTX.search(text):
        return None
    numbers: dict[bytes, bytes] = {}
    return files | {BINARY: _ONE_OFF_SYMBOL.sub(lambda name: numbers.setdefault(name[0], b"$%d" % len(numbers)), text)}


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
