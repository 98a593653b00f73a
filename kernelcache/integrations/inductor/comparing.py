"""What `run --verify` compares of a graph. Pickles differ from build to build, so an entry has its gist as text too."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from kernelcache.entries.entry import Entry
from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor.proof.values import Values

_GIST = "gist.txt"
# The sizes that the symbols stood for. Inductor tunes its code to them, so only the same give the same code.
_SIZES = "sizes.txt"
# What the arguments, the results and the wrappers around the graphs are.
_OF_AUTOGRAD = ("input_info", "output_info", "num_intermediate_bases", "keep_input_mutations", "grad_enabled_mutation")
# Those of a Triton kernel's options that are the same for all. Its variables are in capitals.
_OF_TRITON = ("target", "ptx_options", "triton_version")
# An address, and the count of the process's earlier compiles.
_INCIDENTAL = re.compile(r" at 0x[0-9a-f]+|'compile_id': '[^']*'")


class _LeftOut:
    timings = 0


def timings_so_far() -> int:
    """Counts the benchmarks that Inductor has run in this process, and that may have decided a graph's code."""
    counters = torch._dynamo.utils.counters["inductor"]
    return int(sum(count for name, count in counters.items() if "benchmark" in name)) - _LeftOut.timings


@contextmanager
def timings_left_out() -> Iterator[None]:
    """Goes round benchmarks that decide no graph's code."""
    before = timings_so_far()
    yield
    _LeftOut.timings += timings_so_far() - before


def files_of_graph(graph: Any, sizes: list[str], timings_before: int) -> dict[str, bytes]:
    """Returns the files for a CompiledFxGraph. There are none if a timing may have decided its code."""
    if timings_so_far() != timings_before:
        return {}
    # The comments name paths, and the code after them times the graph.
    code = graph.source_code.partition("\ndef get_args(")[0].partition("\ndef benchmark_compiled_module(")[0]
    lines = [line for line in code.splitlines() if not re.match(r"\s*(#( |$)|// |$)", line)]
    try:
        lines += [f"{name} = {Values().text_of(value, name)}" for name, value in (graph.constants or {}).items()]
    except Uncacheable:
        return {}
    return _files([*lines, f"output strides: {graph.output_strides}", *sorted(set(_builds_in(graph)))], sizes)


def files_of_autograd(entry: Any, proofs: Mapping[str, str], sizes: list[str]) -> dict[str, bytes]:
    """Returns the files for an AOTAutograd entry. `proofs` has those of its graphs, by their keys."""
    lines = [f"graph {key}" for key in proofs]
    for name in _OF_AUTOGRAD:
        value = getattr(entry.runtime_metadata, name, None)
        lines += [f"{name}: {_in_order(each)}" for each in (value if isinstance(value, list) else [value])]
    lines += [f"wrapper: {type(each).__name__}" for each in entry.dispatch_wrappers]
    return _files([*lines, f"detached: {entry.indices_of_inps_to_detach}"], sizes)


def parts_of(entry: Entry, sizes: list[str]) -> dict[str, bytes] | None:
    """Returns what a compile for these sizes must repeat, or None if it need not."""
    is_repeatable = entry.files.get(_SIZES) == " ".join(sizes).encode()
    return {_GIST: entry.files[_GIST]} if is_repeatable else None


def _builds_in(graph: Any) -> Iterator[str]:
    """Yields how the Triton kernels that travel in a graph were built. Which of them do depends on tuning results."""
    for kernel in getattr(graph._triton_bundle, "kernel_artifacts", ()):
        for file in kernel.artifacts:
            if file.filename.endswith(".json") and not file.filename.startswith("__grp__"):
                options = json.loads(file.payload).items()
                yield from (
                    f"triton {name}: {value}" for name, value in options if name.isupper() or name in _OF_TRITON
                )


def _files(lines: list[str], sizes: list[str]) -> dict[str, bytes]:
    text = _INCIDENTAL.sub("", "\n".join(lines))
    return {_GIST: text.encode(errors="backslashreplace"), _SIZES: " ".join(sizes).encode()}


def _in_order(record: Any) -> str:
    fields = getattr(record, "__dict__", None)
    if fields is None:
        return str(record)
    return ", ".join(f"{name}={sorted(value) if isinstance(value, set) else value}" for name, value in fields.items())
