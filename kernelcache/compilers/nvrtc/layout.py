"""The recipe of a source that is compiled from its real files: those files, and how they lie to each other."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from kernelcache.compilers.nvrtc import packs
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.entries.entry import Entry, Recipe
from kernelcache.headers import installed
from kernelcache.headers.disk import Inode
from kernelcache.headers.lookups import Search
from kernelcache.headers.source import Source

RECIPE_KIND = "cuda files"
RECIPE_VERSION = 1

# An installed tree's kind and a path in it, or "" and a path in the recipe's own folder.
Place = tuple[str, str]


def make_recipe(source: Source, search: Search, paths: Iterable[str]) -> tuple[Recipe, list[Entry]]:
    """Returns a recipe with the headers at these paths, but for installed ones, and the packs that it needs."""
    survey = _Survey(search)
    include_dirs = [survey.folder(each) for each in source.options.include_dirs if search.disk.is_folder(each)]
    source_folder = None if source.folder is None else survey.folder(source.folder)
    pre_includes = [survey.file(path) for path in search.pre_includes() if path]
    for path in sorted(paths):
        survey.file(path)
    root = os.path.commonpath(survey.folders or ["/"])

    def place(path: str) -> Place:
        tree = installed.tree_of(path if os.path.isdir(path) else os.path.dirname(path))
        return (tree.kind, os.path.relpath(path, tree.root)) if tree else ("", os.path.relpath(path, root))

    names = {os.path.relpath(path, root): path for path in survey.texts}
    packed = packs.pack({name: survey.texts[path] for name, path in names.items()}, names)
    data = {
        "source": source.text,
        "options": source.options.others,
        "name_expressions": source.name_expressions,
        "source_folder": source_folder and place(source_folder),
        "search": list(map(place, include_dirs)),
        "pre_includes": list(map(place, pre_includes)),
        "folders": sorted(os.path.relpath(folder, root) for folder in survey.folders),
        "links": {os.path.relpath(link, root): place(real) for link, real in survey.links.items()},
    }
    return Recipe(RECIPE_KIND, RECIPE_VERSION, data | packed.fields), packed.packs


def trees_needed(data: Mapping[str, Any]) -> set[str]:
    """Returns the kinds of installed tree that a recipe names."""
    places = (*data["search"], *data["pre_includes"], *data["links"].values(), data["source_folder"] or ("", ""))
    return {kind for kind, _ in places if kind}


def lay_out(data: Mapping[str, Any], headers: Mapping[str, bytes], root: str, trees: Mapping[str, str]) -> Source:
    """Writes a recipe's files into an empty folder. `trees` says where each kind of installed tree is.

    Raises OSError, or for malformed data LookupError, TypeError or ValueError.
    """

    def path_of(kind: str, path: str) -> str:
        if os.path.isabs(path) or ".." in path.split("/"):
            raise ValueError(f"the path {path} leads out of its folder")
        # A tree that is not installed here is like an include folder that is not there.
        return os.path.normpath(os.path.join(trees.get(kind, f"{root}/.no-{kind}") if kind else root, path))

    options = parse_options(data["options"])
    if options.unknowable or options.others != list(data["options"]):
        raise ValueError("its options name files")
    # The links come last, so that nothing is written through one.
    for folder in (*data["folders"], *map(os.path.dirname, (*headers, *data["links"]))):
        os.makedirs(path_of("", folder), exist_ok=True)
    for name, text in headers.items():
        with open(path_of("", name), "xb") as file:
            file.write(text)
    for name, place in data["links"].items():
        os.symlink(path_of(*place), path_of("", name))
    options.include_dirs.extend(path_of(*place) for place in data["search"])
    options.pre_includes.extend(path_of(*place) for place in data["pre_includes"])
    path = data["source_folder"] and os.path.join(path_of(*data["source_folder"]), "kernel.cu")
    return Source(bytes(data["source"]), path, options, tuple(map(str, data["name_expressions"])))


class _Survey:
    """Collects the files, folders and links that paths go through, outside installed trees."""

    def __init__(self, search: Search) -> None:
        self.texts: dict[str, bytes] = {}
        self.folders: set[str] = set()
        self.links: dict[str, str] = {}
        self._disk = search.disk
        self._real_folders: dict[str, str] = {}
        self._first_paths: dict[Inode | None, str] = {}
        # How these are reached does not matter, as a rebuild is given their real places.
        self._starts = {os.path.join(each, "") for each in (*search.options.include_dirs, search.source_folder or "/")}

    def folder(self, path: str) -> str:
        """Notes a folder and the way to it, and returns its real path."""
        if path not in self._real_folders:
            real = self._real_folders[path] = os.path.realpath(path)
            if not installed.tree_of(real):
                self.folders.add(real)
            above, name = os.path.split(path)
            start = os.path.join(path, "")
            if above != path and any(start.startswith(each) and start != each for each in self._starts - {"/"}):
                self._note_link(os.path.join(self.folder(above or "."), name), real)
        return self._real_folders[path]

    def file(self, path: str) -> str:
        """Notes a header and the way to it, and returns its path in its real folder."""
        folder, name = os.path.split(path)
        located = os.path.join(self.folder(folder or "."), name)
        if not installed.tree_of(os.path.dirname(located)):
            # Another name for one file stays that, for the sake of `#pragma once`.
            if (first := self._first_paths.setdefault(self._disk.inode(path), located)) != located:
                self.links[located] = first
            else:
                with suppress(OSError):
                    self.texts[located] = self._disk.read(path)
        return located

    def _note_link(self, path: str, real: str) -> None:
        folder = os.path.dirname(path)
        # A folder of the user's may also hold an installed tree, which a rebuild finds elsewhere.
        if not installed.tree_of(folder) and (os.path.islink(path) or installed.tree_of(real)):
            self.links[path] = real
