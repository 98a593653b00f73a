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


class Paths:
    """The paths of one library's build, and those of the entry that would have hit."""

    def __init__(self, builders: list[Any]) -> None:
        self._builders = builders
        sources = [path for builder in builders for path in shlex.split(builder._sources_args)]
        self._own = {"sources": sources, "headers": [torch.__file__, sys.base_prefix]}
        self._stored = self._own

    def files(self) -> dict[str, bytes]:
        """Returns what an entry holds beside the library."""
        return {_FILE: json.dumps(self._own).encode()}

    def note(self, entry: Entry) -> bool:
        """Remembers the paths of an entry that has been found. It accepts any."""
        self._stored = json.loads(entry.files[_FILE])
        return True

    def build_as_stored(self) -> None:
        """Makes the compiler write the sources' paths as that entry has them."""
        for own, stored in zip(self._own["sources"], self._stored["sources"]):
            for builder in self._builders if own != stored else ():
                builder._cflags_args += f" {shlex.quote(f'-ffile-prefix-map={own}={stored}')} "

    def comparable(self, entry: Entry) -> dict[str, bytes] | None:
        """Returns the sections that are loaded to run. None if the headers were elsewhere, as they cannot be mapped."""
        if self._stored["headers"] != self._own["headers"]:
            return None
        sections = elffile.ELFFile(io.BytesIO(entry.binary)).iter_sections()
        # The build id is a hash of the debugging information too, which names a temporary folder.
        loaded = (each for each in sections if each["sh_flags"] & _SHF_ALLOC and each.name != ".note.gnu.build-id")
        return {each.name: each.data() for each in loaded}
