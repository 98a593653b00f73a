"""Conditions: what must hold for a stored graph to be right, beyond its key and its proof.

One key has a sibling entry for each set of conditions. They are not key parts because only a finished graph shows
which apply: one that is all Triton kernels is right on any CPU.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from kernelcache.entries.entry import Entry
from kernelcache.entries.key import digest
from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor import torch_state
from kernelcache.integrations.inductor.proof import compiles, modules
from kernelcache.support.imports import import_now

# The entry's file that holds them.
FILE = "conditions.json"
# Marks a graph whose label lists the Triton kernels that it holds. Those of earlier releases do not.
_LISTS_KERNELS = "lists its kernels"

# The cheap ones come first. The last three can start a compiler.
_OF_THE_PROCESS: dict[str, Callable[[], str]] = {
    "cpu": torch_state.cpu_features,
    "threads": torch_state.thread_count,
    "vector isa": torch_state.vector_isa,
    "triton": torch_state.triton_build,
    "device libraries": torch_state.device_libraries,
}


def of_graph(graph: Any, digests: Mapping[str, str]) -> dict[str, object]:
    """Returns the conditions of a CompiledFxGraph. `digests` are those of torch's modules. Raises Uncacheable."""
    names = []
    # Kernels are told by their own text, since the way in which a graph hands them to a compiler varies with torch.
    has_cpp_kernels = "cpu" in graph.device_types and 'extern "C"' in graph.source_code
    if has_cpp_kernels or "async_compile.cpp" in graph.source_code or "CppWrapperCodeCache" in graph.source_code:
        names += ["cpu", "threads", "vector isa"]
    elif "cpu" in graph.device_types:
        names.append("cpu")
    if "import triton" in graph.source_code:
        names.append("triton")
    # Torch checks this one itself, but only after it has chosen among the stored graphs.
    if getattr(graph, "extern_libs_key", None) is not None:
        names.append("device libraries")
    mark = {_LISTS_KERNELS: True} if "triton" in names else {}
    return {"guards": graph.guards_expr or "", **_as_they_are(names), **mark, "modules": digests}


def of_autograd(entry: Any, proofs: Mapping[str, str], digests: Mapping[str, str]) -> dict[str, object]:
    """Returns the conditions of an AOTAutograd entry. `proofs` has those of its graphs, by their keys."""
    names = [] if torch_state.gpu_model() else ["cpu"]
    # Their guards keep an entry whose graphs are gone from taking the name of a new one.
    guards = [each.fx_graph_guard_expr for each in (entry.compiled_fw, entry.compiled_bw) if each]
    graphs = {"graphs": proofs, "guards of the graphs": guards}
    return {"guards": entry.guards_expr or "", **graphs, **_as_they_are(names), "modules": digests}


def for_details() -> dict[str, str]:
    """Returns this process's side of the conditions, so that a miss can be explained by them."""
    return _as_they_are(["cpu", "threads"])


def unmet_by_this_process(entry: Entry) -> dict[str, str]:
    """Returns this process's side of an entry's first condition that does not hold, but for its guards."""
    wanted = json.loads(entry.files[FILE])
    if "triton" in wanted and _LISTS_KERNELS not in wanted and torch_state.ADAPTER.revocations_digest:
        return {"kernels": "some builds are revoked, and the stored graph does not say which it holds"}
    if changed := _changed_modules(wanted["modules"]):
        return {"torch's code": f"the job has changed {', '.join(changed)}, here or on the first node"}
    for name in filter(wanted.__contains__, _OF_THE_PROCESS):
        try:
            here = _OF_THE_PROCESS[name]()
        except Uncacheable as reason:
            here = str(reason)
        if here != wanted[name]:
            return {name: here}
    return {}


def guards_of(entry: Entry) -> str:
    """Returns the expression in the inputs' sizes that torch must find true, or ""."""
    return str(json.loads(entry.files[FILE])["guards"])


def graphs_of(entry: Entry) -> dict[str, str]:
    """Returns the proofs of the graphs that an AOTAutograd entry names, by their keys."""
    return dict(json.loads(entry.files[FILE])["graphs"])


def sibling_of(entry: Entry) -> str:
    """Names an entry by its conditions. Ranks that compile one graph pickle it differently, and any copy will do."""
    return digest(entry.files[FILE])


def _changed_modules(stored: Mapping[str, str]) -> list[str]:
    # Only its import shows how a module is when nobody has changed it.
    if missing := modules.missing_from_here(stored):
        # What this compile has changed so far is torch's doing, and not that of these imports.
        compiles.look_again()
        for name in filter(modules.is_of_the_compiler, missing):
            with suppress(ImportError):
                import_now(name)
        modules.refresh(by_torch=False)
    return modules.missing_from_here(stored) or modules.differing_from(stored)


def _as_they_are(names: list[str]) -> dict[str, str]:
    return {name: _OF_THE_PROCESS[name]() for name in names}
