"""Works out the lookups of a compile from the headers that it read.

NVRTC tells which files it opened, but not by what names, nor where it looked in vain. The names come from the files'
directives. For a computed include, each name that would have led to a file that was read is taken as a guess.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations_with_replacement
from string import digits

from kernelcache.errors import Uncacheable
from kernelcache.headers import installed
from kernelcache.headers.computed_names import computed_names
from kernelcache.headers.disk import Disk
from kernelcache.headers.lexer import Directives, definitions_in, directives_of, names_in_line_directives
from kernelcache.headers.lookups import Kind, Lookup, Replay, Search, looks_like_a_header
from kernelcache.headers.probes import find_probes
from kernelcache.headers.source import Source, clean
from kernelcache.settings.folder import Folder

# The number under which the macros of the options stand among the files' directives.
_OPTIONS = -1
_TOKEN = re.compile(r"\w+")


def discover(source: Source, search: Search, listed: list[str] | None, cache_folder: Folder | None) -> Replay:
    """Makes the lookups that cover a compile. `listed` is NVRTC's list of headers, or None if it gave none.

    Raises Uncacheable if no lookups can, and OSError or ArgumentError if a header cannot be read.
    """
    if listed is None:
        return _FromFolders(source.text, Replay(search, cache_folder)).run()
    disk = search.disk
    made_up = names_in_line_directives([source.text, *map(disk.read, filter(disk.is_file, listed))])
    read = [path for path in listed if path not in made_up]
    # The list cannot show whether these were read too: it has the names from #line anyway, and never the source's.
    maybe_read = [path for path in (*made_up.intersection(listed), source.path) if path and disk.is_file(path)]
    files = {None: directives_of(source.text)} | {path: directives_in(disk, path) for path in read}
    every = [*files.values(), directives_of(definitions_in(search.options.others))]
    words = frozenset[str]().union(*(each.words for each in every))
    includers = filter(None, (search.beside(path) for path in files if files[path].computed))
    computed = computed_names(every, [*search.options.include_dirs, *includers])
    # An unlikely guess could tie the kernel to where its headers lie, so those are a last resort.
    for only_likely in (True, False):
        guesses = sorted(computed | _guesses([*read, *made_up.intersection(maybe_read)], words, only_likely))
        replay = _FromList(source.text, Replay(search, cache_folder), [*read, *maybe_read], guesses).run()
        covered = {search.disk.inode(path) for path in replay.paths if path}
        if not (left := [path for path in read if search.disk.inode(path) not in covered]):
            return replay
    raise Uncacheable(f"it is not known which include reached {left[0]}")


def directives_in(disk: Disk, path: str) -> Directives:
    """Reads a header's directives."""
    return directives_of(clean(disk.read(path), path))


class _Discovery:
    """Goes through the files as lookups find them, and makes the lookups of each."""

    def __init__(self, source: bytes, replay: Replay) -> None:
        self.source = source
        self.replay = replay
        self.search = replay.search
        self.files = {_OPTIONS: directives_of(definitions_in(self.search.options.others))}
        self._made: set[Lookup] = set()
        self._visited = 0

    def counts(self, path: str) -> bool:
        """Whether a header's directives matter."""
        raise NotImplementedError

    def follow(self, number: int, directives: Directives) -> None:
        """Makes the lookups for one file's includes."""
        raise NotImplementedError

    def make(self, kind: Kind, beside: int | None, name: str = "") -> None:
        """Makes a lookup, unless it has been made."""
        if (lookup := Lookup(kind, beside, name)) not in self._made:
            self._made.add(lookup)
            self.replay.make(lookup)

    def visit_new_files(self) -> None:
        """Follows each file that has been found since the last call, and those that it leads to."""
        while (number := self._visited) < len(self.replay.paths):
            self._visited += 1
            path = self.replay.paths[number]
            if path is None or self.counts(path):
                directives = directives_of(self.source) if path is None else directives_in(self.search.disk, path)
                if directives.hazards:
                    raise Uncacheable(f"{path or 'the source'} uses {directives.hazards[0]}")
                self.files[number] = directives
                self.follow(number, directives)

    def probe(self) -> bool:
        """Makes the lookups for __has_include. Returns whether any file uses __has_include_next."""
        probes = find_probes(self.files)
        for asker, (name, quoted) in probes.asked:
            askers = [each for each in self.files if each != _OPTIONS] if asker is None else [asker]
            for beside in askers if quoted else [None]:
                self.make(Kind.PROBE, beside, name)
        return probes.uses_next


class _FromList(_Discovery):
    """Keeps the lookups that lead to a header that was read. Any other include is in a branch that was not taken."""

    def __init__(self, source: bytes, replay: Replay, read: list[str], guesses: list[str]) -> None:
        super().__init__(source, replay)
        self._read = set(map(self.search.disk.inode, read))
        self._guesses = guesses
        # By folder: the guesses that lead from it to a header that was read. None stands for the include folders.
        self._good_guesses: dict[str | None, list[str]] = {}

    def run(self) -> Replay:
        """Makes all the lookups."""
        self.visit_new_files()
        if self.probe() or any(each.next_names for each in self.files.values()):
            # Where #include_next goes on depends on the folder in which each header was found.
            for name in [*self.search.options.pre_includes, *(each.name for each in self.replay.lookups)]:
                if not os.path.isabs(name):
                    self.make(Kind.EVERY, None, name)
        for number, directives in self.files.items():
            if directives.computed:
                self.make(Kind.BESIDE, number)
        return self.replay

    def counts(self, path: str) -> bool:
        """Whether a header was read."""
        return self.search.disk.inode(path) in self._read

    def follow(self, number: int, directives: Directives) -> None:
        """Makes the lookups for one file's includes."""
        folder = self.replay.folder_of(number)
        for name, quoted in directives.includes:
            if (path := self.search.find(name, folder if quoted else None)) and self.counts(path):
                self.make(Kind.INCLUDE, number if quoted else None, name)
        for name in directives.next_names:
            self.make(Kind.EVERY, None, name)
        if directives.computed:
            for name in self._guesses_from(None):
                self.make(Kind.GUESS, None, name)
            for name in self._guesses_from(folder) if folder else ():
                self.make(Kind.INCLUDE, number, name)

    def _guesses_from(self, folder: str | None) -> list[str]:
        if folder not in self._good_guesses:
            if folder is None:
                paths = {name: self.search.find_unlikely(name, None) for name in self._guesses}
            else:
                names = (name for name in self._guesses if not os.path.isabs(name))
                paths = {name: os.path.join(folder, name) for name in names if self.search.disk.may_hold(folder, name)}
            self._good_guesses[folder] = [name for name, path in paths.items() if path and self.counts(path)]
        return self._good_guesses[folder]


class _FromFolders(_Discovery):
    """With no list, hashes the include folders whole, and follows every include that may lead out of them."""

    def run(self) -> Replay:
        """Makes all the lookups."""
        self._trees = {installed.tree_of(os.path.realpath(each)) for each in self.search.options.include_dirs} - {None}
        # The files that lie in a folder that is hashed whole.
        self._inside: set[int] = set()
        self._hash_folder(None)
        self.visit_new_files()
        while self._follow_guesses():
            self.visit_new_files()
        self.probe()
        return self.replay

    def counts(self, path: str) -> bool:
        """Whether a header lies outside the installed trees, which are identified whole."""
        return installed.tree_of(os.path.realpath(os.path.dirname(path))) not in self._trees

    def follow(self, number: int, directives: Directives) -> None:
        """Makes the lookups for one file's includes."""
        for name, quoted in (*directives.includes, *((name, False) for name in directives.next_names)):
            if not _is_usual(name) or (quoted and number not in self._inside):
                self.make(Kind.INCLUDE, number if quoted else None, name)
        if directives.computed and number not in self._inside:
            self._hash_folder(number)

    def _hash_folder(self, beside: int | None) -> None:
        first = len(self.replay.paths)
        self.make(Kind.FOLDER, beside)
        self._inside.update(range(first, len(self.replay.paths)))

    def _follow_guesses(self) -> bool:
        """Looks up the words of macros that name files which the folders' hashes leave out. Returns whether any do."""
        count, disk = len(self.replay.paths), self.search.disk
        includers = [number for number, each in self.files.items() if each.computed]
        folders = [*self.search.options.include_dirs, *filter(None, map(self.replay.folder_of, includers))]
        computed = computed_names(self.files.values(), folders)
        words = sorted(
            word for word in computed.union(*(each.words for each in self.files.values())) if not _is_usual(word)
        )
        for word in words:
            places = folders if word.strip("./") and _leaves_its_folder(word) else ()
            if any(disk.is_folder(os.path.join(folder, word)) for folder in places):
                raise Uncacheable(f"this NVRTC does not list the headers that it reads, and a macro names {word}")
        for beside in (None, *includers):
            folder = self.replay.folder_of(beside)
            for word in words:
                path = self.search.find_unlikely(word, folder)
                if path and (_leaves_its_folder(word) or word.startswith(".") or not looks_like_a_header(path)):
                    self.make(Kind.INCLUDE, beside, word)
        return len(self.replay.paths) > count


def _is_usual(name: str) -> bool:
    """Whether a name can lead only to files that the hash of a folder covers."""
    is_hidden = any(part.startswith(".") for part in name.split("/"))
    return not is_hidden and not os.path.isabs(name) and "." in os.path.basename(name) and looks_like_a_header(name)


def _leaves_its_folder(name: str) -> bool:
    return os.path.isabs(name) or ".." in name.split("/")


def _guesses(read: list[str], words: frozenset[str], only_likely: bool) -> set[str]:
    """Lists the names that a computed include may have had. A likely one has only folders that some macro spells."""
    tokens = {token for word in words for token in _TOKEN.findall(word)}
    spelled_folders = tuple(word.rstrip("/") + "/" for word in words if os.path.isabs(word) and word.strip("/"))
    guesses = {word for word in words if "." in word or "/" in word}
    can_spell = cache(lambda token: not only_likely or _can_spell(token, tokens))
    for path in read:
        if path.startswith(spelled_folders):
            guesses.add(path)
        for spelling in {path, os.path.normpath(path)}:
            guesses.update(_endings(spelling, can_spell))
    return guesses


def _endings(path: str, can_spell: Callable[[str], bool]) -> Iterator[str]:
    *folders, name = path.split("/")
    yield name
    for folder in filter(None, reversed(folders)):
        if not all(map(can_spell, _TOKEN.findall(folder))):
            return
        name = f"{folder}/{name}"
        yield name


def _can_spell(wanted: str, tokens: set[str]) -> bool:
    """Whether a token is one of `tokens` or a number, or up to three of those pasted together."""

    def is_known(piece: str) -> bool:
        return piece in tokens or not piece.strip(digits)

    cuts = combinations_with_replacement(range(len(wanted)), 2)
    return any(is_known(wanted[:one]) and is_known(wanted[one:two]) and is_known(wanted[two:]) for one, two in cuts)
