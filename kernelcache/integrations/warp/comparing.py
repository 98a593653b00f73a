"""What `run --verify` compares of a Warp module for the CPU."""

import re

from kernelcache.entries.entry import Entry
from kernelcache.integrations.machine_code import loaded_sections

# Warp's own headers name themselves in their messages.
_FOLDER_OF_A_HEADER = re.compile(rb"/[^\0]*/(?=native/[^\0]+\.h\0)")
# A source's folder is made for each build.
_FOLDER_OF_THE_SOURCE = re.compile(rb"/[^\0]*_p\d+_t\d+/(?=[^\0/]+\.cpp)")


def parts_of_object(entry: Entry) -> dict[str, bytes]:
    """Returns an object's code and data, by section. Its symbols and its debug information name the build's folder."""
    return {
        f"{name} (section {number})": _FOLDER_OF_THE_SOURCE.sub(b"", _FOLDER_OF_A_HEADER.sub(b"", data))
        for number, (name, data) in enumerate(loaded_sections(entry.binary))
    }
