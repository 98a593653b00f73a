"""What shows in a finished graph that it must stay on the node that compiled it."""

import os
import sys
import time
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations import registry
from kernelcache.integrations.inductor import torch_state

_STARTED = time.time()


def check_code(graph: Any) -> None:
    """Raises Uncacheable if a graph's code needs files that any other node would lack."""
    folder = torch_state.folder()
    if any(folder in line and not line.lstrip().startswith(("#", "//")) for line in graph.source_code.splitlines()):
        raise Uncacheable(f"its code names files in {folder}", Cause.NOT_STORABLE)


def check_kernels(graph: Any) -> None:
    """Raises Uncacheable if a Triton kernel that travels in a graph may not have been built as its key says."""
    # Triton's adapter sees to that, where it is at work.
    if registry.is_on("triton") and not Adapter("triton").is_closed:
        return
    for kernel in getattr(graph._triton_bundle, "kernel_artifacts", ()):
        folder = sys.modules["torch._inductor.runtime.cache_dir_utils"].triton_cache_dir(kernel.device)
        paths = (os.path.join(folder, kernel.kernel_hash, each.filename) for each in kernel.artifacts)
        if min(map(os.path.getmtime, paths), default=_STARTED) < _STARTED:
            raise Uncacheable("it holds a kernel that Triton's own folder had already", Cause.LIBRARY_HAD_IT)
