"""Names the native builds that a job's Python starts without kernelcache-cc, as "not covered" in the run's report."""

import inspect
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelcache.integrations.startup import sitecustomize as hook

_COMPILER = re.compile(r"(?:.+-)?(?:nvcc|hipcc|gcc|g\+\+|cc|c\+\+|clang|clang\+\+)(?:-[\d.]+)?")
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip")
_ONLY_PREPROCESSING = {"-E", "-M", "-MM", "--dryrun", "-fsyntax-only"}
_LAUNCHER = re.compile(rb"kernelcache-cc|kernelcache.integrations.launcher")
# What these start is counted by an adapter, or is named as the library's.
_ACCOUNTED_FOR = ("kernelcache.", "torch._inductor.", "triton.", "cupy.", "warp.", "pycuda.", "keopscore.")
_WHY = "it did not go through kernelcache-cc"


def see(process: Any, command: Any, cwd: Any) -> None:
    """Looks at a Popen that is about to start."""
    words = shlex.split(command) if isinstance(command, str) else list(map(os.fsdecode, command))
    program, callers = os.path.basename(words[0]), _callers()
    if any(f"{each}.".startswith(_ACCOUNTED_FOR) for each in callers):
        return
    package = callers[0].partition(".")[0] if callers else "__main__"
    name = f"{program}, run by {'the script' if package == '__main__' else package}"
    if program == "ninja":
        folder = words[words.index("-C") + 1] if "-C" in words else ""
        _see_ninja(process, name, Path(cwd or "", folder))
    elif _COMPILER.fullmatch(program) and _is_a_build(words) and not _is_the_launcher(words[0]):
        hook.note_not_covered(name, _WHY)


def _callers() -> list[str]:
    """Lists the modules on the stack, innermost first, but for Python's own and those that brought us here."""
    modules, frame = [], inspect.currentframe()
    while frame:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    between, packages = {__name__, hook.__name__}, {"sitecustomize", "_kernelcache_early", *sys.stdlib_module_names}
    return [each for each in modules if each not in between and each.partition(".")[0] not in packages]


def _is_a_build(words: list[str]) -> bool:
    return any(word.endswith(_SOURCES) for word in words) and _ONLY_PREPROCESSING.isdisjoint(words)


def _is_the_launcher(program: str) -> bool:
    """Whether a compiler's name is that of a link to kernelcache-cc, or of a script that runs it."""
    with open(shutil.which(program) or program, "rb") as file:
        return bool(_LAUNCHER.search(file.read(4096)))


def _see_ninja(process: Any, name: str, folder: Path) -> None:
    """Ninja often has nothing to do, so its log is compared once it has ended."""
    if _LAUNCHER.search((folder / "build.ninja").read_bytes()):
        return
    before = _objects_built(folder)
    wait: Callable[..., int] = process.wait

    def wait_and_compare(*arguments: Any, **options: Any) -> int:
        status = wait(*arguments, **options)
        if vars(process).pop("wait", None) and _objects_built(folder) - before:
            hook.note_not_covered(name, _WHY)
        return status

    process.wait = wait_and_compare


def _objects_built(folder: Path) -> set[bytes]:
    with suppress(OSError):
        return {line for line in (folder / ".ninja_log").read_bytes().splitlines() if b".o\t" in line}
    return set()
