"""Why a graph must stay on the node that compiled it. Each function returns the reason, or ""."""

import os
import sys
import time
from typing import Any

import torch

from kernelcache.cache.client import client_of
from kernelcache.integrations.inductor.torch_state import setting
from kernelcache.support.imports import import_now

# Ops in these namespaces are torch's own, so its key covers their Python.
_TORCH_NAMESPACES = frozenset(
    (
        *("aten", "prim", "prims", "rngprims", "inductor", "profiler", "streams", "export", "debugprims"),
        *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp", "symm_mem"),
        *("mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed"),
    )
)
_STARTED = time.time()


def of_traced_module(module: Any) -> str:
    """Looks for what AOTAutograd's key leaves out. Its graphs are still cached, once it has traced them again."""
    if setting("_functorch.config.bundled_autograd_cache"):
        return "bundled_autograd_cache is set"
    for part in getattr(module, "gm", module).modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            overloads = getattr(node.target, "overloadpacket", node.target)
            if isinstance(overloads, torch._ops.OpOverloadPacket):
                name = overloads._qualified_op_name
                if name.partition("::")[0] not in _TORCH_NAMESPACES:
                    return f"torch's key does not cover the Python of the custom op {name}, such as its backward"
    return ""


def of_compiled_graph(graph: Any) -> str:
    """Looks for what another node would lack, and for what was not built under the adapter."""
    folder = torch._inductor.runtime.cache_dir_utils.cache_dir()
    if any(folder in line and not line.lstrip().startswith(("#", "//")) for line in graph.source_code.splitlines()):
        return f"its code names files in {folder}"
    for kernel in getattr(graph._triton_bundle, "kernel_artifacts", ()):
        for artifact in kernel.artifacts:
            if artifact.filename.startswith("__grp__") and not _is_of_known_origin(kernel, artifact.filename):
                return "it holds a kernel that Triton's own folder had already"
    return ""


def _is_of_known_origin(kernel: Any, group_file: str) -> bool:
    """Whether a Triton kernel was built while this job ran, or is in the cache."""
    folder = sys.modules["torch._inductor.runtime.cache_dir_utils"].triton_cache_dir(kernel.device)
    if os.path.getmtime(os.path.join(folder, kernel.kernel_hash, group_file)) >= _STARTED:
        return True
    triton_entries = import_now("kernelcache.integrations.triton.entries")
    return client_of(None).holds(triton_entries.key_of(kernel.kernel_hash, group_file.removeprefix("__grp__")))
