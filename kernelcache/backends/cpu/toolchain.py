"""The system's C compiler."""

import errno
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from typing import NamedTuple

from kernelcache.backends.base import Built
from kernelcache.backends.cpu.levels import CPU_OPTIONS
from kernelcache.cache import forks
from kernelcache.cache.answers import remembered, stamps
from kernelcache.cache.folder import Folder
from kernelcache.cache.values import tidy
from kernelcache.errors import CompileError

# The two -fno- options after fast-math only drop errno and the exception flags; no value changes.
OPTIONS = (
    *("-std=gnu11", "-O3", "-fPIC", "-shared", "-ffp-contract=off", "-fno-fast-math"),
    *("-fno-math-errno", "-fno-trapping-math"),
)
_INSTALL = "install one (`apt install gcc`, `dnf install gcc` or `xcode-select --install`), or name it in CC"
_COMPILE_SECONDS = 600
_VERSION_SECONDS = 30


class CCompiler(NamedTuple):
    identity: str
    command: tuple[str, ...]

    def compile(self, source: bytes, options: tuple[str, ...], target: str) -> Built:
        # The temporary folder may be on the same full disk as the cache.
        for place in (None, "/dev/shm"):
            try:
                with tempfile.TemporaryDirectory(prefix="kernelcache-", dir=place) as folder:
                    return self._compile_in(folder, source, (*options, *CPU_OPTIONS[target]))
            except OSError as error:
                failure = error
        raise CompileError(f"the C compiler has no room for its files ({failure}); set TMPDIR to a folder that has")

    def _compile_in(self, folder: str, source: bytes, options: tuple[str, ...]) -> Built:
        with open(os.path.join(folder, "kernel.c"), "wb") as file:
            file.write(source)
        # Relative names keep the folder's out of the binary.
        status, log = _run([*self.command, *options, "kernel.c", "-o", "kernel.so", "-lm"], _COMPILE_SECONDS, folder)
        if status and any(os.strerror(code) in log for code in (errno.ENOSPC, errno.EDQUOT)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if status or not os.path.exists(output := os.path.join(folder, "kernel.so")):
            raise CompileError(f"{shlex.join(self.command)} failed with status {status}", log)
        with open(output, "rb") as file:
            return Built(file.read(), log)


def find(folder: Folder | None) -> CCompiler:
    chosen = os.environ.get("CC", "").strip()
    command = _chosen_command(chosen) if chosen else _default_command()
    # In `ccache gcc` both words are programs, and either may be replaced.
    programs = [os.path.realpath(word) for word in command if os.path.isabs(word) and os.path.isfile(word)]
    # A launcher such as ccache acts on the name that it is called by.
    version = remembered(folder, stamps(command[0], *programs), lambda: _version(command))
    flags = [word for word in command if not os.path.isabs(word)]
    # The binary is linked against this C library's versions of the math functions.
    library = ""
    with suppress(ValueError, OSError):
        library = os.confstr("CS_GNU_LIBC_VERSION") or ""
    return CCompiler(", ".join(filter(None, [" ".join([version, *flags]), library])), command)


def _default_command() -> tuple[str, ...]:
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return (os.path.abspath(path),)
    raise CompileError(f"there is no C compiler on PATH; {_INSTALL}")


def _chosen_command(chosen: str) -> tuple[str, ...]:
    try:
        words = [tidy(chosen)] if shutil.which(tidy(chosen)) else shlex.split(tidy(chosen))
    except ValueError as error:
        raise CompileError(f"CC={chosen!r} is not a command ({error})") from None
    if not words or not shutil.which(words[0]):
        raise CompileError(f"the C compiler that CC names, {chosen!r}, is not there; {_INSTALL}")
    programs = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    return (*[os.path.abspath(shutil.which(word) or word) for word in words[:programs]], *words[programs:])


def _version(command: tuple[str, ...]) -> str:
    """From the compiler's own macro, which unlike --version does not depend on the name it is called by."""
    status, output = _run([*command, "-dM", "-E", "-x", "c", os.devnull], _VERSION_SECONDS)
    for line in output.splitlines():
        if not status and line.startswith("#define __VERSION__ "):
            version = line.split(" ", 2)[2].strip('" ')
            return version if "__clang__" in output else f"gcc {version}"
    raise CompileError(f"{shlex.join(command)} does not work as gcc or clang does; {_INSTALL}", output[:2000])


def _run(command: list[str], seconds: float, folder: str | None = None) -> tuple[int, str]:
    environment = os.environ | {"LC_ALL": "C"} | ({"TMPDIR": folder} if folder else {})
    try:
        # A child forked now would keep the pipes open, and we would wait for it.
        with forks.no_fork():
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=environment,
            )
    except OSError as error:
        raise CompileError(f"{command[0]} cannot be started ({error.strerror}); {_INSTALL}") from None
    with process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise CompileError(f"{command[0]} did not finish in {seconds} s") from None
        finally:
            process.kill()
    return process.returncode, output.decode(errors="replace")
