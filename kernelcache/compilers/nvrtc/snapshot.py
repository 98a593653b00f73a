"""Finds every header that a source can reach, as NVRTC would, and freezes them into a Program."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc import installed, pasting
from kernelcache.compilers.nvrtc.directives import definitions_in
from kernelcache.compilers.nvrtc.installed import Tree
from kernelcache.compilers.nvrtc.options import Options
from kernelcache.compilers.nvrtc.program import PRE_INCLUDE, USER, Program
from kernelcache.compilers.nvrtc.text import Reference, clean, scan, with_names
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.compilers.nvrtc import time_trace
else:
    time_trace = late("kernelcache.compilers.nvrtc.time_trace")

# The file of an entry that lists the installed headers that its compile read.
INSTALLED_READ = "installed headers read"
# Of one source and its user's headers together. The largest header libraries have a tenth of this.
MAX_SOURCE_BYTES = 256 << 20


class Unknowable(KernelCacheError):
    """Raised when a key cannot cover all that can change the binary. The message says why."""


class NeedsTheCompiler(Unknowable):
    """Raised when a source cannot be frozen, though NVRTC may be able to tell which headers it reads."""


class Snapshot(NamedTuple):
    """A Program, and where its files are on this machine."""

    program: Program
    # Where each of the program's trees is.
    roots: dict[str, str]
    # Where each of the user's headers was read from, by its name in the program.
    paths: Mapping[str, str] = {}
    # Whether any include folder is not in an installed tree.
    has_user_folders: bool = False

    def compile(self, nvrtc: Nvrtc, target: str) -> Built:
        """Compiles the program. Raises Unknowable if installed headers have changed since they were hashed."""
        if not self.roots:
            return self.program.compile(nvrtc, target, self.roots)
        built, read = time_trace.compile_and_list(
            nvrtc, target, lambda chosen, more: self.program.compile(chosen, target, self.roots, more)
        )
        for name, root in self.roots.items():
            if not installed.still_has(root, self.program.trees[name]):
                raise Unknowable(f"the headers in {root} changed while this process was running")
        if read is None:
            return built
        # Every file is opened by an absolute path. Any other name is that of a header in memory, or is from #line.
        made_up = time_trace.names_in_line_directives((self.program.source, *self.program.headers.values()))
        names = sorted({self._in_tree(path) for path in read if os.path.isabs(path) and path not in made_up})
        return built._replace(files={INSTALLED_READ: os.fsencode("\n".join(names))})

    def _in_tree(self, path: str) -> str:
        """Returns the name of a header's tree, a slash, and its path in that."""
        folder, file = os.path.split(path)
        # After a link, ".." leads elsewhere than the path's text says.
        normal = os.path.join(os.path.realpath(folder), file) if "/../" in path else os.path.normpath(path)
        for name, root in self.roots.items():
            if normal.startswith(f"{root}/"):
                return name + normal.removeprefix(root)
        raise NeedsTheCompiler(f"an installed header includes {path} by way of a macro")


def snapshot(
    source: bytes, beside: str | None, options: Options, name_expressions: tuple[str, ...], folder: Folder | None
) -> Snapshot:
    """Freezes a source and the headers that it can reach. Raises NeedsTheCompiler or Unknowable.

    `beside` is where the source's own quoted includes are looked for first.
    """
    if reason := options.unknowable or _why_options_are_unknowable(options):
        raise Unknowable(reason)
    try:
        return _Resolver(options, folder).run(source, beside, name_expressions)
    except (Unknowable, OSError, ArgumentError) as error:
        # The compiler may never reach the file that is in the way.
        raise NeedsTheCompiler(str(error)) from None


def read_source(path: str) -> bytes:
    """Reads a source file and normalizes it with `clean`. Raises ArgumentError if it is too large."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe or a device has no size, and may have no end.
        if size > MAX_SOURCE_BYTES or len(data := file.read(-1 if size else MAX_SOURCE_BYTES + 1)) > MAX_SOURCE_BYTES:
            raise ArgumentError(f"{path} is larger than the {MAX_SOURCE_BYTES >> 20} MiB that a source may have")
    return clean(data, path)


def _why_options_are_unknowable(options: Options) -> str:
    found = scan(os.fsencode("\n".join(options.others)))
    return "an option has an include in it" if found.references else found.unknowable.replace("it ", "an option ", 1)


class _Resolver:
    """Follows a source's includes, and collects the headers and installed trees that they reach."""

    def __init__(self, options: Options, folder: Folder | None) -> None:
        self.options = options
        self.folder = folder
        places = [_real_folder(path) for path in options.include_dirs if os.path.isdir(path)]
        self.search = {place: installed.tree_of(place) for place in places}
        self.tree_names: dict[Tree, str] = {}
        self.reaches_a_tree = False
        self.headers: dict[str, bytes] = {}
        self.links: dict[str, tuple[str, str]] = {}
        # For each of the user's files, by its real path: its name in the program, and the folder it was seen in.
        self.seen: dict[str, tuple[str, str]] = {}
        self.hard_links: dict[tuple[int, int], str] = {}
        self.pending: list[tuple[str, str, str]] = []
        self.size = 0

    def run(self, source: bytes, beside: str | None, name_expressions: tuple[str, ...]) -> Snapshot:
        """Resolves every include that the source and the pre-includes can reach, and returns the snapshot."""
        source = self._rewrite(source, beside if self.options.search_beside else None, "the source")
        if self.options.pre_includes:
            lines = b"".join(b'#include "%s"\n' % os.fsencode(path) for path in self.options.pre_includes)
            self.headers[PRE_INCLUDE] = self._rewrite(lines, ".", "a pre-include")
        self._read_pending()
        search: tuple[tuple[str, str], ...] = ()
        # A tree that nothing includes cannot change the binary.
        if self.reaches_a_tree:
            search = tuple(self._within(tree, place) for place, tree in self.search.items() if tree)
            self._alias_what_trees_would_find()
            self._read_pending()
        texts = (source, definitions_in(self.options.others), *self.headers.values())
        if pasting.pasted_in(texts) or pasting.may_ask_through_a_macro(texts):
            raise Unknowable("a macro may hide a __has_include or the clock")
        trees = {name: installed.presumed_identity(tree, self.folder) for tree, name in self.tree_names.items()}
        program = Program(source, self.headers, self.links, search, trees, tuple(self.options.others), name_expressions)
        roots = {name: tree.root for tree, name in self.tree_names.items()}
        paths = {name: real for real, (name, _) in self.seen.items()}
        return Snapshot(program, roots, paths, has_user_folders=not all(self.search.values()))

    def _read_pending(self) -> None:
        while self.pending:
            name, path, place = self.pending.pop()
            text = read_source(path)
            self.size += len(text)
            if self.size > MAX_SOURCE_BYTES:
                raise Unknowable(f"its headers come to more than {MAX_SOURCE_BYTES >> 20} MiB")
            self.headers[name] = self._rewrite(text, place if self.options.search_beside else None, path)

    def _rewrite(self, text: bytes, beside: str | None, label: str) -> bytes:
        """Gives each include the name under which the program holds its file."""
        references, unknowable = scan(text)
        if unknowable:
            raise Unknowable(unknowable.replace("it", label, 1))
        return with_names(text, {each: os.fsencode(self._resolve(each, beside)) for each in references})

    def _resolve(self, reference: Reference, beside: str | None) -> str:
        name = os.fsdecode(reference.name)
        if not name.isprintable() or ">" in name or name.startswith("[") or name == installed.NOT_IDENTIFIED:
            raise Unknowable(f"the header name {name!r} cannot be kept")
        plain = not os.path.isabs(name) and ".." not in name.split("/")
        for place in (*([beside] if reference.quoted and beside is not None else ()), *self.search, "/"):
            if (place != "/" or os.path.isabs(name)) and os.path.isfile(path := os.path.join(place, name)):
                if plain and place != beside and self.search.get(place):
                    self.reaches_a_tree = True
                    return name
                return self._found(name, path)
        # It is either in a branch that is not taken or an error. Should it appear, the key changes.
        return name if plain else f"[missing]/{_relative(name)}"

    def _found(self, name: str, path: str) -> str:
        real, place = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
        if tree := installed.tree_of(place):
            self.reaches_a_tree = True
            link = self._within(tree, os.path.join(place, os.path.basename(path)))
            self.links[linked := "[{}]/{}".format(*link)] = link
            return linked
        if (status := os.stat(real)).st_nlink > 1 and b"once" in read_source(real):
            # `#pragma once` takes hard links for one file.
            real = self.hard_links.setdefault((status.st_dev, status.st_ino), real)
        if real not in self.seen:
            ours = USER + _relative(name)
            while ours in self.headers:
                ours += "'"
            self.headers[ours] = b""
            self.seen[real] = ours, place
            self.pending.append((ours, path, place))
        ours, first_place = self.seen[real]
        if place != first_place and any(each.quoted for each in scan(read_source(path)).references):
            raise Unknowable(f"{path} is reached through links from two folders")
        return ours

    def _alias_what_trees_would_find(self) -> None:
        """Adds an alias for each of the user's headers that an installed one may include, such as a stdint.h."""
        if all(self.search.values()):
            return
        wanted = [installed.wants(tree, self.folder) for tree in self.tree_names]
        searched = frozenset[str]().union(*[each.searched for each in wanted])
        for name in sorted(self._user_files_among(searched)):
            place = next(place for place in self.search if os.path.isfile(os.path.join(place, name)))
            if self.search[place] is None:
                if any(name in each.relative for each in wanted):
                    raise Unknowable(f"{os.path.join(place, name)} hides an installed header from only some others")
                self.headers[name] = b"#include <%s>\n" % os.fsencode(self._found(name, os.path.join(place, name)))

    def _user_files_among(self, names: frozenset[str]) -> Iterator[str]:
        by_start = _by_first_component(names)
        for place, tree in self.search.items():
            for start in () if tree else (*os.listdir(place), ".", ".."):
                yield from (name for name in by_start.get(start, ()) if os.path.isfile(os.path.join(place, name)))

    def _within(self, tree: Tree, path: str) -> tuple[str, str]:
        if tree not in self.tree_names:
            self.tree_names[tree] = tree.kind + "'" * sum(other.kind == tree.kind for other in self.tree_names)
        return self.tree_names[tree], path[len(tree.root) + 1 :]


def _real_folder(path: str) -> str:
    """Resolves a folder's links.

    The result is memoized for installed trees, which do not move: resolving costs more than all the rest of a warm
    lookup.
    """
    if os.path.isabs(path) and installed.tree_of(known := _resolved_once(path)):
        return str(known)
    return os.path.realpath(path)


_resolved_once = lru_cache(maxsize=256)(os.path.realpath)


@lru_cache(maxsize=8)
def _by_first_component(names: frozenset[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in names:
        grouped.setdefault(name.partition("/")[0], []).append(name)
    return grouped


def _relative(name: str) -> str:
    """Returns the part of a header's name that does not depend on where the project is."""
    return os.path.basename(name) if os.path.isabs(name) else os.path.normpath(name).rpartition("../")[2]
