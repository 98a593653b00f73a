"""Takes CUDA source through the cache: frozen if its headers can be told from its text, or else as NVRTC lists them."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Obtained
from kernelcache.cache.query import Query
from kernelcache.compilers.job import Job
from kernelcache.compilers.nvrtc import program, toolchain
from kernelcache.compilers.nvrtc.job import make_source_job
from kernelcache.compilers.nvrtc.snapshot import INSTALLED_READ, NeedsTheCompiler, Snapshot
from kernelcache.entries.entry import MEMO, NEEDS, Entry, Recipe, changed
from kernelcache.errors import CompileError, Uncacheable
from kernelcache.events import recording
from kernelcache.headers import installed
from kernelcache.headers.source import Source
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.compilers.nvrtc import listed, packs
else:
    listed = late("kernelcache.compilers.nvrtc.listed")
    packs = late("kernelcache.compilers.nvrtc.packs")

_DEFINES_A_PATH = re.compile(rb'define[ \t]+\w+[ \t]+["<]/')
_OPTION_WITH_A_PATH = re.compile(r'=["<]/')
_MISSING_HEADER = re.compile(r"(?:cannot|could not) open source file")


class FrozenCompileError(CompileError):
    """Raised when a frozen source does not compile. Its message does not have the real names of the files."""


def obtain_source(cache: Cache, source: Source, freeze: Callable[[], Snapshot], wanted: Query) -> Obtained:
    """Finds or compiles a source. `wanted` has all of the query but its key's parts. Raises CompileError."""
    try:
        return _obtain_frozen(cache, source, freeze, wanted)
    except NeedsTheCompiler:
        reason = None
    except Uncacheable as refusal:
        reason = refusal.with_traceback(None)
    if reason:
        return bypass(cache, source, wanted, reason)
    obtained = listed.obtain(cache, source, wanted)
    _record_packs(cache, obtained, lambda: listed.packs_of(source, obtained.entry, cache.folder))
    return obtained


def bypass(cache: Cache, source: Source, wanted: Query, reason: Uncacheable) -> Obtained:
    """Lets NVRTC read the real files, stores nothing, and counts it."""
    nvrtc, target = toolchain.find(cache.folder), wanted.key.target
    entry = listed.not_cached(listed.compiler_of(source, target)(nvrtc, ()), target, nvrtc, wanted.name)
    cache.bypass(reason, name=wanted.name, origin=wanted.origin)
    return Obtained(entry, True)


def _obtain_frozen(cache: Cache, source: Source, freeze: Callable[[], Snapshot], wanted: Query) -> Obtained:
    while True:
        frozen = freeze()
        job = make_source_job(frozen, wanted.key.target, cache.folder)
        query = wanted._replace(
            key=job.key, accept=_check_for(frozen, cache), sibling=None, sources=frozen.program.texts
        )
        claim = cache.find(query)
        # A miss cannot say which installed headers matter, so all are checked. If any has changed, so has the key.
        if claim.is_cached or _is_current(frozen, None, cache):
            break
    if not claim.is_cached and _may_be_listed(frozen):
        listed_claim = cache.find(listed.query_for(source, wanted, cache.folder))
        if other := listed_claim.entry:
            _record_packs(cache, Obtained(other, False), lambda: listed.packs_of(source, other, cache.folder))
            return Obtained(other, False)
        if listed_claim.is_cached:
            raise NeedsTheCompiler("it is to be verified as it was built")
    try:
        obtained = claim.obtain(lambda: _build(cache, frozen, job, wanted.name))
    except CompileError as error:
        if _may_be_listed(frozen) and _MISSING_HEADER.search(error.log):
            raise NeedsTheCompiler("an installed header may include one of the user's by way of a macro") from None
        if error.log:
            raise FrozenCompileError(str(error)) from None
        raise
    _record_packs(cache, obtained, lambda: packs.pack(frozen.program.headers, frozen.paths).packs)
    return obtained


def _may_be_listed(frozen: Snapshot) -> bool:
    """Whether a computed include in an installed header could reach one of the user's, which a snapshot would lack."""
    return bool(frozen.roots) and (frozen.has_user_folders or _has_a_macro_with_a_path(frozen))


def _has_a_macro_with_a_path(frozen: Snapshot) -> bool:
    texts = (frozen.program.source, *frozen.program.headers.values())
    return any(map(_DEFINES_A_PATH.search, texts)) or any(map(_OPTION_WITH_A_PATH.search, frozen.program.options))


def _check_for(frozen: Snapshot, cache: Cache) -> Callable[[Entry], bool] | None:
    if not frozen.roots:
        return None
    return lambda entry: _is_current(frozen, entry.files.get(INSTALLED_READ), cache)


def _is_current(frozen: Snapshot, read: bytes | None, cache: Cache) -> bool:
    """Whether the installed headers that an entry read, or with None all of them, are as the snapshot takes them."""
    names = None if read is None else _by_tree(read)
    try:
        return all(
            installed.confirm(
                root,
                frozen.program.trees[tree],
                names if names is None else names.get(tree, frozenset()),
                cache.folder,
            )
            for tree, root in frozen.roots.items()
        )
    except OSError as error:
        raise Uncacheable(str(error)) from None


@lru_cache(maxsize=64)
def _by_tree(read: bytes) -> dict[str, frozenset[str]]:
    """Parses an entry's list of installed headers. Most of a program's kernels have one of a few lists."""
    lines = [line.partition("/") for line in os.fsdecode(read).split("\n")]
    return {tree: frozenset(name for its, _, name in lines if its == tree) for tree in {tree for tree, _, _ in lines}}


def _build(cache: Cache, frozen: Snapshot, job: Job, name: str) -> Entry:
    entry = job.build(name, {})
    if frozen.roots and INSTALLED_READ not in entry.files and _has_a_macro_with_a_path(frozen):
        raise NeedsTheCompiler("nothing shows that no installed header included the file that a macro names")
    packed = packs.pack(frozen.program.headers, frozen.paths)
    if not packed.packs:
        return entry
    for each in packed.packs:
        cache.insert(each)
    recipe = Recipe(program.RECIPE_KIND, program.PACKED_RECIPE_VERSION, {**job.recipe.data, **packed.fields})
    return changed(entry, recipe=recipe, labels=packs.labels_for(recipe))


def _record_packs(cache: Cache, obtained: Obtained, make_again: Callable[[], list[Entry]]) -> None:
    """Puts a hit's packs in the recordings that are under way. Any that the cache has lost are made again."""
    if obtained.is_new or NEEDS not in obtained.entry.labels or not recording.is_under_way():
        return
    needed = packs.keys_needed(obtained.entry.recipe)
    # Finding an entry records it.
    if lost := {key for key in needed if not cache.find(Query(key, role=MEMO)).entry}:
        for each in make_again():
            if each.key in lost:
                cache.insert(each)
