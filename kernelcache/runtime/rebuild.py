"""Builds a stored entry again from its recipe."""

from kernelcache.backends.compile import RECIPE_KIND, RECIPE_VERSION, find_toolchain, make_job
from kernelcache.cache.entry import Entry
from kernelcache.cache.folder import Folder
from kernelcache.errors import CompileError, KernelCacheError
from kernelcache.graph.kernel import from_recipe


class CannotRebuild(KernelCacheError):
    """This machine cannot repeat the entry's compile, which is no fault of the entry."""


def rebuild(entry: Entry, folder: Folder | None) -> Entry:
    """Compiles under the very same key, and neither stores nor runs the result."""
    if entry.recipe is None:
        raise CannotRebuild("it has no recipe")
    if (entry.recipe.kind, entry.recipe.version) != (RECIPE_KIND, RECIPE_VERSION):
        raise CannotRebuild("its kind of recipe is not known to this version of kernelcache")
    toolchain = find_toolchain(entry.target, folder)
    if isinstance(toolchain, CompileError):
        raise CannotRebuild(str(toolchain))
    if toolchain.identity != entry.toolchain:
        raise CannotRebuild(f"it was built by {entry.toolchain}, and this machine has {toolchain.identity}")
    try:
        job = make_job(from_recipe(entry.recipe.data), entry.target, toolchain)
    except (LookupError, TypeError, ValueError) as error:
        raise CannotRebuild(f"its recipe cannot be read ({error!r})") from None
    if job.key != entry.key:
        raise CannotRebuild("this version of kernelcache generates other source for it")
    return job.build(entry.name, dict(entry.labels))
