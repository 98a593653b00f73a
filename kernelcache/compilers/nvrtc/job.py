"""The job that builds frozen CUDA source."""

from collections.abc import Mapping

from kernelcache.cache.query import Query
from kernelcache.compilers.job import NO_TOOLCHAIN, Job, key_for
from kernelcache.compilers.nvrtc import program
from kernelcache.compilers.nvrtc.snapshot import Snapshot
from kernelcache.compilers.toolchains import find_toolchain
from kernelcache.entries.entry import Content, Entry, Recipe
from kernelcache.settings.folder import Folder


def query_for_source(target: str, folder: Folder | None, name: str, origin: str) -> Query:
    """Makes a query whose key has a target and this machine's toolchain, and no parts yet."""
    key = key_for({}, target, find_toolchain(target, folder))
    return Query(key, name, origin, any_toolchain=key.toolchain == NO_TOOLCHAIN, comparable=_repeatable_parts)


def _repeatable_parts(entry: Entry) -> Mapping[str, Content] | None:
    # Only `run --verify` needs this, so a warm start does not import it.
    from kernelcache.compilers.nvrtc.repeatable import repeatable_parts

    return repeatable_parts(entry)


def make_source_job(frozen: Snapshot, target: str, folder: Folder | None) -> Job:
    """Makes the job that compiles a snapshot for `target`."""
    toolchain = find_toolchain(target, folder)
    return Job(
        key_for(frozen.program.key_parts(), target, toolchain),
        Recipe(program.RECIPE_KIND, program.RECIPE_VERSION, frozen.program._asdict()),
        toolchain,
        lambda nvrtc: frozen.compile(nvrtc, target),
    )
