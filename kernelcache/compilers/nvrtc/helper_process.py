"""Runs one NVRTC compile in a new process, whose copy of the library has no history."""

import subprocess
import sys

import msgpack

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc import library
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.errors import CompileError

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ERRORS = "surrogateescape"


class NvrtcInHelper(Nvrtc):
    """NVRTC, with a process for each compile. If that cannot run, it compiles in this one, with no trace."""

    def run(self, given: library.Input) -> Built:
        """Compiles, or raises CompileError."""
        command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
        request = msgpack.packb([self.path, given._replace(headers=dict(given.headers))], unicode_errors=_ERRORS)
        try:
            output = subprocess.run(command, input=request, capture_output=True, check=True).stdout
            message, binary, log, lowered_names = msgpack.unpackb(output, unicode_errors=_ERRORS)
        except (OSError, subprocess.SubprocessError, TypeError, ValueError):
            # Writing the trace may be what ended it.
            options = tuple(option for option in given.options if not option.startswith("--fdevice-time-trace"))
            return super().run(given._replace(options=options))
        if message:
            raise CompileError(message, log)
        return Built(binary, log, lowered_names)


def serve() -> None:
    """Compiles the request on standard input, and writes the result to standard output."""
    path, given = msgpack.unpackb(sys.stdin.buffer.read(), use_list=False, unicode_errors=_ERRORS)
    try:
        result: tuple[object, ...] = ("", *library.compile_program(path, library.Input(*given))[:3])
    except CompileError as error:
        result = (str(error).removesuffix(error.log.rstrip()).rstrip(), b"", error.log, {})
    sys.stdout.buffer.write(msgpack.packb(result, unicode_errors=_ERRORS))
