"""After a compile, works out its manifest: how each file of the depfile was found, and where else the compiler looked.

A depfile names only what was found. The rest comes from following the directives of those files through the folders.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import product

from kernelcache.errors import Uncacheable
from kernelcache.headers.computed_names import computed_names
from kernelcache.headers.disk import Disk, Inode
from kernelcache.headers.lexer import (
    CLOCKS,
    UNCLEAR_RAW_STRING,
    Directives,
    Include,
    code_of,
    gnu_text,
    includes_anywhere,
    joining_ends_a_raw_string,
)
from kernelcache.headers.probes import find_probes
from kernelcache.integrations.launcher.manifest import ABSENT, Manifest, content_at, kind_at
from kernelcache.integrations.launcher.places import SOURCE, Places

# Links can give one file any number of names.
_MAX_NAME_LENGTH = 2048
# The code that nvcc generates includes these, in a last pass that its depfile does not cover.
_IN_NVCCS_OWN_CODE = ("crt/host_runtime.h", "fatbinary_section.h")
_ASSEMBLER_INCLUDE = re.compile(r'\.incbin\b|\.include(?:\s|\\t)*\\?"')


def read_repeatable(content: bytes, label: str) -> Directives:
    """Reads a file's directives. Raises Uncacheable if it has a clock, #import, or assembly that reads a file."""
    file = Directives(gnu_text(content))
    if joining_ends_a_raw_string(content, file.text):
        raise Uncacheable(f"{label} uses {UNCLEAR_RAW_STRING}")
    for hazard in file.hazards:
        # #import skips the copies of any header.
        if hazard in (*CLOCKS, "#import", UNCLEAR_RAW_STRING):
            raise Uncacheable(f"{label} uses {hazard}")
    if b".inc" in file.text and _ASSEMBLER_INCLUDE.search(code_of(file.text)):
        raise Uncacheable(f"{label} has the assembler read a file")
    return file


class Survey:
    """Makes the manifest of one compile. Raises Uncacheable if that cannot be complete."""

    def __init__(self, places: Places, listed: list[str], macros: Directives, *, is_nvcc: bool) -> None:
        """`listed` are the depfile's paths, and `macros` the command's -D options as directives."""
        self._places, self._listed, self._macros, self._is_nvcc = places, listed, macros, is_nvcc
        self._kind = cache(lambda name: kind_at(places.path(name)))
        self._disk = Disk()
        self._file = cache(lambda name: self._disk.inode(places.path(name)))
        self._absent_folder = cache(self._find_absent_folder)
        self._files: dict[Inode, Directives] = {}
        # The files that may have #pragma once, by their size and their text.
        self._read_once: dict[int, dict[bytes, Directives]] = {}
        self._read: dict[str, Inode] = {}
        self._sought: set[str] = set()
        self._pending: list[str] = []
        self._searched: set[tuple[Include, str | None]] = set()
        # The folders of the files that include by way of a macro.
        self._computing: set[str] = set()

    def manifest(self) -> Manifest:
        """Follows the includes from the source, and then accounts for each file that they did not reach."""
        places = self._places
        files = {path: self._load(path) for path in self._listed}
        for name in (places.source, *places.forced):
            self._add(name)
        for text in places.forced_names:
            self._search(Include(text, quoted=True), "[.]")
        for text in _IN_NVCCS_OWN_CODE if self._is_nvcc else ():
            self._take_as_read(Include(text, quoted=True), None)
        self._follow()
        reached = set(self._read.values())
        for path, file in files.items():
            if file not in reached:
                self._add_unexplained(path, file)
        self._follow()
        if self._computing:
            self._search_for_computed_names()
            self._search_as_if_computed()
        tested = self._tested()
        if not self._is_nvcc:
            self._rule_out_precompiled_headers()
        own = {file for name, file in self._read.items() if not places.is_system_header(name)}
        listed = self._names_for_depfile(files)
        system = [name for name, file in zip(listed, files.values()) if file not in own]
        sought = (self._sought | tested) - self._read.keys()
        return Manifest(sorted(self._read), sorted(sought), listed, system, sorted(tested & sought))

    def files(self) -> dict[str, Directives]:
        """Returns each file of the manifest that was read, by its name."""
        return {name: self._files[file] for name, file in self._read.items()}

    def _take_as_read(self, included: Include, beside: str | None) -> None:
        """Adds each file of this name, and those that it includes in quotes, whether or not the depfile has them."""
        for name in self._candidates(included, beside):
            if self._kind(name) == "file" and self._file(name) not in self._files:
                names, _ = includes_anywhere(self._files[self._load(self._places.path(name))].text)
                for each in names:
                    if each.quoted:
                        self._take_as_read(each, posixpath.dirname(name))
        self._search(included, beside)

    def _load(self, path: str) -> Inode:
        content, file = content_at(path), self._disk.inode(path)
        if content is None or file is None:
            raise Uncacheable(f"the compiler names {path}, which is not a plain file")
        self._files[file] = read = read_repeatable(content, path)
        if b"once" in read.text:
            self._read_once.setdefault(len(content), {})[read.text] = read
        return file

    def _add(self, name: str) -> None:
        if name in self._read:
            return
        if len(name) > _MAX_NAME_LENGTH or (file := self._file(name)) is None or file not in self._files:
            raise Uncacheable(f"it is not known whether the compiler read {self._places.path(name)[:200]}")
        self._read[name] = file
        self._pending.append(name)

    def _follow(self) -> None:
        while self._pending:
            name = self._pending.pop()
            names, is_computing = includes_anywhere(self._files[self._read[name]].text)
            beside = posixpath.dirname(name)
            if is_computing:
                self._computing.add(beside)
            for included in names:
                self._search(included, beside)

    def _search(self, included: Include, beside: str | None) -> None:
        """Notes each place where a name is looked for, up to the last at which a file was read, as by #include_next."""
        if (question := (included, beside if included.quoted else None)) in self._searched:
            return
        self._searched.add(question)
        passed: list[str] = []
        for name in self._candidates(*question):
            if absent := self._absent_folder(name.rpartition("/")[0]):
                passed.append(absent)
            elif self._was_read(name):
                self._add(self._shortest(name))
                self._sought.update(passed)
                passed = []
            else:
                passed.append(name)

    def _candidates(self, included: Include, beside: str | None) -> list[str]:
        if included.name.startswith("/"):
            return [included.name]
        search = self._places.search
        folders = [*filter(None, [beside]), *search] if included.quoted else search[self._places.quoted_only :]
        return [f"{folder.rstrip('/')}/{included.name}" for folder in folders]

    def _was_read(self, name: str) -> bool:
        if (file := self._file(name)) is None:
            return False
        if file not in self._files and (twins := self._read_once.get(os.path.getsize(self._places.path(name)))):
            # Under #pragma once, gcc skips a copy of a file that it has read, of any name, and does not list it.
            text = gnu_text(content_at(self._places.path(name)) or b"")
            if text in twins:
                self._files[file] = twins[text]
        return file in self._files

    def _seek(self, name: str) -> None:
        self._sought.add(self._standing_for(name))

    def _standing_for(self, name: str) -> str:
        return self._absent_folder(name.rpartition("/")[0]) or name

    def _find_absent_folder(self, folder: str) -> str:
        """Returns the first part of a folder's name that is not there, or "". That part stands for all its files."""
        parent = folder.rpartition("/")[0]
        if "/" not in folder:
            return ""
        return self._absent_folder(parent) or (folder if self._kind(folder) == ABSENT else "")

    def _shortest(self, name: str) -> str:
        """Takes out each "..", unless it follows a link. Headers that include each other could add them without end."""
        if "/." not in name:
            return name
        folder, _, rest = name.partition("/")
        short = f"{folder}/{posixpath.normpath(rest)}"
        return short if self._file(short) == self._file(name) else name

    def _add_unexplained(self, path: str, file: Inode) -> None:
        """Accounts for a file that a macro named, or that the compiler includes by itself."""
        names = [name for name in self._places.names_of(path) if self._file(name) == file]
        if not names and not os.path.isabs(path):
            raise Uncacheable(f"it is not known how the compiler found {path}")
        for name in names or [path]:
            self._add(self._shortest(name))
            self._search(Include(name.partition("/")[2], quoted=True), None)

    def _search_for_computed_names(self) -> None:
        """A macro may have named a file that was read by another name, which the depfile would then lack."""
        folders = (self._places.path(folder) or "." for folder in (*self._computing, *self._places.search))
        names = computed_names([*self._files.values(), self._macros], folders)
        for beside, text in product(list(self._computing), names):
            self._search(Include(text, quoted=True), beside)
        self._follow()

    def _search_as_if_computed(self) -> None:
        """A macro may have named any file that was read, by its path from any folder that is searched."""
        count = 0
        # Each round can find more names, and more files with such macros.
        while count != (count := len(self._read)):
            paths = {name.partition("/")[2] for name in self._read if not name.startswith("/")}
            by_start = defaultdict(list)
            for path in paths:
                by_start[path.partition("/")[0]].append(path)
            for beside, (start, below) in product(self._computing, by_start.items()):
                for path in below if self._kind(f"{beside}/{start}") else [start]:
                    self._seek(f"{beside}/{path}")
            for path in paths:
                self._search(Include(path, quoted=True), None)
            self._follow()

    def _tested(self) -> set[str]:
        """Lists every place where __has_include may look. A quoted name is tried beside each file that may test it."""
        files = dict(enumerate([*self._files.values(), self._macros]))
        names = {each.header for each in find_probes(files, follows_names=True).asked}
        folders = {posixpath.dirname(name) for name in self._read}
        searched = [name for tested in names for name in self._candidates(tested, None)]
        beside = [self._candidates(tested, folder)[0] for tested in names if tested.quoted for folder in folders]
        return set(map(self._standing_for, searched + beside))

    def _rule_out_precompiled_headers(self) -> None:
        """One takes the place of a header that the source or the command includes, and the depfile names neither."""
        places = self._places
        included, _ = includes_anywhere(self._files[self._read[places.source]].text)
        chains = [self._candidates(each, SOURCE) for each in included] + [[name] for name in places.forced]
        chains += [self._candidates(Include(text, quoted=True), "[.]") for text in places.forced_names]
        for chain in chains:
            for name in _up_to(chain, lambda name: self._kind(name) == "file"):
                for precompiled in (f"{name}.gch", f"{name}.pch"):
                    if self._kind(precompiled) != ABSENT:
                        raise Uncacheable(f"it may use the precompiled header {places.path(precompiled)}")
                    self._seek(precompiled)

    def _names_for_depfile(self, files: dict[str, Inode]) -> list[str]:
        known = {file: name for name, file in self._read.items()}
        by_path = {self._places.path(name): name for name in self._read}
        names = []
        for path, file in files.items():
            # The one that keeps the compiler's spelling, if another node is sure to have the file there.
            spellings = [by_path[path]] if path in by_path else self._places.names_of(path)
            sure = (name for name in spellings if self._read.get(self._shortest(name)) == file)
            names.append(next(sure, known[file]))
        return names


def _up_to(names: Iterable[str], is_last: Callable[[str], bool]) -> Iterator[str]:
    for name in names:
        yield name
        if is_last(name):
            return
