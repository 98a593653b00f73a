"""Builds a stored entry again from its recipe."""

from kernelcache.backends import compile as jobs
from kernelcache.backends.compile import Job
from kernelcache.backends.cuda.raw import installed, program
from kernelcache.backends.cuda.raw.options import parse_options
from kernelcache.backends.cuda.raw.snapshot import Snapshot
from kernelcache.backends.targets import is_cuda
from kernelcache.cache.entry import Entry
from kernelcache.cache.folder import Folder
from kernelcache.errors import KernelCacheError
from kernelcache.graph import kernel

# Signs of internal symbols, anonymous namespaces, line tables, and an installed header's __FILE__.
_UNREPEATABLE = (b"_INTERNAL_", b"_GLOBAL__N_", b".debug_line", b"/include/")


class CannotRebuild(KernelCacheError):
    """This machine cannot repeat the entry's compile, which is no fault of the entry."""


def job_for(entry: Entry, folder: Folder | None) -> Job:
    """The job that builds the entry's recipe for its target, with this machine's toolchain."""
    if entry.recipe is None:
        raise CannotRebuild("it has no recipe")
    kind, version, data = entry.recipe
    try:
        if (kind, version) == (jobs.RECIPE_KIND, jobs.RECIPE_VERSION):
            job = jobs.make_job(kernel.from_recipe(data), entry.target, jobs.find_toolchain(entry.target, folder))
        elif (kind, version) == (program.RECIPE_KIND, program.RECIPE_VERSION):
            job = jobs.make_source_job(_located(program.from_recipe(data), folder), entry.target, folder)
        else:
            raise CannotRebuild("its kind of recipe is not known to this version of kernelcache")
    except (LookupError, TypeError, ValueError) as error:
        raise CannotRebuild(f"its recipe cannot be read ({error!r})") from None
    if not job.can_build:
        raise CannotRebuild(str(job.toolchain))
    return job


def compiles_to_the_same_bytes(entry: Entry, folder: Folder | None) -> bool:
    """Compiles under the very same key, and neither stores nor runs the result."""
    job = job_for(entry, folder)
    if job.key.toolchain != entry.toolchain:
        raise CannotRebuild(f"it was built by {entry.toolchain}, and this machine has {job.key.toolchain}")
    if job.key != entry.key:
        raise CannotRebuild("this version of kernelcache generates other source for it")
    binary = job.build(entry.name, {}).binary
    if binary != entry.binary and any(mark in binary for mark in _UNREPEATABLE) and is_cuda(entry.target):
        raise CannotRebuild("NVRTC puts paths or one-off symbol names in it, so no two builds are alike")
    return binary == entry.binary


def sources_of(entry: Entry) -> dict[str, bytes]:
    found = {name: data for name, data in entry.files.items() if name.endswith((".c", ".cu"))}
    if entry.recipe and entry.recipe[:2] == (program.RECIPE_KIND, program.RECIPE_VERSION):
        try:
            return found | program.from_recipe(entry.recipe.data).sources()
        except (LookupError, TypeError, ValueError):
            pass
    return found


def _located(frozen: program.Program, folder: Folder | None) -> Snapshot:
    options = parse_options(frozen.options)
    if options.unknowable or len(options.others) != len(frozen.options):
        raise ValueError("its options name files")
    roots = {}
    for name, identity in frozen.trees.items():
        kind = name.rstrip("'")
        for tree in installed.installed_trees(kind):
            if installed.identity(tree, folder) == identity:
                roots[name] = tree.root
                break
        else:
            raise CannotRebuild(f"the {kind} headers that it was built with are not installed here")
    if not {tree for tree, _ in (*frozen.search, *frozen.links.values())} <= roots.keys():
        raise ValueError("it names a tree that it does not identify")
    return Snapshot(frozen, roots)
