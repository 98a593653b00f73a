"""Finds the system's C compiler, and tells its version without starting it more than once."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.compilers.cc.levels import CPU_OPTIONS
from kernelcache.compilers.job import Built
from kernelcache.errors import CompileError
from kernelcache.settings.folder import Folder
from kernelcache.storage.local.memo_files import remembered, stamps
from kernelcache.support.files import Stamp, find_program
from kernelcache.support.imports import late
from kernelcache.support.table import Table
from kernelcache.support.units import tidy

if TYPE_CHECKING:
    import shlex

    from kernelcache.compilers.cc import compiler
else:
    shlex = late("shlex")
    compiler = late("kernelcache.compilers.cc.compiler")

# The two -fno- options after fast-math only drop errno and the exception flags; no value changes.
OPTIONS = (
    *("-std=gnu11", "-O3", "-fPIC", "-shared", "-ffp-contract=off", "-fno-fast-math"),
    *("-fno-math-errno", "-fno-trapping-math", "-pthread"),
)


class CCompiler(NamedTuple):
    """The C compiler, as a Toolchain."""

    identity: str
    command: tuple[str, ...]

    def compile(self, source: bytes, options: tuple[str, ...], target: str) -> Built:
        """Compiles C source to a shared library for a CPU level."""
        return compiler.compile_library(self.command, source, (*options, *CPU_OPTIONS[target]))


_found: Table[object, tuple[dict[str, Stamp], CCompiler]] = Table(16)


def find(folder: Folder | None) -> CCompiler:
    """Finds the C compiler. It searches again only if the settings, or a program that it found, have changed."""
    settings = os.environ.get("CC", "").strip(), os.environ.get("PATH"), folder
    with suppress(OSError):
        if (known := _found.get(settings)) and known[0] == stamps(*known[0]):
            return known[1]
    command = _chosen_command(settings[0]) if settings[0] else _default_command()
    found = CCompiler(identity_of(command, folder), command)
    _found.discard(settings)
    return _found.insert(settings, (_programs_in(command), found))[1]


def identity_of(command: tuple[str, ...], folder: Folder | None) -> str:
    """Names a compiler's version, its flags and the C library. The programs in `command` have absolute paths."""
    programs = _programs_in(command)
    # A launcher such as ccache acts on the name that it is called by.
    real_paths = [os.path.realpath(path) for path in programs]
    version = remembered(folder, (programs, real_paths), lambda: compiler.version_of(command))
    flags = [word for word in command if not os.path.isabs(word)]
    # The binary is linked against this C library's versions of the math functions.
    library = ""
    with suppress(ValueError, OSError):
        library = os.confstr("CS_GNU_LIBC_VERSION") or ""
    return ", ".join(filter(None, [" ".join([version, *flags]), library]))


def _programs_in(command: tuple[str, ...]) -> dict[str, Stamp]:
    # In `ccache gcc` both words are programs, and either may be replaced.
    return stamps(*[word for word in command if os.path.isabs(word) and os.path.isfile(word)])


def _default_command() -> tuple[str, ...]:
    for name in ("cc", "gcc", "clang"):
        if path := find_program(name):
            return (os.path.abspath(path),)
    raise CompileError(f"there is no C compiler on PATH; {compiler.INSTALL}")


def _chosen_command(chosen: str) -> tuple[str, ...]:
    try:
        words = [tidy(chosen)] if find_program(tidy(chosen)) else shlex.split(tidy(chosen))
    except ValueError as error:
        raise CompileError(f"CC={chosen!r} is not a command ({error})") from None
    if not words or not find_program(words[0]):
        raise CompileError(f"the C compiler that CC names, {chosen!r}, is not there; {compiler.INSTALL}")
    programs = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    return (*[os.path.abspath(find_program(word) or word) for word in words[:programs]], *words[programs:])
