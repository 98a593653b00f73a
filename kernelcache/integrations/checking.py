"""Finds out, for `doctor`, whether each adapter will work. Each library is imported in a process of its own."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from typing import NamedTuple

from kernelcache.errors import describe
from kernelcache.integrations import registry
from kernelcache.integrations.registry import Registered
from kernelcache.integrations.startup.sitecustomize import WATCHED_VARIABLE
from kernelcache.support.imports import import_now
from kernelcache.support.threads import Pool, usable_cores

_TIMEOUT_SECONDS = 120
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import try_here; try_here(*sys.argv[1:3])"


class Checked(NamedTuple):
    """What became of trying one adapter."""

    # Of the library. None if it is not installed, or does not import.
    version: str | None
    works: bool
    state: str


def check_adapters(adapters: dict[str, Registered]) -> dict[str, Checked]:
    """Tries each adapter on the library that is installed."""
    # With more at once than there are cores, the imports would run into the time limit.
    with Pool(min(len(adapters), usable_cores()), "check") as pool:
        return dict(zip(adapters, pool.map(_check, adapters.values())))


def try_here(modules: str, function: str) -> None:
    """Imports a library, runs its adapter, and prints the library's version and any fault as JSON."""
    versions, fault = dict[str, str](), ""
    try:
        for name in modules.split(","):
            if _is_installed(name) and importlib.util.find_spec(name) is not None:
                library, package = importlib.import_module(name), sys.modules[name.partition(".")[0]]
                number = getattr(library, "__version__", None) or getattr(package, "__version__", None)
                versions[package.__name__] = str(number or _installed_version(package.__name__))
                Registered(name, function).load()(library)
    except Exception as error:
        fault = describe(error)
    has_one_library = len({name.partition(".")[0] for name in modules.split(",")}) == 1
    version = ", ".join(number if has_one_library else f"{name} {number}" for name, number in versions.items()) or None
    print("\n" + json.dumps([version, fault]), flush=True)
    # What the library prints at exit would come after that line.
    os._exit(0)


def _installed_version(package: str) -> str:
    return next((each.version for each in import_now("importlib.metadata").distributions(name=package)), "unknown")


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def _check(adapter: Registered) -> Checked:
    if not any(map(_is_installed, adapter.awaited)):
        return Checked(None, False, "not installed")
    command = [sys.executable, "-c", _PROGRAM, ",".join(adapter.awaited), adapter.function, *sys.path]
    try:
        # Under `kernelcache run`, the start-up hook would get to the library first.
        environment = {**os.environ, WATCHED_VARIABLE: ""}
        finished = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True, env=environment)
        version, fault = json.loads(finished.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return Checked(None, False, f"will not work: its import took over {_TIMEOUT_SECONDS} s")
    except (subprocess.CalledProcessError, ValueError, IndexError):
        return Checked(None, False, "will not work: its import ends the process")
    if fault:
        return Checked(version, False, f"will not work: {fault}")
    if version is None:
        return Checked(None, False, "not installed")
    if not registry.is_on(adapter.name):
        return Checked(version, False, "turned off by KERNELCACHE_ADAPTERS")
    return Checked(version, True, f"works if you {adapter.by_hand}" if adapter.by_hand else "works")
