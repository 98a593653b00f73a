"""The names of the CUDA functions in stored entries, for the search. An index row has only the entry's own name."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress

from kernelcache.entries.entry import BINARY, KERNEL, Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import matches
from kernelcache.errors import DamagedRecord
from kernelcache.server.served import Served
from kernelcache.workflows.explaining.describe import sizes_of, sources_of

# Their entries are named after their one function, or are whole graphs.
_NOT_READ = ("triton", "inductor", "jax")
_MAX_BYTES = 32 << 20
# One search reads entries for this long. The next goes on where it stopped.
_SECONDS = 3.0
# A function's section in a cubin, its stub in a host object, and its heading in PTX.
_IN_A_BINARY = [
    re.compile(pattern)
    for pattern in (rb"\.nv\.info\.(\w{1,2000})\0", rb"__device_stub_(_Z\w{1,2000})", rb"\.entry (\w{1,2000})")
]
_IN_A_SOURCE = re.compile(r"__global__\b[^;{]{0,300}?\b(?!__)(\w+)\s*\(")
_MANGLED_START = re.compile(r"_ZN?L?(?=\d)")
_LENGTH = re.compile(r"\d{1,4}")


class FunctionNames:
    """Reads each entry once, when a search first needs it."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._known: dict[str, frozenset[str]] = {}

    def of(self, rows: Iterable[IndexRow]) -> tuple[dict[str, frozenset[str]], int]:
        """Returns the names in lower case, by id, and how many entries there was no time to read."""
        wanted = [row.id for row in rows if row.role == KERNEL and row.origin not in _NOT_READ]
        known, deadline = self._known, time.monotonic() + _SECONDS
        for entry_id in wanted:
            if entry_id not in known and time.monotonic() < deadline:
                known[entry_id] = self._read(entry_id)
        found = {entry_id: known[entry_id] for entry_id in wanted if entry_id in known}
        if len(known) > 2 * len(rows_now := self._served.rows()):
            self._known = {row.id: known[row.id] for row in rows_now if row.id in known}
        return found, len(wanted) - len(found)

    def _read(self, entry_id: str) -> frozenset[str]:
        with suppress(DamagedRecord):
            if record := self._served.mending(lambda: self._served.store.get(entry_id)):
                return frozenset(name.casefold() for name in _functions_in(record.entry))
        return frozenset()


def has_function(names: Iterable[str], word: str, patterns: tuple[str, ...]) -> bool:
    """Whether any name matches. A mangled one spells out its arguments' types, so it must be the very word."""
    return any(name == word if name.startswith("_z") else matches(name, patterns) for name in names)


def _functions_in(entry: Entry) -> set[str]:
    """Finds the names by their marks, as parsing each binary would take a hundred times as long."""
    binary = entry.binary if sizes_of(entry)[BINARY] <= _MAX_BYTES else b""
    symbols = {name.decode() for pattern in _IN_A_BINARY for name in pattern.findall(binary)}
    in_sources = (name for text in sources_of(entry).values() for name in _IN_A_SOURCE.findall(text))
    return {*symbols, *map(_plain_name, symbols), *in_sources}


def _plain_name(symbol: str) -> str:
    """Reads the name out of a C++ symbol, as ops::fill from _ZN3ops4fillEPi."""
    if not (start := _MANGLED_START.match(symbol)):
        return symbol
    parts, at = list[str](), start.end()
    while (length := _LENGTH.match(symbol, at)) and (not parts or "N" in start[0]):
        at = length.end() + int(length[0])
        parts.append(symbol[length.end() : at])
    return "::".join(parts)
