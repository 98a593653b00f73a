"""Decides what a starting Python gets: the start-up hook, a part in a run of KERNELCACHE_AUTO, or nothing."""

import os
import sys

from ...support.as_typed import switch_in, tidy
from ...support.program import PROGRAM
from ..startup import sitecustomize as hook

AUTO_VARIABLE = "KERNELCACHE_AUTO"
# Set by the `kernelcache` command for its helpers. A job that it starts has a run already.
_HELPER_VARIABLE = "_KERNELCACHE_HELPER_OF"


def start() -> None:
    """Turns the hook on under `run`, `prewarm` or `install`, and under KERNELCACHE_AUTO also prepares for a run."""
    if switch_in(os.environ.get(AUTO_VARIABLE)) and not _is_in_a_run():
        _start_auto()
    elif hook.WATCHED_VARIABLE in os.environ:
        hook.turn_on()


def _is_in_a_run() -> bool:
    if any(map(os.path.isdir, os.environ.get(hook.RUN_VARIABLE, "").split(os.pathsep))):
        return True
    # A job that was submitted from within a run, as by sbatch, has that run's variables and not its folder.
    os.environ.pop(hook.RUN_VARIABLE, None)
    return False


def _start_auto() -> None:
    from . import processes

    if PROGRAM == "kernelcache":
        os.environ[_HELPER_VARIABLE] = processes.this()
    if processes.is_alive(os.environ.get(_HELPER_VARIABLE, "")):
        return
    from ..launcher import variables
    from . import member

    is_root = member.prepare()
    words = tidy(os.environ.get("KERNELCACHE_ADAPTERS", "")).lower().replace(",", " ").replace(";", " ").split()
    if is_root and hook.allows([*map(tidy, words)], "cc"):
        variables.add_to(os.environ)
    hook.turn_on(_other_packages_libraries(), has_run=True)


def _other_packages_libraries() -> list[str]:
    """Lists the libraries that other packages have adapters for. importlib.metadata would slow every start."""
    names = []
    for path in _entry_point_files():
        try:
            with open(path, "rb") as file:
                section = file.read().partition(b"[%s]" % hook.ENTRY_POINT_GROUP.encode())[2].partition(b"\n[")[0]
        except OSError:
            continue
        names += [line.partition("=")[0].strip() for line in os.fsdecode(section).splitlines() if "=" in line]
    return [name for name in names if name not in hook.BUILT_IN]


def _entry_point_files() -> list[str]:
    paths = []
    for folder in sys.path:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        paths += [f"{folder}/{name}/entry_points.txt" for name in names if name.endswith(("dist-info", "egg-info"))]
    return paths
