"""Lookups: the searches for headers that one compile made, with no path in them.

Another machine repeats them on its own files. If each finds the same content, the preprocessor takes the same
branches there, and so makes the same searches and no others.
"""

import os
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import msgpack

from kernelcache.entries.key import digest
from kernelcache.errors import Uncacheable
from kernelcache.headers import file_macros, installed
from kernelcache.headers.disk import Disk, Inode
from kernelcache.headers.source import Options
from kernelcache.settings.folder import Folder
from kernelcache.support.units import encodable

_HEADER_ENDINGS = re.compile(r"\.(?:h|hh|hpp|hxx|h\+\+|cuh|cu|inl|inc|ipp|tpp|tcc|def|c|cc|cpp|cxx)$", re.IGNORECASE)
_HAS_DIRECTIVE = re.compile(rb"^\s*#\s*(?:include|define|ifn?def|pragma)\b", re.MULTILINE)
# Of the files and folders in a folder that is hashed whole.
_MAX_LISTED = 50_000


class Kind(IntEnum):
    """What a lookup does. The numbers are stored."""

    # Finds a header, and hashes it.
    INCLUDE = 0
    # The same, for a name that a computed include may have made.
    GUESS = 1
    # Notes whether a header is there.
    PROBE = 2
    # Notes which of the guessed names are beside a file, where a quoted include would find them first.
    BESIDE = 3
    # Finds and hashes a name in every include folder, for #include_next.
    EVERY = 4
    # Hashes all the headers in the folder of a file, or with no file, in every include folder.
    FOLDER = 5
    # Notes the path of a file, unless it is an installed one.
    PATH = 6


class Lookup(NamedTuple):
    """One search."""

    kind: Kind
    # The number of the file beside which it looks first. The source is 0, and headers follow as they are found.
    beside: int | None
    name: str = ""


def encode(lookups: list[Lookup]) -> bytes:
    """Packs lookups, with each name once."""
    names = {name: number for number, name in enumerate(dict.fromkeys(each.name for each in lookups))}
    steps = [(int(kind), beside, names[name]) for kind, beside, name in lookups]
    return bytes(msgpack.packb([list(map(os.fsencode, names)), steps]))


def decode(data: bytes) -> list[Lookup]:
    """Undoes `encode`. Malformed data raises LookupError, TypeError or ValueError."""
    encoded, steps = msgpack.unpackb(data)
    names, kinds = list(map(os.fsdecode, encoded)), dict(enumerate(Kind))
    return [Lookup(kinds[kind], beside, names[name]) for kind, beside, name in steps]


class Search:
    """Finds headers on a disk as NVRTC does."""

    def __init__(self, disk: Disk, options: Options, source_path: str | None) -> None:
        self.disk = disk
        self.options = options
        self.source_path = source_path
        self.source_folder = None if source_path is None else os.path.dirname(source_path) or "."
        self._found: dict[tuple[str | None, str], str | None] = {}

    def find(self, name: str, beside: str | None) -> str | None:
        """Returns the path that an include leads to. `beside` is the includer's folder, for a name in quotes."""
        if (beside, name) not in self._found:
            if beside is None:
                self._found[beside, name] = next((path for _, path in self.matches(name)), None)
            else:
                path = os.path.join(beside, name)
                self._found[beside, name] = path if self.disk.is_file(path) else self.find(name, None)
        return self._found[beside, name]

    def matches(self, name: str) -> Iterator[tuple[int, str]]:
        """Yields the number of each include folder that has a name, and the path."""
        for number, folder in enumerate(["/"] if os.path.isabs(name) else self.options.include_dirs):
            if self.disk.is_file(path := os.path.join(folder, name)):
                yield number, path

    def find_unlikely(self, name: str, beside: str | None) -> str | None:
        """Does what `find` does, more quickly for a name that leads nowhere."""
        return self.find(name, beside) if self.may_find(name, beside) else None

    def candidates(self, name: str, beside: str | None) -> list[str]:
        """Lists each path at which a name may be looked for."""
        folders = ["/"] if os.path.isabs(name) else filter(None, (beside, *self.options.include_dirs))
        return [os.path.join(folder, name) for folder in folders]

    def may_find(self, name: str, beside: str | None) -> bool:
        """Rules out most names that `find` would not find, with no call to the system."""
        folders = self.options.include_dirs if beside is None else (beside, *self.options.include_dirs)
        return os.path.isabs(name) or any(self.disk.may_hold(folder, name) for folder in folders)

    def beside(self, path: str | None) -> str | None:
        """Returns the folder in which a file's quoted includes look first. None stands for the source."""
        if not self.options.search_beside:
            return None
        return self.source_folder if path is None else os.path.dirname(path) or "."

    def pre_includes(self) -> list[str | None]:
        """Returns the path of each pre-include."""
        return [self.find(name, ".") for name in self.options.pre_includes]


class Replay:
    """Makes lookups, and sums up what they find."""

    def __init__(self, search: Search, cache_folder: Folder | None) -> None:
        self.search = search
        self.lookups: list[Lookup] = []
        # By number. A file that is reached from two folders is here twice, as its own includes may differ.
        self.paths: list[str | None] = [None]
        # Those that were only seen to be there.
        self.seen: list[str] = []
        self._cache_folder = cache_folder
        self._numbers: dict[tuple[Inode | None, Inode | None], int] = {}
        self._numbers_by_path: dict[str, int] = {}
        self._first_numbers: dict[Inode | None, int] = {}
        self._guessed: list[str] = []
        self._details: dict[str, str] = {}
        self._probes: dict[str, None] = {}
        self._outcomes: list[object] = []
        # Of each include: whether the header was beside the includer, which #include_next depends on.
        self._were_beside: list[bool] = []
        for name, path in zip(search.options.pre_includes, search.pre_includes()):
            self._outcomes.append(self._add(path, name))

    def folder_of(self, number: int | None) -> str | None:
        """Returns the folder in which a lookup beside this file looks first."""
        return None if number is None else self.search.beside(self.paths[number])

    def make(self, lookup: Lookup) -> None:
        """Makes one lookup. Raises OSError or Uncacheable if a header cannot be read."""
        kind, beside, name = lookup
        folder = self.folder_of(beside)
        outcome: object
        if kind in (Kind.INCLUDE, Kind.GUESS):
            path = self.search.find(name, folder)
            outcome = self._add(path, name)
            self._were_beside.append(folder is not None and path == os.path.join(folder, name))
            if kind == Kind.GUESS:
                self._guessed.append(name)
        elif kind == Kind.PROBE:
            path = self.search.find(name, folder)
            outcome = path is not None
            self._probes[f"{name}: {'found' if path else 'missing'}"] = None
            self.seen += [path] if path else []
        elif kind == Kind.BESIDE:
            outcome = list(self._guesses_in(folder)) if folder else []
        elif kind == Kind.EVERY:
            outcome = [(place, self._add(path, name)) for place, path in self.search.matches(name)]
        elif kind == Kind.PATH:
            outcome = self._note_path(self.paths[beside] if beside else self.search.source_path)
        elif beside is None:
            outcome = [self._add_folder(each) for each in self.search.options.include_dirs]
            outcome = [each for each in outcome if each]
        else:
            outcome = self._add_folder(folder) if folder else None
        self.lookups.append(lookup)
        self._outcomes.append(outcome)

    def details(self) -> dict[str, str]:
        """Returns all that was found as named parts, so that `why` can name a header."""
        uses_next = any(each.kind == Kind.EVERY for each in self.lookups)
        outcomes = msgpack.packb([self._outcomes, self._were_beside if uses_next else []])
        details = self._details | {"header lookups": digest(outcomes)}
        if self._probes:
            details["__has_include"] = encodable("\n".join(self._probes))
        return details

    def _add(self, path: str | None, name: str) -> int | None:
        """Hashes a header, and returns its number."""
        if path is None:
            return None
        if path not in self._numbers_by_path:
            disk = self.search.disk
            inode = disk.inode(path)
            number = self._numbers.setdefault((inode, disk.inode(os.path.dirname(path) or ".")), len(self.paths))
            self._numbers_by_path[path] = number
            if number == len(self.paths):
                self.paths.append(path)
                first = self._first_numbers.setdefault(inode, number)
                self._outcomes.append(first)
                self._describe(f"header {os.path.basename(name) if os.path.isabs(name) else name}", disk.digest(path))
            else:
                self.seen.append(path)
        return self._numbers_by_path[path]

    def _note_path(self, path: str | None) -> bytes:
        if path is None or file_macros.owner_of(os.path.dirname(path)) != file_macros.Owner.USER:
            return b""
        self._describe(f"path of {os.path.basename(path)}", encodable(path))
        return os.fsencode(path)

    def _describe(self, label: str, text: str) -> None:
        label = encodable(label)
        while label in self._details or label == "header lookups":
            label += "'"
        self._details[label] = text

    def _guesses_in(self, folder: str) -> Iterator[tuple[int, int | None]]:
        disk = self.search.disk
        for number, name in enumerate(self._guessed):
            if disk.may_hold(folder, name) and disk.is_file(path := os.path.join(folder, name)):
                self.seen.append(path)
                yield number, self._numbers.get((disk.inode(path), disk.inode(os.path.dirname(path))))

    def _add_folder(self, folder: str) -> object:
        real = os.path.realpath(folder)
        if tree := installed.tree_of(real):
            if not os.path.isdir(real):
                return None
            self._describe(f"installed headers {tree.kind}", installed.identity(tree, self._cache_folder))
            return os.fsencode(f"{tree.kind}{real.removeprefix(tree.root)}")
        names = sorted(_headers_under(self.search.disk, folder))
        return [(os.fsencode(name), self._add(os.path.join(folder, name), name)) for name in names]


def looks_like_a_header(path: str) -> bool:
    """Whether a file has a header's ending, or has no ending and has directives, as the C++ library's do."""
    if "." in os.path.basename(path):
        return bool(_HEADER_ENDINGS.search(path))
    try:
        with open(path, "rb") as file:
            start = file.read(1 << 16)
    except OSError:
        return False
    return b"\0" not in start and bool(_HAS_DIRECTIVE.search(start))


def _headers_under(disk: Disk, root: str) -> Iterator[str]:
    pending, count = [("", [disk.inode(root)])], 0
    while pending:
        prefix, above = pending.pop()
        listing = disk.listing(os.path.join(root, prefix[:-1]) if prefix else root)
        if listing is None or (count := count + len(listing)) > _MAX_LISTED:
            raise Uncacheable(f"this NVRTC does not list the headers that it reads, and {root} cannot be hashed whole")
        for name in (prefix + each for each in listing if not each.startswith(".")):
            path = os.path.join(root, name)
            # `disk` is not asked about other files, or a log that grows would count as a change during the compile.
            if os.path.isfile(path) and looks_like_a_header(path):
                yield name
            elif os.path.isdir(path) and disk.inode(path) not in above:
                pending.append((f"{name}/", [*above, disk.inode(path)]))
