"""The adapters that there are, and which of them the settings turn on.

An adapter is a function that takes a library's module, just after its import, and sends the library's compiles
through `kc.Adapter`. It raises if it cannot. Another package adds one as an entry point in the group
`kernelcache.adapters`, named as the library is imported.
"""

import os
import sys
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.errors import describe
from kernelcache.integrations.startup import sitecustomize
from kernelcache.settings.config_file import CONFIG_VARIABLE, FOUND_VARIABLE, find_config
from kernelcache.settings.settings import environment, read_settings
from kernelcache.support import rehearsal
from kernelcache.support.imports import import_now, late
from kernelcache.support.job_signals import passed_on
from kernelcache.support.log import warn_once

if TYPE_CHECKING:
    from importlib import metadata

    from kernelcache.cache import adapter as kit
else:
    kit = late("kernelcache.cache.adapter")
    metadata = late("importlib.metadata")

ENTRY_POINT_GROUP = sitecustomize.ENTRY_POINT_GROUP
# Origins that have no adapter here. Naming one is no mistake, as one setting may serve several versions.
_OTHER_ORIGINS = ("jit", "cuda")


class Registered(NamedTuple):
    """One library's adapter, which is not imported until it is needed."""

    # The origin of its entries, which is also the library's import name unless it is built in.
    name: str
    # The adapter's function, as "module:name".
    function: str
    # What a program must do itself, where the library has no place to hook into.
    by_hand: str = ""

    @property
    def awaited(self) -> tuple[str, ...]:
        """The modules whose import runs the adapter. Its function is called with each."""
        return sitecustomize.BUILT_IN.get(self.name, (self.name,))

    def load(self) -> Callable[[ModuleType], object]:
        """Imports the adapter's function."""
        module, _, path = self.function.partition(":")
        found: object = import_now(module)
        for name in path.split(".") if path else ():
            found = getattr(found, name)
        if not callable(found):
            raise TypeError(f"{self.function} is not a function")
        return found


BUILT_IN = {
    adapter.name: adapter
    for adapter in (
        Registered("cupy", "kernelcache.integrations.cupy:install"),
        Registered("cuda.core", "kernelcache.integrations.cuda_core:install", by_hand="pass cache=ProgramCache()"),
        Registered("triton", "kernelcache.integrations.triton.manager:install"),
        Registered("inductor", "kernelcache.integrations.inductor.hooks:install"),
        Registered("jax", "kernelcache.integrations.jax.hooks:install"),
        Registered("warp", "kernelcache.integrations.warp.hooks:install"),
        Registered("cute", "kernelcache.integrations.cute:install"),
        Registered("tilelang", "kernelcache.integrations.tilelang.hooks:install"),
        Registered("helion", "kernelcache.integrations.helion:install"),
        Registered("flashinfer", "kernelcache.integrations.flashinfer:install"),
        Registered("vllm", "kernelcache.integrations.vllm:install"),
        Registered("cc", "kernelcache.integrations.launcher.wiring:install"),
    )
}


@passed_on
def all_adapters() -> dict[str, Registered]:
    """Lists the built-in adapters and those of installed packages, by name. A built-in one cannot be replaced."""
    adapters = dict(BUILT_IN)
    try:
        for point in metadata.entry_points(group=ENTRY_POINT_GROUP) if _may_have_other_adapters() else ():
            adapters.setdefault(point.name, Registered(point.name, point.value.partition("[")[0].replace(" ", "")))
    # Any package's broken metadata ends the whole search.
    except Exception as error:
        warn_once(ENTRY_POINT_GROUP, f"other packages' adapters cannot be listed: {error!r}.")
    return adapters


def _may_have_other_adapters() -> bool:
    """Whether any package names our group. Asking importlib.metadata would double the time before each job starts."""
    if "importlib.metadata" in sys.modules or any(hasattr(each, "find_distributions") for each in _added_finders()):
        return True
    for folder in sys.path:
        if os.path.isfile(folder) or folder.endswith(".egg"):
            return True
        with suppress(OSError):
            for name in os.listdir(folder or "."):
                if name.lower().endswith(("dist-info", "egg-info")):
                    with suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                        if ENTRY_POINT_GROUP.encode() in file.read():
                            return True
    return False


def _added_finders() -> list[object]:
    # Python's own are classes.
    return [finder for finder in sys.meta_path if not isinstance(finder, type)]


def is_on(name: str) -> bool:
    """Whether KERNELCACHE_ADAPTERS allows an adapter."""
    return sitecustomize.allows(_chosen_words(environment()), name.lower())


@lru_cache(maxsize=1)
def _chosen_words(_: tuple[str, ...]) -> tuple[str, ...]:
    """Some adapters ask at each lookup, so the settings are read again only in another environment."""
    return read_settings().adapters


def misspelt_names(adapters: dict[str, Registered]) -> list[str]:
    """Describes each word of KERNELCACHE_ADAPTERS that names no adapter."""
    known = {"all", "none", *_OTHER_ORIGINS, *(name.lower() for name in adapters)}
    return [
        f"KERNELCACHE_ADAPTERS or the config file: there is no adapter {name!r}; there are {', '.join(adapters)}"
        for word in read_settings().adapters
        if (name := word.removeprefix("-")) not in known
    ]


def pin_config_in(variables: MutableMapping[str, str]) -> None:
    """Names the config file for children, since a compiler in a build folder has another working directory."""
    if (config := find_config()) and not config.is_foreign:
        variables[CONFIG_VARIABLE if config.is_named else FOUND_VARIABLE] = config.path


@passed_on
def activate(module_name: str, library: ModuleType) -> tuple[str, str]:
    """Runs a library's adapter, if it is turned on. One that raises costs a warning, and the library goes on.

    Returns the adapter's name, and why the library is not covered, or "" if it is.
    """
    name = next((adapter.name for adapter in BUILT_IN.values() if module_name in adapter.awaited), module_name)
    if name in ("cupy", "jax"):
        rehearsal.note(rehearsal.Note.IMPORTED, name)
    if not is_on(name):
        return name, "KERNELCACHE_ADAPTERS leaves it out"
    try:
        if adapter := BUILT_IN.get(name) or all_adapters().get(name):
            adapter.load()(library)
    except BaseException as error:
        # It may have patched a part of the library, or another of its modules.
        kit.Adapter(name).step_aside(error)
        if not isinstance(error, Exception):
            raise
        return name, f"its adapter does not work: {describe(error)}"
    return name, ""
