"""Identifies the headers that a Warp module can read. Warp's compilers do not say which ones they opened."""

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kernelcache.entries.key import bare_digest, digest
from kernelcache.errors import ArgumentError, Uncacheable
from kernelcache.headers import lexer, macros
from kernelcache.headers.disk import Disk
from kernelcache.headers.source import clean
from kernelcache.support.files import Stamp, stamp_of


class Reached(NamedTuple):
    """The user's headers that a source leads to."""

    # `name: digest` for each, and for each name that is absent. No line has a folder in it.
    lines: list[str]
    paths: list[str]
    # The source, the options' macros, and the headers.
    texts: list[bytes]


def reachable(
    source: bytes, beside: str, folders: list[str], disk: Disk, *, by_clang: bool, defined: bytes = b""
) -> Reached:
    """Follows a source's includes, in any branch of an #if. `disk` then has each path that was tried.

    `beside` is where the source's quoted names are looked for first. The first of `folders` holds Warp's own headers,
    and `defined` has the options' macros. A name is matched in every folder, so the exact order of the search does not
    matter. Raises Uncacheable for a text whose includes cannot be known, or that reads the clock.
    """
    reached, (native, *extra_folders) = Reached([], [], [source, defined]), folders
    pending = [("its options", defined, beside, False), ("its source", source, beside, False)]
    seen = set[tuple[str, str]]()
    while pending:
        label, text, here, is_warps = pending.pop()
        try:
            # Warp's own are known to read alike either way.
            found = lexer.scan(clean(text, label), by_clang=by_clang and not is_warps)
        except ArgumentError as error:
            raise Uncacheable(str(error)) from None
        if found.unknowable and not is_warps:
            raise Uncacheable(f"{found.unknowable}, in {label}")
        for reference in found.references:
            name = os.fsdecode(reference.name)
            matches = _matches(name, [here, *folders] if reference.quoted else folders, disk)
            if not matches and not is_warps:
                reached.lines.append(f"{name}: absent")
            for real, path in matches.items():
                is_native = real.startswith(native + os.sep)
                if not is_native:
                    reached.lines.append(f"{name}: {disk.digest(path).partition(':')[2]}")
                    reached.paths.append(path)
                # Warp's own are identified together, and can lead to the user's only by way of an extra folder.
                elif not extra_folders:
                    continue
                if (place := (real, os.path.realpath(os.path.dirname(path)))) not in seen:
                    seen.add(place)
                    pending.append((name, disk.read(path), os.path.dirname(path), is_native))
                    reached.texts.extend([] if is_native else [disk.read(path)])
    reached.lines.extend(_twins(reached.paths, disk))
    if pasted := macros.pasted_in(tuple(clean(text, "a header") for text in reached.texts)):
        raise Uncacheable(f"it may paste together {pasted}")
    return reached


def code_of(reached: Reached) -> str:
    """Returns all of the user's code, without its comments."""
    return "\n".join(lexer.code_of(clean(text, "a header")) for text in reached.texts)


def digest_of_folder(folder: str) -> str:
    """Hashes the name and the content of each header in a folder. They are read again only if one has changed."""
    stamps = []
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(".h"):
                path = f"{parent}/{name}"
                stamps.append((path[len(folder) + 1 :], stamp_of(os.stat(path))))
    return _digest_of_files(folder, tuple(sorted(stamps)))


@lru_cache(maxsize=1)
def _digest_of_files(folder: str, stamps: tuple[tuple[str, Stamp], ...]) -> str:
    lines = [f"{name} {digest(Path(folder, name).read_bytes())}" for name, _ in stamps]
    return bare_digest(os.fsencode("\n".join(lines)))


def _twins(paths: list[str], disk: Disk) -> list[str]:
    """Says which paths with one text are one file. Under #pragma once a link is skipped, and a copy is read."""
    by_text: dict[bytes, list[object]] = {}
    for path in dict.fromkeys(paths):
        if b"once" in disk.read(path).replace(b"\\\n", b""):
            by_text.setdefault(disk.read(path), []).append(disk.inode(path))
    return [f"twins: {[files.index(file) for file in files]}" for files in by_text.values() if len(files) > 1]


def _matches(name: str, folders: list[str], disk: Disk) -> dict[str, str]:
    """Maps the real path of each distinct file of this name to its path in the first folder that has it."""
    found: dict[str, str] = {}
    for folder in folders:
        if disk.is_file(path := os.path.join(folder, name)):
            found.setdefault(os.path.realpath(path), path)
    return found
