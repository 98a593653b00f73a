"""Builds a stored entry again from its recipe."""

import dataclasses
from collections.abc import Callable
from itertools import islice

import msgpack

from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Obtained
from kernelcache.cache.query import Query
from kernelcache.compilers import triton_recipe
from kernelcache.compilers.job import NO_TOOLCHAIN, Job, key_for
from kernelcache.compilers.nvrtc import layout, listed, packs, program
from kernelcache.compilers.nvrtc.files_job import SCRATCH_PREFIX, FilesJob
from kernelcache.compilers.nvrtc.job import make_source_job
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.compilers.nvrtc.snapshot import Snapshot
from kernelcache.compilers.targets import is_cuda
from kernelcache.compilers.toolchains import find_toolchain
from kernelcache.entries.entry import LINE, MEMO, NEEDS, POSITION, Entry, Recipe
from kernelcache.entries.key import digest
from kernelcache.errors import CompileError, KernelCacheError
from kernelcache.headers import installed
from kernelcache.headers.installed import installed_trees
from kernelcache.jitting.codegen import job as jobs
from kernelcache.jitting.planning import kernel
from kernelcache.settings.folder import Folder

# Signs of internal symbols, anonymous namespaces, line tables, and a header's __FILE__.
_UNREPEATABLE = (b"_INTERNAL_", b"_GLOBAL__N_", b".debug_line", b"/include/", SCRATCH_PREFIX.encode())

_KEPT_LABELS = (NEEDS, LINE, POSITION)


class CannotRebuild(KernelCacheError):
    """This machine cannot repeat the entry's compile, which is no fault of the entry."""


class HeadersMissing(CannotRebuild):
    """The packs that hold its headers are not at hand."""


def builds_for(entry: Entry, target: str) -> bool:
    """Whether an entry has a recipe that this process can build for a target."""
    if entry.recipe is None or entry.recipe.kind == triton_recipe.RECIPE_KIND:
        return False
    return is_cuda(target) or entry.recipe.kind not in (program.RECIPE_KIND, layout.RECIPE_KIND)


def finder_in(cache: Cache) -> packs.FindEntry:
    """Returns a function that looks for a pack in all of a cache's tiers."""
    return lambda key: cache.find(Query(key, role=MEMO)).entry


def job_for(entry: Entry, target: str, folder: Folder | None, find: packs.FindEntry) -> Job | FilesJob:
    """Makes the job that builds the entry's recipe with this machine's toolchain and installed headers."""
    if entry.recipe is None:
        raise CannotRebuild("it has no recipe")
    kind, version, data = entry.recipe
    if kind == triton_recipe.RECIPE_KIND:
        raise CannotRebuild("a Triton kernel is built from its module, which only `prewarm --import` imports")
    try:
        if (kind, version) == (jobs.RECIPE_KIND, jobs.RECIPE_VERSION):
            return jobs.make_job(kernel.from_recipe(data), target, find_toolchain(target, folder))
        if kind == program.RECIPE_KIND and version in (program.RECIPE_VERSION, program.PACKED_RECIPE_VERSION):
            frozen = _located(program.from_recipe({**data, "headers": packs.unpack(data, find)}), folder)
            recipe = Recipe(kind, version, {**data, "trees": frozen.program.trees})
            return make_source_job(frozen, target, folder)._replace(recipe=recipe)
        if (kind, version) == (layout.RECIPE_KIND, layout.RECIPE_VERSION):
            key = key_for(dict(entry.key.parts), target, find_toolchain(target, folder))
            key = dataclasses.replace(key, sibling=digest(msgpack.packb(data)))
            trees = {each: tree.root for each in layout.trees_needed(data) for tree in islice(installed_trees(each), 1)}
            return FilesJob(key, entry.recipe, packs.unpack(data, find), trees)
    except packs.MissingPack as missing:
        raise HeadersMissing(str(missing)) from None
    except (LookupError, TypeError, ValueError) as error:
        raise CannotRebuild(f"its recipe cannot be read ({error!r})") from None
    raise CannotRebuild("its kind of recipe is not known to this version of kernelcache")


def obtain_again(
    cache: Cache, job: Job | FilesJob, recorded: Entry, load: Callable[[Entry], object] | None = None
) -> Obtained:
    """Finds or builds the kernel of a job that was made from `recorded`. Raises CompileError or CannotRebuild.

    With `load`, a cached one must load.
    """
    labels = {part: label for part, label in recorded.labels.items() if part in job.key.parts or part in _KEPT_LABELS}
    has_no_compiler = job.key.toolchain == NO_TOOLCHAIN and not load
    query = Query(job.key, recorded.name, recorded.origin, load=load, labels=labels, any_toolchain=has_no_compiler)
    if isinstance(job, Job):
        return cache.find(query).obtain(lambda: job.build(recorded.name, labels))
    with job.laid_out() as source:
        obtained = listed.obtain(cache, source, query, job.recipe)
    if not obtained.entry.key.sibling:
        raise CannotRebuild("no key can cover the headers that it reads here; KERNELCACHE_LOG=info says why")
    return obtained


def compiles_to_the_same_bytes(entry: Entry, folder: Folder | None, find: packs.FindEntry) -> bool:
    """Compiles under the very same key, and neither stores nor runs the result."""
    job = job_for(entry, entry.target, folder, find)
    if job.key.toolchain == NO_TOOLCHAIN:
        raise CannotRebuild(str(find_toolchain(entry.target, folder)))
    if job.key.toolchain != entry.toolchain:
        raise CannotRebuild(f"it was built by {entry.toolchain}, and this machine has {job.key.toolchain}")
    if isinstance(job, FilesJob):
        binary = _binary_from_the_same_files(job, entry, folder)
    elif job.key == entry.key:
        binary = job.build(entry.name, {}).binary
    else:
        raise CannotRebuild("the installed headers, or the source that kernelcache generates, have changed")
    if binary != entry.binary and any(mark in binary for mark in _UNREPEATABLE) and is_cuda(entry.target):
        raise CannotRebuild("NVRTC puts paths or one-off symbol names in it, so no two builds are alike")
    return binary == entry.binary


def _binary_from_the_same_files(job: FilesJob, entry: Entry, folder: Folder | None) -> bytes:
    try:
        with job.laid_out() as source:
            query = listed.query_for(source, Query(job.key, entry.name), folder)
            if query.accept and query.accept(entry):
                return listed.build(source, query, folder, job.recipe).entry.binary
    except CompileError as error:
        if error.log:
            raise
        raise CannotRebuild(str(error)) from None
    raise CannotRebuild("the headers that its recipe does not hold are not the same here")


def _located(frozen: program.Program, folder: Folder | None) -> Snapshot:
    options = parse_options(frozen.options)
    if options.unknowable or len(options.others) != len(frozen.options):
        raise ValueError("its options name files")
    roots, identities = {}, {}
    for name, recorded in frozen.trees.items():
        kind = name.rstrip("'")
        here = list(installed_trees(kind))
        if not here:
            raise CannotRebuild(f"it needs the {kind} headers; install kernelcache's cuda12 or cuda13 extra")
        tree = next((tree for tree in here if installed.identity(tree, folder) == recorded), here[0])
        roots[name], identities[name] = tree.root, installed.identity(tree, folder)
    if not {tree for tree, _ in (*frozen.search, *frozen.links.values())} <= roots.keys():
        raise ValueError("it names a tree that it does not identify")
    return Snapshot(frozen._replace(trees=identities), roots)
