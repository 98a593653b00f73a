"""Why a graph must stay on the node that compiled it. Each function returns the reason, or ""."""

import os
import sys
import time
from collections.abc import Iterator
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


def of_traced_module(module: Any, inputs: Any) -> str:
    """Looks for what AOTAutograd's key leaves out. Its graphs are still cached, once it has traced them again."""
    if setting("_functorch.config.bundled_autograd_cache"):
        return "bundled_autograd_cache is set"
    if kind := next((kind for each in inputs for kind in _foreign_subclasses(each)), None):
        return f"torch's key does not cover the Python of the tensor subclass {kind.__qualname__}"
    for part in getattr(module, "gm", module).modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            overloads = getattr(node.target, "overloadpacket", node.target)
            if isinstance(overloads, torch._ops.OpOverloadPacket):
                name = overloads._qualified_op_name
                if name.partition("::")[0] not in _TORCH_NAMESPACES:
                    return f"torch's key does not cover the Python of the custom op {name}, such as its backward"
    return ""


def of_code(graph: Any) -> str:
    """Looks for what any other node would lack."""
    folder = torch._inductor.runtime.cache_dir_utils.cache_dir()
    if any(folder in line and not line.lstrip().startswith(("#", "//")) for line in graph.source_code.splitlines()):
        return f"its code names files in {folder}"
    return ""


def of_kernels(graph: Any) -> str:
    """Looks, among the Triton kernels that travel in a graph, for one that was not built as its key says."""
    for kernel in getattr(graph._triton_bundle, "kernel_artifacts", ()):
        if switch := import_now("kernelcache.integrations.triton.switches").switch_in_use():
            return f"{switch} is set"
        for artifact in kernel.artifacts:
            if artifact.filename.startswith("__grp__") and not _is_of_known_origin(kernel, artifact.filename):
                return "it holds a kernel that Triton's own folder had already"
    return ""


def _foreign_subclasses(value: Any) -> Iterator[type]:
    """Yields the class of a tensor, and of those inside it, if it is not torch's own."""
    if isinstance(value, torch.Tensor):
        kind: Any = type(value)
        if not kind.__module__.startswith("torch.") and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            yield kind
        for name in value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ():
            yield from _foreign_subclasses(getattr(value, name))


def _is_of_known_origin(kernel: Any, group_file: str) -> bool:
    """Whether a Triton kernel was built while this job ran, or is in the cache."""
    folder = sys.modules["torch._inductor.runtime.cache_dir_utils"].triton_cache_dir(kernel.device)
    if os.path.getmtime(os.path.join(folder, kernel.kernel_hash, group_file)) >= _STARTED:
        return True
    triton_entries = import_now("kernelcache.integrations.triton.entries")
    return client_of(None).holds(triton_entries.key_of(kernel.kernel_hash, group_file.removeprefix("__grp__")))
