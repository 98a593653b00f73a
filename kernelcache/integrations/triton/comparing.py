"""The parts of a Triton entry that every build repeats. Its other files and sections have the source's path."""

import json
import os
import re

from kernelcache.entries.entry import Entry
from kernelcache.integrations.machine_code import loaded_sections
from kernelcache.integrations.triton.entries import files_in, metadata_in

# Line information, comments, and the file's name in the message of an assertion.
_PLACES_IN_PTX = re.compile(
    r"^\s*\.(loc|file)\b.*|//.*|^.*\.b8 assertFile.*|^\s*\.section\s+\.debug(?s:.*)", re.MULTILINE
)
# That message's text is in this section.
_TEXTS = ".nv.global.init"


def parts_of_kernel(entry: Entry) -> dict[str, bytes]:
    """Returns a kernel's PTX, its machine code, and what its launch depends on."""
    files = files_in(entry)
    parts = {name: _code_in(text) for name, text in files.items() if name.endswith(".ptx")}
    parts |= {name: content for name, content in loaded_sections(entry.binary) if name != _TEXTS}
    metadata = metadata_in(files, entry.key.parts["file"])
    metadata["extern_libs"] = [(name, os.path.splitext(path)[1]) for name, path in metadata.get("extern_libs") or ()]
    return parts | {"metadata": json.dumps(metadata, indent=0, sort_keys=True).encode()}


def parts_of_library(entry: Entry) -> None:
    """Says that a library is not repeatable: any C compiler may build it, and it has its headers' paths in it."""


def _code_in(ptx: bytes) -> bytes:
    lines = _PLACES_IN_PTX.sub("", ptx.decode(errors="replace")).splitlines()
    return "\n".join(filter(None, map(str.strip, lines))).encode()
