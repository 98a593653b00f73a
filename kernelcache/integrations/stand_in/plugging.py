"""Loads the stand-in GPU into a process of `prewarm`'s command, just before that process imports torch.

The start-up hook does that, and not LD_PRELOAD. So no process can have the stand-in without the rules of a rehearsal,
and a command that never imports a CUDA build of torch runs as it would alone.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.entries.key import bare_digest
from kernelcache.errors import DeviceError, KernelCacheError, NotRecognised
from kernelcache.integrations import registry
from kernelcache.integrations.stand_in import building, own_caches
from kernelcache.integrations.startup.sitecustomize import REHEARSAL_VARIABLE
from kernelcache.support import rehearsal
from kernelcache.support.gpu_profile import ATTRIBUTES, DRIVER, Profile, loaded_driver
from kernelcache.support.imports import import_now
from kernelcache.support.log import warn
from kernelcache.support.rehearsal import Note


def request_for(profile: Profile | None, count: int) -> dict[str, str]:
    """Returns the variable by which `prewarm` asks for so many stand-in GPUs. With no profile, it only gets a note."""
    # What names this machine's GPUs would hide the stand-in's.
    request = {"profile": profile, "count": count, "inherited": os.environ.get("CUDA_VISIBLE_DEVICES")}
    return {REHEARSAL_VARIABLE: json.dumps(request)}


def variables_for(profile: Profile, count: int) -> dict[str, str]:
    """Returns the variables from which the stand-in's C code learns what it is."""
    attributes = "".join(f" {number}={getattr(profile, fact)}" for fact, number in ATTRIBUTES.items())
    facts = {"NAME": profile.name, "MEMORY": profile.memory_bytes, "COUNT": count, "ATTRIBUTES": attributes}
    return {f"_KERNELCACHE_STAND_IN_{name}": str(value) for name, value in facts.items()}


def plug_in(torch_folder: str) -> None:
    """Puts the stand-in in front of the libraries that a CUDA build of torch is about to load, or notes why not."""
    if not os.path.exists(os.path.join(torch_folder, "lib", "libtorch_cuda.so")):
        return
    request = json.loads(os.environ[REHEARSAL_VARIABLE])
    try:
        _check_can_rehearse(request["profile"])
        profile, folder = Profile(*request["profile"]), _built_for(torch_folder)
        ctypes.CDLL(str(folder / building.NVML))
        ctypes.CDLL(str(folder / DRIVER), os.RTLD_GLOBAL)
    except (KernelCacheError, OSError) as error:
        first, *log = str(error).splitlines()
        rehearsal.note(Note.NO_STAND_IN, ": ".join([first, *[line for line in log if "error" in line][:1]]))
        return
    if not rehearsal.card():
        _prepare_environment(profile, request["count"], request["inherited"], folder)
    rehearsal.note(Note.STAND_IN)


def after_import(module: ModuleType) -> None:
    """Makes a rehearsal's changes to a module that the start-up hook has awaited."""
    if not rehearsal.card():
        return
    try:
        own_caches.divert(module)
        # Either of it and torch may come first.
        if runtime := sys.modules.get("cuda.bindings.runtime"):
            _count_gpus_for(runtime)
        if module.__name__ == "torch":
            # Each check would fail on garbage. torch.compile turns them off too, so no graph changes.
            module.distributions.Distribution.set_default_validate_args(False)
            import_now("kernelcache.integrations.stand_in.objects").install()
    # The variables still move the usual folders.
    except NotRecognised as problem:
        warn(f"the rehearsal leaves a part of torch as it is: {problem}.")


def _count_gpus_for(runtime: Any) -> None:
    """Answers what the CuTe DSL asks of cuda.bindings before a launch. Its static CUDA runtime would find no GPU."""
    driver = import_now("cuda.bindings.driver")
    runtime.cudaGetDeviceCount = lambda: (runtime.cudaError_t.cudaSuccess, driver.cuDeviceGetCount()[1])


def _check_can_rehearse(profile: object) -> None:
    if not profile:
        raise DeviceError("it has no profile; write one with `kernelcache profile` on such a node, and name that file")
    if off := [name for name in ("inductor", "triton") if not registry.is_on(name)]:
        raise DeviceError(f"KERNELCACHE_ADAPTERS leaves out {off[0]}")
    if (driver := loaded_driver()) and not hasattr(driver, "stand_in_skip"):
        raise DeviceError("the command had loaded the real driver before it imported torch")


def _built_for(torch_folder: str) -> Path:
    """Returns the folder of the libraries. The first process of each environment makes it."""
    folder = Path(rehearsal.folder_for(bare_digest(os.fsencode(torch_folder))))
    if not folder.exists():
        draft = folder.with_suffix(f".{os.urandom(4).hex()}")
        building.build_in(draft)
        # Another rank may have been quicker.
        with suppress(OSError):
            draft.rename(folder)
    return folder


def _prepare_environment(profile: Profile, count: int, inherited_devices: str | None, folder: Path) -> None:
    """Sets this process's variables, which its children inherit."""
    environment = os.environ
    if environment.get("CUDA_VISIBLE_DEVICES") == inherited_devices:
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment.update(variables_for(profile, count))
    environment.update(own_caches.moved_folders())
    environment["TRITON_LIBCUDA_PATH"] = str(folder)
    for name in ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH"):
        environment[name] = os.pathsep.join(filter(None, (str(folder), environment.get(name))))
    environment[rehearsal.CARD_VARIABLE] = profile.name
