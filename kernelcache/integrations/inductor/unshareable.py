"""What shows in a finished graph that it must stay on the node that compiled it."""

import os
import sys
import time
from typing import Any

import torch

from kernelcache.cache.client import client_of
from kernelcache.integrations.common import Uncacheable
from kernelcache.support.imports import import_now

_STARTED = time.time()


def of_code(graph: Any) -> str:
    """Says what any other node would lack, or returns ""."""
    folder = torch._inductor.runtime.cache_dir_utils.cache_dir()
    if any(folder in line and not line.lstrip().startswith(("#", "//")) for line in graph.source_code.splitlines()):
        return f"its code names files in {folder}"
    return ""


def check_kernels(graph: Any) -> None:
    """Raises Uncacheable if a Triton kernel that travels in a graph may not have been built as its key says."""
    for kernel in getattr(graph._triton_bundle, "kernel_artifacts", ()):
        for artifact in kernel.artifacts:
            if artifact.filename.startswith("__grp__") and not _is_of_known_origin(kernel, artifact.filename):
                raise Uncacheable("it holds a kernel that Triton's own folder had already")


def _is_of_known_origin(kernel: Any, group_file: str) -> bool:
    """Whether a Triton kernel was built while this job ran, or is in the cache."""
    folder = sys.modules["torch._inductor.runtime.cache_dir_utils"].triton_cache_dir(kernel.device)
    if os.path.getmtime(os.path.join(folder, kernel.kernel_hash, group_file)) >= _STARTED:
        return True
    triton_entries = import_now("kernelcache.integrations.triton.entries")
    return client_of(None).holds(triton_entries.key_of(kernel.kernel_hash, group_file.removeprefix("__grp__")))
