"""Caches source whose headers only the compiler can tell, such as any that reaches a computed include.

It is compiled from its real files. Its key has no headers in it. Each build is a sibling under that key, which holds
its lookups and is named by what they found, so a hit repeats the lookups and needs no compiler.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgpack

from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Obtained
from kernelcache.cache.query import Query
from kernelcache.compilers.job import Built, key_for
from kernelcache.compilers.nvrtc import layout, packs
from kernelcache.compilers.nvrtc.program import source_parts
from kernelcache.compilers.nvrtc.time_trace import Compiler, compile_and_list
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.compilers.toolchains import find_toolchain
from kernelcache.entries.entry import Entry, Recipe
from kernelcache.entries.key import Key, digest
from kernelcache.errors import ArgumentError, Cause, CompileError, Uncacheable
from kernelcache.headers import held_paths, lookups
from kernelcache.headers.discovery import discover
from kernelcache.headers.disk import Disk, Statuses
from kernelcache.headers.lookups import Kind, Replay, Search
from kernelcache.headers.probes import find_probes
from kernelcache.headers.reachable import Reachable
from kernelcache.headers.source import Source
from kernelcache.headers.watch import Watch, wait_a_tick
from kernelcache.settings.folder import Folder

# The entry's file that holds its lookups.
LOOKUPS = "lookups"


class Compiled(NamedTuple):
    """A new build, and the packs that its recipe needs."""

    entry: Entry
    packs: list[Entry]
    # Why it cannot be cached, if it cannot.
    refusal: Uncacheable | None = None


def key_of(source: Source, target: str, folder: Folder | None) -> Key:
    """Returns the key that all builds of a source share, whatever their headers."""
    parts = source_parts(source.text, source.options.others, source.name_expressions)
    parts["headers"] = f"as read and asked for, with {len(source.options.pre_includes)} pre-included"
    return key_for(parts, target, find_toolchain(target, folder))


def query_for(source: Source, wanted: Query, folder: Folder | None) -> Query:
    """Makes the query for the sibling whose headers are those that are here now. It takes the rest from `wanted`."""
    search = Search(Disk(), source.options, source.path)
    found: dict[bytes, Mapping[str, str]] = {}
    details: dict[str, str] = {}

    def accept(entry: Entry) -> bool:
        stored = entry.files.get(LOOKUPS, b"")
        if stored not in found:
            try:
                found[stored] = _replayed(stored, search, folder).details()
            except (OSError, Uncacheable, LookupError, TypeError, ValueError):
                found[stored] = {}
        if not details:
            # So that the message of a miss can name the header that differs from the latest build's.
            details.update(found[stored])
        return entry.key.sibling == _sibling(stored, found[stored])

    return wanted._replace(
        key=key_of(source, wanted.key.target, folder),
        details=details,
        accept=accept,
        sources=lambda: [source.text],
        sibling=lambda entry: _sibling(entry.files[LOOKUPS], entry.details),
    )


def obtain(cache: Cache, source: Source, wanted: Query, recipe: Recipe | None = None) -> Obtained:
    """Finds or compiles a source. A rebuild gives its `recipe`. What turns out to be uncacheable is a bypass."""
    query = query_for(source, wanted, cache.folder)
    claim = cache.find(query)
    # No bundle can hold what will be bypassed. Finding that out is slow, so it is left until a strict miss.
    is_required = claim.is_cached or not (cache.settings.strict and _may_be_uncacheable(source))
    with claim.acquire(required=is_required):
        if claim.entry:
            return Obtained(claim.entry, False)
        compiled = build(source, query, cache.folder, recipe)
        if compiled.refusal:
            claim.bypass(compiled.refusal)
            return Obtained(compiled.entry, True)
        for each in compiled.packs:
            cache.insert(each)
        # They are of another build's lookups, and would be added to this one's.
        assert isinstance(query.details, dict)
        query.details.clear()
        return Obtained(claim.publish(compiled.entry), True)


def build(source: Source, query: Query, folder: Folder | None, recipe: Recipe | None = None) -> Compiled:
    """Compiles a source from its real files, and works out its lookups. Raises CompileError."""
    key, name = query.key, query.name
    nvrtc = find_toolchain(key.target, folder)
    if not isinstance(nvrtc, Nvrtc):
        raise CompileError(f"{name} is not cached for {key.target}, and {nvrtc}")
    before = Search(Disk(), source.options, source.path)
    # This also notes how the files are before the compile.
    reachable = _reachable(source, before)
    # The caller may have written a header only just now.
    wait_a_tick()
    with Watch(before.disk.statuses, before.disk.listings) as watch:
        built, read = compile_and_list(nvrtc, key.target, compiler_of(source, key.target))
        try:
            after = Search(Disk(), source.options, source.path)
            replay = discover(source, after, read, folder)
            held_paths.add_lookups(source, replay, built.binary)
            found: Statuses = {path: each for path, each in after.disk.statuses.items() if each and each.is_file}
            if changed := watch.changed(found, _asked(replay, has_a_list=read is not None)):
                raise Uncacheable(f"{changed} changed during the compile", Cause.CHANGED_INPUT)
        except (Uncacheable, OSError, ArgumentError) as error:
            refusal = error.with_traceback(None) if isinstance(error, Uncacheable) else Uncacheable(str(error))
            return Compiled(not_cached(built, key.target, nvrtc, name), [], refusal)
    needed: list[Entry] = []
    if recipe is None and reachable:
        recipe, needed = _recipe(source, reachable, replay)
    entry = Entry(
        key,
        built.binary,
        name=name,
        files={LOOKUPS: lookups.encode(replay.lookups)},
        recipe=recipe,
        lowered_names=built.lowered_names,
        labels=packs.labels_for(recipe),
        log=built.log,
        details=replay.details(),
    )
    return Compiled(entry, needed)


def packs_of(source: Source, entry: Entry, folder: Folder | None) -> list[Entry]:
    """Makes the packs of a hit again, from the files that are here."""
    try:
        search = Search(Disk(), source.options, source.path)
        return _recipe(source, Reachable(source.text, search), _replayed(entry.files[LOOKUPS], search, folder))[1]
    except (Uncacheable, OSError):
        return []


def compiler_of(source: Source, target: str) -> Compiler:
    """Returns a function that lets NVRTC read the real files."""
    text, path, options, expressions = source
    return lambda nvrtc, more: nvrtc.compile(text, (*options.for_nvrtc(), *more), target, {}, expressions, path)


def not_cached(built: Built, target: str, nvrtc: Nvrtc, name: str) -> Entry:
    """Makes the entry that a bypass returns."""
    key = Key({"not cached": digest(built.binary)}, target, nvrtc.identity)
    return Entry(key, built.binary, name=name, lowered_names=built.lowered_names, log=built.log)


def _asked(replay: Replay, *, has_a_list: bool) -> list[str]:
    """Lists the paths that __has_include may have tried. With no list, any missing header may have been read too."""
    search, probes = replay.search, [each for each in replay.lookups if each.kind == Kind.PROBE]
    names = tuple(each.name for each in (probes if has_a_list else replay.lookups))
    missing = [path for path, status in search.disk.statuses.items() if not status and path.endswith(names)]
    return missing + [path for each in probes for path in search.candidates(each.name, replay.folder_of(each.beside))]


def _replayed(stored: bytes, search: Search, folder: Folder | None) -> Replay:
    replay = Replay(search, folder)
    for lookup in lookups.decode(stored):
        replay.make(lookup)
    return replay


def _sibling(stored: bytes, details: Mapping[str, str]) -> str:
    return digest(msgpack.packb([stored, sorted(details.items())]))


def _recipe(source: Source, reachable: Reachable, replay: Replay) -> tuple[Recipe | None, list[Entry]]:
    """Returns no recipe if the headers are too large or have names that are not UTF-8. A hit needs none."""
    try:
        reachable.add_read(filter(None, replay.paths))
        reachable.add(replay.seen)
        recipe, needed = layout.make_recipe(source, reachable.search, reachable.paths)
        msgpack.packb(recipe.data)
    except (Uncacheable, OSError, UnicodeEncodeError):
        return None, []
    return recipe, needed


def _reachable(source: Source, search: Search) -> Reachable | None:
    try:
        return Reachable(source.text, search)
    except (Uncacheable, OSError):
        return None


def _may_be_uncacheable(source: Source) -> bool:
    try:
        files = Reachable(source.text, Search(Disk(), source.options, source.path)).files
        find_probes(dict(enumerate(files)))
    except (Uncacheable, OSError):
        return True
    return any(each.hazards for each in files)
