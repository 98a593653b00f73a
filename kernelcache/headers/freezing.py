"""Finds every header that a source can reach, as NVRTC would, and copies them under names that have no path."""

import os
from collections.abc import Iterator
from functools import lru_cache

from kernelcache.errors import Uncacheable
from kernelcache.headers import installed, macros
from kernelcache.headers.installed import Tree
from kernelcache.headers.lexer import Reference, definitions_in, scan
from kernelcache.headers.source import MAX_SOURCE_BYTES, Options, read_source
from kernelcache.settings.folder import Folder

# The user's headers are handed to NVRTC under this prefix, which no real include has.
USER = "[user]/"
PRE_INCLUDE = "[pre-include]"


class Freezer:
    """Follows a source's includes, and collects the headers and installed trees that they reach."""

    def __init__(self, options: Options, folder: Folder | None) -> None:
        self.options = options
        self.folder = folder
        places = [_real_folder(path) for path in options.include_dirs if os.path.isdir(path)]
        # Each include folder, and the installed tree that it lies in.
        self.search = {place: installed.tree_of(place) for place in places}
        self.tree_names: dict[Tree, str] = {}
        self.reaches_a_tree = False
        # These three are as in a Program.
        self.include_path: tuple[tuple[str, str], ...] = ()
        self.headers: dict[str, bytes] = {}
        self.links: dict[str, tuple[str, str]] = {}
        # For each of the user's files, by its real path: its name in the program, and the folder it was seen in.
        self.seen: dict[str, tuple[str, str]] = {}
        self.hard_links: dict[tuple[int, int], str] = {}
        self.pending: list[tuple[str, str, str]] = []
        self.size = 0

    def run(self, source: bytes, beside: str | None) -> bytes:
        """Resolves every include that the source and the pre-includes can reach, and returns the source's copy.

        Raises Uncacheable, or OSError or ArgumentError if a header cannot be read.
        """
        source = self._rewrite(source, beside if self.options.search_beside else None, "the source")
        if self.options.pre_includes:
            lines = b"".join(b'#include "%s"\n' % os.fsencode(path) for path in self.options.pre_includes)
            self.headers[PRE_INCLUDE] = self._rewrite(lines, ".", "a pre-include")
        self._read_pending()
        # A tree that nothing includes cannot change the binary.
        if self.reaches_a_tree:
            self.include_path = tuple(self._within(tree, place) for place, tree in self.search.items() if tree)
            self._alias_what_trees_would_find()
            self._read_pending()
        texts = (source, definitions_in(self.options.others), *self.headers.values())
        if macros.pasted_in(texts) or macros.may_ask_through_a_macro(texts):
            raise Uncacheable("a macro may hide a __has_include or the clock")
        return source

    def _read_pending(self) -> None:
        while self.pending:
            name, path, place = self.pending.pop()
            text = read_source(path)
            self.size += len(text)
            if self.size > MAX_SOURCE_BYTES:
                raise Uncacheable(f"its headers come to more than {MAX_SOURCE_BYTES >> 20} MiB")
            self.headers[name] = self._rewrite(text, place if self.options.search_beside else None, path)

    def _rewrite(self, text: bytes, beside: str | None, label: str) -> bytes:
        """Gives each include the name under which the program holds its file."""
        references, unknowable = scan(text)
        if unknowable:
            raise Uncacheable(unknowable.replace("it", label, 1))
        return _with_names(text, {each: os.fsencode(self._resolve(each, beside)) for each in references})

    def _resolve(self, reference: Reference, beside: str | None) -> str:
        name = os.fsdecode(reference.name)
        if not name.isprintable() or ">" in name or name.startswith("[") or name == installed.NOT_IDENTIFIED:
            raise Uncacheable(f"the header name {name!r} cannot be kept")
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
            raise Uncacheable(f"{path} is reached through links from two folders")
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
                    raise Uncacheable(f"{os.path.join(place, name)} hides an installed header from only some others")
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


def _with_names(text: bytes, names: dict[Reference, bytes]) -> bytes:
    """Puts each new name in angle brackets in place of its reference. No line moves."""
    pieces, position = [], 0
    for (start, end, _, _), name in names.items():
        pieces += [text[position:start], b"<", name, b">", b"\\\n" * text.count(b"\n", start, end)]
        position = end
    return b"".join([*pieces, text[position:]])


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
