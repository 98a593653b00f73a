"""Makes sure that a compile's assembler read no file, as `.incbin` and `.include` have it do.

GNU's assembler is asked. For any other, such as the one inside clang, the preprocessed source must show it.
"""

import os
import re
import subprocess

from kernelcache.errors import Uncacheable
from kernelcache.headers import inline_assembly
from kernelcache.integrations.launcher import depfile
from kernelcache.integrations.launcher.command import Command
from kernelcache.integrations.launcher.toolchain import Toolchain

# gcc keeps the assembler's options in an object with code for the link or for a device, and uses them again there.
_KEEPS_OPTIONS = re.compile(r" -f(?:lto|openmp|openacc)\b")
# The code that gcc hands to the assembler, and the code that nvcc hands to gcc.
_SCRATCH_FILE = re.compile(r"(?:^|/)(?:cc\w{6}\.s|tmpxft_[^/]*\.cpp)$")


class Assembler:
    """The assembler of one compile."""

    def __init__(self, command: Command, toolchain: Toolchain, scratch: str) -> None:
        self._command, self._preprocessor = command, toolchain.preprocessor
        self._list = os.path.join(scratch, "assembled")
        is_plain = re.fullmatch(r"[\w/.-]+", self._list) is not None
        self._is_asked = (
            toolchain.has_gnu_assembler and is_plain and not any(map(_KEEPS_OPTIONS.search, toolchain.commands))
        )

    def options(self) -> list[str]:
        """Returns the options that the compile is to be given."""
        if not self._preprocessor or not self._is_asked:
            return []
        option = ["-Xassembler", "--MD", "-Xassembler", self._list]
        return ["-Xcompiler", ",".join(option)] if self._command.is_nvcc else option

    def check(self, *, has_own_assembly: bool) -> None:
        """After the compile, raises Uncacheable unless the assembler is known to have read no file."""
        if not self._preprocessor:
            return
        if self._is_asked and os.path.exists(self._list):
            # It lists the source's base name whether or not it has read a file of that name.
            name = os.path.basename(self._command.source)
            for path in depfile.read(self._list):
                if path != name and (os.path.exists(path) or not _SCRATCH_FILE.search(path)):
                    raise Uncacheable(f"it has the assembler read a file, {path}")
            if not has_own_assembly or not os.path.exists(name):
                return
        if doubt := inline_assembly.doubt_in(self._preprocessed()):
            raise Uncacheable(f"it may have the assembler read a file, by {doubt}")

    def _preprocessed(self) -> str:
        result = subprocess.run(self._preprocessor, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if result.returncode or not result.stdout:
            raise Uncacheable("it cannot be preprocessed, to see what its assembler reads")
        return result.stdout.decode("latin-1")
