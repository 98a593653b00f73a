"""install: turns the adapters on, in this process or in a command's environment."""

import os
import sys
from collections.abc import MutableMapping

from kernelcache.integrations import registry
from kernelcache.integrations.launcher import variables
from kernelcache.integrations.startup import sitecustomize as hook
from kernelcache.support.job_signals import passed_on
from kernelcache.support.log import warn_once

_HOOK_FOLDER = os.path.dirname(os.path.abspath(hook.__file__))


@passed_on
def install() -> None:
    """Turns on every adapter that KERNELCACHE_ADAPTERS allows, in this process and in the Pythons that it starts.

    It does what `kernelcache run` does. A library that is imported already is hooked now, and any other when it is
    imported; none is imported for this. An adapter that cannot work costs one warning. Calling it again does no harm.
    """
    names = add_hook_to(os.environ)
    # Some libraries make their workers' PYTHONPATH from sys.path. Its first item is the script's own folder.
    if _HOOK_FOLDER not in sys.path:
        sys.path.insert(1, _HOOK_FOLDER)
    hook.watch(names)


def add_hook_to(environment: MutableMapping[str, str]) -> list[str]:
    """Makes each Python that starts in an environment load the start-up hook. Returns the libraries that it awaits."""
    adapters = registry.all_adapters()
    for problem in registry.misspelt_names(adapters):
        warn_once(problem, f"{problem}.")
    names = [name for adapter in adapters.values() if not adapter.by_hand for name in adapter.awaited]
    environment[hook.WATCHED_VARIABLE] = ",".join(names)
    registry.pin_config_in(environment)
    if registry.is_on("cc"):
        variables.add_to(environment)
    path = environment.get("PYTHONPATH", "")
    if path.split(os.pathsep)[0] != _HOOK_FOLDER:
        environment["PYTHONPATH"] = f"{_HOOK_FOLDER}{os.pathsep}{path}" if path else _HOOK_FOLDER
    return names
