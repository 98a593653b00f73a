"""Identifies the headers that a Warp module can read. Warp's compilers do not say which ones they opened."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from kernelcache.compilers.nvrtc.text import clean, scan
from kernelcache.entries.key import digest
from kernelcache.errors import ArgumentError
from kernelcache.integrations.common import Uncacheable


def reachable(source: bytes, beside: str, native: str, folders: list[str]) -> Iterator[str]:
    """Yields `name: digest` for each of the user's headers that a source leads to, in any branch of an #if.

    `beside` is where the source's quoted names are looked for first, and `native` holds Warp's own headers, which come
    before `folders`. A name is matched in every folder, so the exact order of the search does not matter. No line has
    a folder in it. Raises Uncacheable for a text whose includes cannot be known, or that reads the clock.
    """
    pending, seen = [("its source", source, beside, False)], set[tuple[str, str]]()
    while pending:
        label, text, here, is_warps = pending.pop()
        try:
            found = scan(clean(text, label))
        except ArgumentError as error:
            raise Uncacheable(str(error)) from None
        if found.unknowable and not is_warps:
            raise Uncacheable(f"{found.unknowable}, in {label}")
        for reference in found.references:
            name = os.fsdecode(reference.name)
            places = [here, native, *folders] if reference.quoted else [native, *folders]
            matches = _matches(name, places)
            if not matches and not is_warps:
                yield f"{name}: absent"
            for real, path in matches.items():
                is_native = real.startswith(native + os.sep)
                # Warp's own are identified together, and can lead to the user's only by way of an extra folder.
                if is_native and not folders:
                    continue
                is_new = (place := (real, os.path.realpath(os.path.dirname(path)))) not in seen
                if is_new or not is_native:
                    content = Path(path).read_bytes()
                if not is_native:
                    yield f"{name}: {digest(content).partition(':')[2]}"
                if is_new:
                    seen.add(place)
                    pending.append((name, content, os.path.dirname(path), is_native))


def digest_of_folder(folder: str) -> str:
    """Hashes the name and the content of each header in a folder. They are read again only if one has changed."""
    stamps = []
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(".h"):
                status = os.stat(path := f"{parent}/{name}")
                stamps.append((path[len(folder) + 1 :], status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _digest_of_files(folder, tuple(sorted(stamps)))


@lru_cache(maxsize=1)
def _digest_of_files(folder: str, stamps: tuple[tuple[str, int, int, int], ...]) -> str:
    lines = [f"{name} {digest(Path(folder, name).read_bytes())}" for name, *_ in stamps]
    return digest(os.fsencode("\n".join(lines))).partition(":")[2]


def _matches(name: str, folders: list[str]) -> dict[str, str]:
    """Maps the real path of each distinct file of this name to its path in the first folder that has it."""
    found: dict[str, str] = {}
    for folder in folders:
        if os.path.isfile(path := os.path.join(folder, name)):
            found.setdefault(os.path.realpath(path), path)
    return found
