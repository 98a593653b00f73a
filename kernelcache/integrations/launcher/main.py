"""The command `kernelcache-cc COMPILER ARGS...`. Whatever goes wrong in the cache, the compiler still runs."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from kernelcache.errors import CacheMissError, Uncacheable
from kernelcache.integrations import registry
from kernelcache.integrations.launcher import arguments, toolchain
from kernelcache.integrations.launcher.command import GENERATED, ORIGIN
from kernelcache.settings.settings import read_settings
from kernelcache.support import interrupts
from kernelcache.support.imports import import_now, late
from kernelcache.support.log import printable

if TYPE_CHECKING:
    from kernelcache.integrations.launcher import compiling
else:
    compiling = late("kernelcache.integrations.launcher.compiling")

# Importing the cache takes longer than the compiler's answers do. It is done meanwhile, a half for each question.
_HALVES = ("kernelcache.entries.record", "kernelcache.integrations.launcher.compiling")

_USAGE = """Usage: kernelcache-cc COMPILER ARGS...

Runs nvcc, gcc or clang through the cache, as in

  kernelcache-cc nvcc -arch=sm_90 -c kernel.cu -o kernel.o
  cmake -DCMAKE_CUDA_COMPILER_LAUNCHER=kernelcache-cc -DCMAKE_CXX_COMPILER_LAUNCHER=kernelcache-cc .

A command that does not compile one source to one file is run as it is.
KERNELCACHE_LOG=info says why a compile missed, or was not cached."""


def main() -> None:
    """Runs the command that follows its own name, and ends as that would."""
    # One compile makes many small objects and keeps them all, so collecting only costs time.
    gc.disable()
    # If that is ignored, as a parent may have left it, every child seems to have succeeded.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        interrupts.quietly(lambda: _run(sys.argv[1:]))
    finally:
        # Python would collect once more as it ends.
        gc.freeze()


def _run(words: list[str]) -> NoReturn:
    if words[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        sys.exit(0)
    through_the_cache = _through_the_cache
    if words[:1] == [GENERATED] and words[3:]:
        _, name, log, *words = words
        with suppress(ImportError):
            generated = import_now("kernelcache.integrations.launcher.generated")
            through_the_cache = generated.Build(name, log, _through_the_cache).run
    if not words or words[0].startswith("-"):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    try:
        status = through_the_cache(words)
    except CacheMissError as miss:
        sys.exit(f"kernelcache: {miss}")
    if status is None:
        _become(words)
    if status < 0:
        interrupts.die_of(-status)
    sys.exit(status)


def _through_the_cache(words: list[str]) -> int | None:
    """Returns the compiler's status, or None if it has yet to be run."""
    job = None
    try:
        if not read_settings().disable and registry.is_on(ORIGIN) and (command := arguments.parse(words)):
            # Before `compiling` is named, which would import it at once.
            compiler = toolchain.probe(command, meanwhile=map(import_now, _HALVES))
            job = compiling.Compile(command, compiler)
            job.run()
    except CacheMissError:
        raise
    except Exception as error:
        # In pip's isolated builds, the libraries that the cache needs may be missing or broken.
        with suppress(Exception), compiling.ADAPTER.guard():
            if not isinstance(error, Uncacheable):
                raise
            compiling.ADAPTER.bypass(arguments.name_in(words), error)
    return job.status if job else None


def _become(words: list[str]) -> NoReturn:
    # Python ignores these, and the compiler would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except (OSError, ValueError) as error:
        print(printable(f"kernelcache: {words[0]} cannot be run: {getattr(error, 'strerror', error)}"), file=sys.stderr)
        # As in a shell.
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
