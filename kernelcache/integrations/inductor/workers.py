"""Puts off the start of Inductor's compile workers until a graph misses.

Torch starts them before it looks a graph up. They import torch again, which takes seconds of CPU and hundreds of
megabytes for each rank, and a job whose graphs all hit gives them nothing to do.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelcache.integrations.inductor.torch_state import ADAPTER, is_caching_disabled, setting

Original = Callable[..., Any]
# With all of these on, a lookup comes before any tracing, and a hit brings its Triton kernels' binaries.
_SWITCHES = (
    "_functorch.config.enable_autograd_cache",
    "_inductor.config.fx_graph_cache",
    "_inductor.config.bundle_triton_into_fx_graph_cache",
)


class _Process:
    has_missed = False
    # Torch's call to start the workers.
    put_off: Callable[[], None] | None = None


class _Thread(threading.local):
    is_loading = False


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
        _Process.put_off = None
        original(cls)


@contextmanager
def loading_a_graph() -> Iterator[None]:
    """Goes round the load of a hit. Its code asks for the workers for each kernel, though it brings their binaries."""
    _thread.is_loading = True
    try:
        yield
    finally:
        _thread.is_loading = False


def are_ready(original: Original, *arguments: Any, **options: Any) -> Any:
    """Wraps the question whether the workers are ready, which also starts them."""
    return not (_thread.is_loading and _Process.put_off) and original(*arguments, **options)


def _may_wait() -> bool:
    if _Process.has_missed or ADAPTER.is_closed or is_caching_disabled():
        return False
    # Workers of the other kinds are forked from the job, so it may matter when.
    return all(map(setting, _SWITCHES)) and setting("_inductor.config.worker_start_method") == "subprocess"
