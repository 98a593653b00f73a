"""Finds the user's headers that a source may read for any target, which are those that its recipe must hold."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache

from kernelcache.errors import ArgumentError
from kernelcache.headers import installed
from kernelcache.headers.discovery import directives_in
from kernelcache.headers.lexer import HEADER_NAME, Directives, definitions_in, directives_of, include_of
from kernelcache.headers.lookups import Search, looks_like_a_header

_PATTERN = re.compile(r"((?:[\w.-]+/)*)(\w+)(\.\w+|)")


class Reachable:
    """The headers behind every branch of every #if, and those that a computed include seems to name.

    It need not be exact. A header too few can only fail a rebuild, since each build is keyed on what it read.
    """

    def __init__(self, source: bytes, search: Search) -> None:
        self.search = search
        # Each spelling of each header, those in installed trees included.
        self.paths: dict[str, None] = {}
        self.files: list[Directives] = [directives_of(definitions_in(search.options.others))]
        self._pending: list[str] = []
        self._visited: set[object] = set()
        self._files_guessed_from = 0
        # The folders of the files that have a computed include.
        self._includers: set[str | None] = set()
        self._is_installed = cache(lambda folder: installed.tree_of(os.path.realpath(folder)) is not None)
        for folder in search.options.include_dirs:
            search.disk.listing(folder)
        self._follow(directives_of(source), search.beside(None))
        self.add(search.pre_includes())

    def add(self, paths: Iterable[str | None]) -> None:
        """Adds headers, and all that they reach."""
        self._pending += filter(None, paths)
        while self._pending or self._files_guessed_from < len(self.files):
            while self._pending:
                self._visit(self._pending.pop())
            if self._files_guessed_from < len(self.files):
                self._files_guessed_from = len(self.files)
                self._pending += self._guessed()

    def add_read(self, paths: Iterable[str]) -> None:
        """Adds headers that a compile used. One that nothing names had its name pasted together, as sm_90.h may."""
        disk = self.search.disk
        for path in paths:
            is_named = disk.inode(path) in self._visited
            self.add([path])
            if not is_named and self._includers and not self._is_installed(folder := os.path.dirname(path) or "."):
                # Another target may paste together the name of one beside it.
                ending = os.path.splitext(path)[1]
                alike = [name for name in disk.listing(folder) or () if os.path.splitext(name)[1] == ending]
                others = (os.path.join(folder, name) for name in sorted(alike))
                self.add(each for each in others if disk.is_file(each) and looks_like_a_header(each))

    def _visit(self, path: str) -> None:
        disk, folder = self.search.disk, os.path.dirname(path) or "."
        self.paths[path] = None
        if (place := (disk.inode(path), disk.inode(folder))) in self._visited or self._is_installed(folder):
            return
        self._visited.update((place, disk.inode(path)))
        try:
            directives = directives_in(disk, path)
        except (OSError, ArgumentError):
            # The compiler may never reach it.
            return
        self._follow(directives, self.search.beside(path))

    def _follow(self, directives: Directives, folder: str | None) -> None:
        self.files.append(directives)
        if folder:
            self.search.disk.listing(folder)
        if directives.computed:
            self._includers.add(folder)
        texts = (*directives.conditions, *(macro.body for macro in directives.macros))
        probed = [include_of(name) for text in texts if "include" in text.lower() for name in HEADER_NAME.findall(text)]
        found = [self.search.find(name, folder if quoted else None) for name, quoted in (*directives.includes, *probed)]
        found += [path for name in directives.next_names for _, path in self.search.matches(name)]
        self._pending += [path for path in found if path and path not in self.paths]

    def _guessed(self) -> Iterator[str]:
        if not self._includers:
            return
        names = {word for each in self.files for word in each.words if "." in word or "/" in word}
        # As in `#define STD(name) <cuda/std/name.h>` and `#include STD(cstdint)`.
        arguments = {word for each in self.files for text in each.computed for word in re.findall(r"[\w./+-]+", text)}
        patterns = {("", "")}
        for macro in (
            macro for each in self.files for macro in each.macros if macro.parameters and _may_be_a_name(macro.body)
        ):
            for before, word, after in _PATTERN.findall(macro.body):
                if (before or after) and word in re.findall(r"\w+", macro.parameters or ""):
                    patterns.add((before, after))
        names |= {before + word + after for before, after in patterns for word in arguments}
        for beside in {None, *self._includers}:
            for name in names:
                path = self.search.find_unlikely(name, beside)
                if path and path not in self.paths and looks_like_a_header(path):
                    yield path


def _may_be_a_name(text: str) -> bool:
    return ("/" in text or "." in text) and ";" not in text and "{" not in text
