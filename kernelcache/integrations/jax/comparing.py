"""The parts of an XLA executable that every compile repeats. Its bytes have the source's paths, and ids, among them."""

import re
import sys
from typing import Any

from kernelcache.entries.key import digest
from kernelcache.integrations.machine_code import loaded_sections

# The header of a relocatable object of 64 bits, as each kernel for the CPU is.
_OBJECT_FILE = re.compile(rb"\x7fELF\x02\x01\x01.{9}\x01\x00", re.DOTALL)
# Its section table lies this far into the header, and the table's number of rows this far.
_TABLE_AT, _ROWS_AT, _ROW_BYTES = 40, 60, 64


def parts_of(executable: Any, binary: bytes) -> dict[str, bytes]:
    """Returns the optimised HLO and the digests of the machine code of an executable that was loaded from `binary`."""
    modules = executable.hlo_modules()
    # Names follow those of the program's variables, which are not in the key.
    style = sys.modules[type(modules[0]).__module__].HloPrintOptions.canonical()
    style.print_large_constants = style.print_backend_config = True
    text = "\n".join(module.to_string(style) for module in modules)
    objects = (_object_at(binary, found.start()) for found in _OBJECT_FILE.finditer(binary))
    code = sorted(digest(content) for each in objects for _, content in loaded_sections(each))
    return {"optimised HLO": text.encode(), "machine code": "\n".join(code).encode()}


def _object_at(binary: bytes, start: int) -> bytes:
    table = int.from_bytes(binary[start + _TABLE_AT : start + _TABLE_AT + 8], "little")
    rows = int.from_bytes(binary[start + _ROWS_AT : start + _ROWS_AT + 2], "little")
    return binary[start : start + table + rows * _ROW_BYTES]
