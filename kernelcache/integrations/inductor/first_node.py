"""Takes the first node's paths out of a graph that is being loaded."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelcache.integrations.inductor import tuning
from kernelcache.integrations.inductor.torch_state import ADAPTER, folder


def load_kernels(original: Callable[..., Any], cls: Any, static_autotuners: Any) -> Any:
    """Wraps the loading of a graph's Triton kernels."""
    with ADAPTER.guard():
        move_here(static_autotuners)
    return original(cls, static_autotuners)


def move_here(static_autotuners: Any) -> None:
    """Changes the paths by which each Triton kernel names its source file, and the file for its tuning result.

    Those are in the Inductor folder of the node that compiled them, which may be another user's here, or not writable.
    """
    for kernel in (each.kernel for each in static_autotuners or ()):
        kernel.filename = kernel.filename and _in_own_folder(kernel.filename)
        results = getattr(kernel.save_cache_hook, "__self__", None)
        if results and results.local_cache:
            files, path = results.local_cache
            results.local_cache = files, _in_own_folder(path)
            tuning.note_loaded_kernel(kernel.filename, results)


def _in_own_folder(path: str) -> str:
    return os.path.join(folder(), *Path(path).parts[-2:])
