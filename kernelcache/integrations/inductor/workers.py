"""Puts off the start of Inductor's compile workers until a graph misses. Each function here wraps one of torch's.

Torch starts them before it looks a graph up. They import torch again, which takes seconds of CPU and hundreds of
megabytes for each rank, and a job whose graphs all hit gives them nothing to do. Torch still starts them itself for any
kernel that has to be built.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from kernelcache.integrations.inductor.torch_state import ADAPTER, is_caching_disabled, setting

Original = Callable[..., Any]


class _Process:
    has_missed = False
    # Torch's call to start the workers.
    put_off: Callable[[], None] | None = None


class _Thread(threading.local):
    # Whether torch is asking for a kernel that a graph has brought ready to launch.
    has_the_kernel = False


_thread = _Thread()


def start() -> None:
    """Starts the workers if torch has asked for that, since a graph is about to be compiled."""
    _Process.has_missed = True
    wake, _Process.put_off = _Process.put_off, None
    if wake:
        wake()


def wake_up(original: Original, cls: Any) -> None:
    """Wraps the function that starts the workers only so that they are ready in time."""
    if _may_wait():
        _Process.put_off = lambda: original(cls)
    else:
        original(cls)


def get_kernel(original: Original, self: Any, kernel_name: str, source_code: str, *rest: Any, **more: Any) -> Any:
    """Wraps the call by which a graph's code asks for a Triton kernel."""
    with ADAPTER.guard():
        found = _may_wait() and sys.modules[original.__module__].CompiledTritonKernels.get(source_code)
        _thread.has_the_kernel = type(found).__name__ == "StaticAutotunerFuture"
    try:
        return original(self, kernel_name, source_code, *rest, **more)
    finally:
        _thread.has_the_kernel = False


def are_ready(original: Original, cls: Any) -> Any:
    """Wraps the question whether the workers are ready, which also starts them."""
    return not _thread.has_the_kernel and original(cls)


def _may_wait() -> bool:
    """Whether a lookup comes before any tracing, and it makes no difference to the workers when they start."""
    if _Process.has_missed or ADAPTER.is_closed or is_caching_disabled():
        return False
    is_looked_up = setting("_inductor.config.fx_graph_cache") and setting("_functorch.config.enable_autograd_cache")
    return bool(is_looked_up) and setting("_inductor.config.worker_start_method") == "subprocess"
