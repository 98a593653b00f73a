"""Finds the entries without which a job that hits some others would still have to compile, tune or probe.

Only a recipe's headers are named by their ids. The rest is told by names, so it errs towards too much.
"""

import re
from collections.abc import Callable, Sequence

from kernelcache.entries.entry import KERNEL, Entry, as_stream, contents_of
from kernelcache.entries.index_row import IndexRow
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE
from kernelcache.support.threads import side_by_side
from kernelcache.workflows.sharing.needs import ids_needed

# The key part of an AOTAutograd entry and of an FX graph.
_TORCH_KEY = "torch key"
# In a C++ kernel's source, what torch puts after the code that the graph holds.
_BINDINGS = "// Python bindings"
# An entry's name has only this much of a long kernel's.
_STEM_LENGTH = 40


def with_companions(
    chosen: Sequence[IndexRow], candidates: Sequence[IndexRow], read: Callable[[str], Entry | None]
) -> set[str]:
    """Returns the ids of the chosen entries, and of the candidates that go with them. It reads each graph."""
    rows = {row.id: row for row in chosen}
    unread = [row for row in chosen if _TORCH_KEY in row.parts]
    while unread:
        named = [row for row in _named_by(unread, candidates, read) if row.id not in rows]
        rows |= {row.id: row for row in named}
        unread = [row for row in named if _TORCH_KEY in row.parts]
    rows |= {row.id: row for row in _helpers_of([*rows.values()], candidates)}
    return rows.keys() | ids_needed(row.labels for row in rows.values())


def _named_by(
    graphs: list[IndexRow], candidates: Sequence[IndexRow], read: Callable[[str], Entry | None]
) -> list[IndexRow]:
    """Picks an AOTAutograd entry's graphs, which it names by key, and a graph's kernels, which are in its code."""
    words, stems, sources = set[str](), set[str](), set[str]()

    def take_in(graph: IndexRow) -> None:
        for content in contents_of(entry).values() if (entry := read(graph.id)) else ():
            text = as_stream(content).read().decode(errors="replace")
            words.update(re.findall(r"\w+", text, re.ASCII))
            stems.update(map(_stem_of, re.findall(r"(\w+) = async_compile\.", text, re.ASCII)))
            sources.update(code.strip() for code in re.findall(r"async_compile\.cpp[^\n]*?'''(.*?)'''", text, re.S))

    def is_named(row: IndexRow) -> bool:
        if _TORCH_KEY in row.parts:
            return row.parts[_TORCH_KEY] in words
        if row.origin == "inductor" and row.role == KERNEL:
            code, bindings, _ = row.parts.get("source", "").partition(_BINDINGS)
            # A row has only the digest of a long source.
            return code.strip() in sources if bindings else _stem_of(re.split(r"[ .]", row.name)[0]) in stems
        return row.origin == "triton" and row.name in words

    side_by_side(take_in, graphs, REQUESTS_AT_ONCE)
    return list(filter(is_named, candidates))


def _stem_of(kernel: str) -> str:
    """Drops a kernel's number, since another graph may have built the same code first."""
    return re.sub(r"_\d+$", "", kernel)[:_STEM_LENGTH]


def _helpers_of(chosen: list[IndexRow], candidates: Sequence[IndexRow]) -> list[IndexRow]:
    """Picks the kernels' manifests and tuning results, and what their libraries keep for no kernel of its own."""
    names = {(row.origin, row.name) for row in chosen}
    # Without an origin, nothing ties one entry to another. NVRTC's only memos are headers, which go by their ids.
    builds = {(row.origin, each) for row in chosen if row.origin not in ("", "cuda") for each in (row.toolchain, "")}
    kernels = {(row.origin, row.name) for row in candidates if row.role == KERNEL}

    def is_helper(row: IndexRow) -> bool:
        is_of_a_library = (row.origin, row.toolchain) in builds
        if row.role == KERNEL:
            # Triton's launchers, and its driver's library.
            return is_of_a_library and row.origin == "triton" and not row.target
        return (row.origin, row.name) in names or (is_of_a_library and (row.origin, row.name) not in kernels)

    return list(filter(is_helper, candidates))
