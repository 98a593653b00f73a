"""Builds a stored entry again from its recipe."""

from kernelcache.compilers import triton_recipe
from kernelcache.compilers.job import Job
from kernelcache.compilers.nvrtc import installed, program
from kernelcache.compilers.nvrtc.job import make_source_job
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.compilers.nvrtc.snapshot import Snapshot
from kernelcache.compilers.targets import is_cuda
from kernelcache.compilers.toolchains import find_toolchain
from kernelcache.entries.entry import Entry
from kernelcache.errors import KernelCacheError
from kernelcache.jitting.codegen import job as jobs
from kernelcache.jitting.planning import kernel
from kernelcache.settings.folder import Folder

# Signs of internal symbols, anonymous namespaces, line tables, and an installed header's __FILE__.
_UNREPEATABLE = (b"_INTERNAL_", b"_GLOBAL__N_", b".debug_line", b"/include/")


class CannotRebuild(KernelCacheError):
    """This machine cannot repeat the entry's compile, which is no fault of the entry."""


def builds_for(entry: Entry, target: str) -> bool:
    """Whether an entry has a recipe that this process can build for a target."""
    if entry.recipe is None or entry.recipe.kind == triton_recipe.RECIPE_KIND:
        return False
    return is_cuda(target) or entry.recipe.kind != program.RECIPE_KIND


def job_for(entry: Entry, target: str, folder: Folder | None) -> Job:
    """Makes the job that builds the entry's recipe with this machine's toolchain and installed headers."""
    if entry.recipe is None:
        raise CannotRebuild("it has no recipe")
    kind, version, data = entry.recipe
    if kind == triton_recipe.RECIPE_KIND:
        raise CannotRebuild("a Triton kernel is built from its module, which only `prewarm --import` imports")
    try:
        if (kind, version) == (jobs.RECIPE_KIND, jobs.RECIPE_VERSION):
            return jobs.make_job(kernel.from_recipe(data), target, find_toolchain(target, folder))
        if (kind, version) == (program.RECIPE_KIND, program.RECIPE_VERSION):
            return make_source_job(_located(program.from_recipe(data), folder), target, folder)
    except (LookupError, TypeError, ValueError) as error:
        raise CannotRebuild(f"its recipe cannot be read ({error!r})") from None
    raise CannotRebuild("its kind of recipe is not known to this version of kernelcache")


def compiles_to_the_same_bytes(entry: Entry, folder: Folder | None) -> bool:
    """Compiles under the very same key, and neither stores nor runs the result."""
    job = job_for(entry, entry.target, folder)
    if not job.can_build:
        raise CannotRebuild(str(job.toolchain))
    if job.key.toolchain != entry.toolchain:
        raise CannotRebuild(f"it was built by {entry.toolchain}, and this machine has {job.key.toolchain}")
    if job.key != entry.key:
        raise CannotRebuild("the installed headers, or the source that kernelcache generates, have changed")
    binary = job.build(entry.name, {}).binary
    if binary != entry.binary and any(mark in binary for mark in _UNREPEATABLE) and is_cuda(entry.target):
        raise CannotRebuild("NVRTC puts paths or one-off symbol names in it, so no two builds are alike")
    return binary == entry.binary


def _located(frozen: program.Program, folder: Folder | None) -> Snapshot:
    options = parse_options(frozen.options)
    if options.unknowable or len(options.others) != len(frozen.options):
        raise ValueError("its options name files")
    roots, identities = {}, {}
    for name, recorded in frozen.trees.items():
        kind = name.rstrip("'")
        here = list(installed.installed_trees(kind))
        if not here:
            raise CannotRebuild(f"it needs the {kind} headers; install kernelcache's cuda12 or cuda13 extra")
        tree = next((tree for tree in here if installed.identity(tree, folder) == recorded), here[0])
        roots[name], identities[name] = tree.root, installed.identity(tree, folder)
    if not {tree for tree, _ in (*frozen.search, *frozen.links.values())} <= roots.keys():
        raise ValueError("it names a tree that it does not identify")
    return Snapshot(frozen._replace(trees=identities), roots)
