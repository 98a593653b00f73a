"""Conditions: what must hold for a stored graph to be right, beyond what torch's key covers.

One key has a sibling entry for each set of conditions. They are not key parts because only a finished graph shows
which apply: one that is all Triton kernels is right on any CPU.
"""

import json
from collections.abc import Callable
from typing import Any

import torch

from kernelcache.entries.entry import Entry
from kernelcache.entries.key import digest
from kernelcache.integrations.inductor import torch_state

# The entry's file that holds them.
FILE = "conditions.json"

# The cheap ones come first. The last three can start a compiler.
_OF_THE_PROCESS: dict[str, Callable[[], str]] = {
    "default dtype": lambda: str(torch.get_default_dtype()),
    "cpu": torch_state.cpu_features,
    "threads": torch_state.thread_count,
    "vector isa": torch_state.vector_isa,
    "triton": torch_state.triton_build,
    "device libraries": torch_state.device_libraries,
}


def of_graph(graph: Any) -> dict[str, str]:
    """Returns the conditions of a CompiledFxGraph."""
    names = ["default dtype"]
    if "async_compile.cpp" in graph.source_code or "CppWrapperCodeCache" in graph.source_code:
        names += ["cpu", "threads", "vector isa"]
    elif "cpu" in graph.device_types:
        names.append("cpu")
    if "async_compile.triton" in graph.source_code:
        names.append("triton")
    # Torch checks this one itself, but only after it has chosen among the stored graphs.
    if getattr(graph, "extern_libs_key", None) is not None:
        names.append("device libraries")
    return {"guards": graph.guards_expr or ""} | _as_they_are(names)


def of_autograd(entry: Any) -> dict[str, str]:
    """Returns the conditions of an AOTAutograd entry, which holds no code but names its graphs."""
    names = ["default dtype"] if torch_state.gpu_model() else ["default dtype", "cpu"]
    passes = filter(None, (entry.compiled_fw, entry.compiled_bw))
    graphs = " ".join(f"{each.fx_graph_cache_info[0]} {each.fx_graph_guard_expr or ''}" for each in passes)
    # The graphs are no condition. They keep an entry whose graphs are gone from taking the name of a new one.
    return {"guards": entry.guards_expr or "", "graphs": graphs} | _as_they_are(names)


def for_details() -> dict[str, str]:
    """Returns this process's side of the conditions, so that a miss can be explained by them."""
    return _as_they_are(["default dtype", "cpu", "threads"])


def fits_this_process(entry: Entry) -> bool:
    """Whether an entry's conditions hold, but for its guards."""
    wanted = json.loads(entry.files[FILE])
    return all(wanted[name] == ask() for name, ask in _OF_THE_PROCESS.items() if name in wanted)


def guards_of(entry: Entry) -> str:
    """Returns the expression in the inputs' sizes that torch must find true, or ""."""
    return str(json.loads(entry.files[FILE])["guards"])


def sibling_of(entry: Entry) -> str:
    """Names an entry by its conditions. Ranks that compile one graph pickle it differently, and any copy will do."""
    return digest(entry.files[FILE])


def _as_they_are(names: list[str]) -> dict[str, str]:
    return {name: _OF_THE_PROCESS[name]() for name in names}
