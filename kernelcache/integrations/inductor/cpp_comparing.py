"""Lets `run --verify` compare C++ kernels exactly, although each holds the paths that it was built from."""

import io
import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

import torch

from kernelcache.entries.entry import Entry
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from elftools.elf import elffile
else:
    elffile = late("elftools.elf.elffile")

# The entry's file that has those paths.
_FILE = "paths.json"
_SHF_ALLOC = 2
_HEADERS = [torch.__file__, sys.base_prefix]


def files_of(builders: list[Any]) -> dict[str, bytes]:
    """Returns what an entry holds beside the library."""
    return {_FILE: json.dumps({"sources": _sources_of(builders), "headers": _HEADERS}).encode()}


def build_like(stored: Entry, builders: list[Any]) -> None:
    """Makes the compiler write the sources' paths as an entry has them."""
    for own, theirs in zip(_sources_of(builders), _paths_in(stored).get("sources", ())):
        for builder in builders if own != theirs else ():
            builder._cflags_args += f" {shlex.quote(f'-ffile-prefix-map={own}={theirs}')} "


def sections_of(entry: Entry) -> dict[str, bytes] | None:
    """Returns the sections that are loaded to run. None if the headers were elsewhere, as they cannot be mapped."""
    if _paths_in(entry).get("headers") != _HEADERS:
        return None
    sections = elffile.ELFFile(io.BytesIO(entry.binary)).iter_sections()
    # The build id is a hash of the debugging information too, which names a temporary folder.
    loaded = (each for each in sections if each["sh_flags"] & _SHF_ALLOC and each.name != ".note.gnu.build-id")
    return {each.name: each.data() for each in loaded}


def _sources_of(builders: list[Any]) -> list[str]:
    return [path for builder in builders for path in shlex.split(builder._sources_args)]


def _paths_in(entry: Entry) -> dict[str, list[str]]:
    return dict(json.loads(entry.files.get(_FILE, b"{}")))
