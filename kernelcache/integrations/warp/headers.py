"""Identifies the headers that a Warp module can read. Warp's compilers do not say which ones they opened."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kernelcache.entries.key import digest
from kernelcache.errors import ArgumentError, Uncacheable
from kernelcache.headers import lexer, macros
from kernelcache.headers.disk import Statuses, status_of
from kernelcache.headers.source import clean


class Reached(NamedTuple):
    """The user's headers that a source leads to."""

    # `name: digest` for each, and for each name that is absent. No line has a folder in it.
    lines: list[str]
    paths: list[str]
    # The source, the options' macros, and the headers.
    texts: list[bytes]


def reachable(
    source: bytes, beside: str, native: str, folders: list[str], defined: bytes = b"", stamps: Statuses | None = None
) -> Reached:
    """Follows a source's includes, in any branch of an #if, and notes in `stamps` each path that it tries.

    `defined` has the options' macros. `beside` is where the source's quoted names are looked for first, and `native`
    holds Warp's own headers, which come before `folders`. A name is matched in every folder, so the exact order of the
    search does not matter. Raises Uncacheable for a text whose includes cannot be known, or that reads the clock.
    """
    reached, stamps = Reached([], [], [source, defined]), {} if stamps is None else stamps
    pending = [("its options", defined, beside, False), ("its source", source, beside, False)]
    seen = set[tuple[str, str]]()
    # For each text that may have #pragma once: the file at each path that has it.
    twins: dict[bytes, dict[str, tuple[int, int]]] = {}
    while pending:
        label, text, here, is_warps = pending.pop()
        try:
            found = lexer.scan(text := clean(text, label))
        except ArgumentError as error:
            raise Uncacheable(str(error)) from None
        if not is_warps and (reason := found.unknowable or _why_clang_may_read_more(text)):
            raise Uncacheable(f"{reason}, in {label}")
        for reference in found.references:
            name = os.fsdecode(reference.name)
            places = [here, native, *folders] if reference.quoted else [native, *folders]
            matches = _matches(name, places)
            if not matches and not is_warps:
                reached.lines.append(f"{name}: absent")
            if not is_warps:
                # The first status of a path stays, since only that one is from before every read of it.
                for path in (os.path.join(place, name) for place in places):
                    stamps.setdefault(path, status_of(path))
            for real, path in matches.items():
                is_native = real.startswith(native + os.sep)
                # Warp's own are identified together, and can lead to the user's only by way of an extra folder.
                if is_native and not folders:
                    continue
                is_new = (place := (real, os.path.realpath(os.path.dirname(path)))) not in seen
                if is_new or not is_native:
                    content = Path(path).read_bytes()
                if not is_native:
                    reached.lines.append(f"{name}: {digest(content).partition(':')[2]}")
                    reached.paths.append(path)
                    stamps.setdefault(path, status_of(path))
                    if b"once" in content.replace(b"\\\n", b""):
                        status = os.stat(path)
                        twins.setdefault(content, {})[path] = status.st_dev, status.st_ino
                if is_new and not is_native:
                    reached.texts.append(content)
                if is_new:
                    seen.add(place)
                    pending.append((name, content, os.path.dirname(path), is_native))
    for files in (list(each.values()) for each in twins.values() if len(each) > 1):
        # A link to a header is skipped, and a copy of it is read.
        reached.lines.append(f"twins: {[files.index(file) for file in files]}")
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
                status = os.stat(path := f"{parent}/{name}")
                stamps.append((path[len(folder) + 1 :], status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _digest_of_files(folder, tuple(sorted(stamps)))


@lru_cache(maxsize=1)
def _digest_of_files(folder: str, stamps: tuple[tuple[str, int, int, int], ...]) -> str:
    lines = [f"{name} {digest(Path(folder, name).read_bytes())}" for name, *_ in stamps]
    return digest(os.fsencode("\n".join(lines))).partition(":")[2]


def _why_clang_may_read_more(text: bytes) -> str:
    """`scan` reads as NVRTC does, which has no #import, and reads blanks after a backslash and #warning otherwise."""
    if b"import" in text and "#import" in lexer.directives_of(text).hazards:
        return "it uses #import"
    if re.search(rb"\\[ \t\f\v]+\n", text) or re.search(rb"#[ \t]*warning\b.*/\*", text):
        ours, clangs = lexer.scan(text), lexer.scan(bytes(lexer.gnu_text(text).as_clang_reads_it()))
        if clangs.unknowable or {each[2:] for each in clangs.references} - {each[2:] for each in ours.references}:
            return "blanks after a backslash, or a /* in a #warning, hide a directive"
    return ""


def _matches(name: str, folders: list[str]) -> dict[str, str]:
    """Maps the real path of each distinct file of this name to its path in the first folder that has it."""
    found: dict[str, str] = {}
    for folder in folders:
        if os.path.isfile(path := os.path.join(folder, name)):
            found.setdefault(os.path.realpath(path), path)
    return found
