"""Tells whether a program holds the paths of its own files, as __FILE__ and its kin put them there."""

import io
import os
import re
from collections.abc import Iterable
from enum import Enum

from kernelcache.headers import installed

# Those that the preprocessor expands, which -ffile-prefix-map changes with any compiler.
MACROS = ("__FILE__", "__BASE_FILE__")
BUILTINS = ("__builtin_FILE", "__builtin_source_location", "source_location")
_IN_A_PACKAGE = re.compile(r"/(?:site|dist)-packages/|/include/python3[\w.]*/")
_IN_THE_SYSTEM = re.compile(r"/usr/(?:local/)?(?:include|lib\w*)/")
_IS_LOADED = 0x2
# Device code, in which nothing tells the program's own data from debug information.
_FATBINS = (".nv_fatbin", "__nv_relfatbin")


class Owner(Enum):
    """Whose headers a folder holds."""

    USER = "the user's"
    SYSTEM = "the system's"
    PACKAGE = "an installed package's"


def owner_of(folder: str) -> Owner:
    """Tells by where a folder really lies. The CUDA toolkit and a conda environment's headers count as packages."""
    real = os.path.realpath(folder)
    prefix, include, _ = f"{real}/".partition("/include/")
    if (
        _IN_A_PACKAGE.search(f"{real}/")
        or installed.tree_of(real)
        or (include and os.path.isdir(f"{prefix}/conda-meta"))
    ):
        return Owner.PACKAGE
    return Owner.SYSTEM if _IN_THE_SYSTEM.match(f"{real}/") else Owner.USER


def held_in(binary: bytes, paths: Iterable[str]) -> set[str]:
    """Returns those of the paths that are in an ELF file's code or data. Debug information does not count."""
    paths = set(paths)
    folders = {folder for folder in set(map(os.path.dirname, paths)) if os.fsencode(folder) in binary}
    found = {path for path in paths if os.path.dirname(path) in folders and os.fsencode(path) in binary}
    if not found or not binary.startswith(b"\x7fELF"):
        return set()
    from elftools.elf.elffile import ELFFile

    sections = ELFFile(io.BytesIO(binary)).iter_sections()
    loaded = b"\0".join(
        each.data()
        for each in sections
        if each["sh_flags"] & _IS_LOADED and each["sh_type"] != "SHT_NOBITS" and each.name not in _FATBINS
    )
    return {path for path in found if os.fsencode(path) in loaded}
