"""The job that builds frozen CUDA source."""

from kernelcache.backends.compile import Job, find_toolchain, key_for
from kernelcache.backends.cuda.raw import program
from kernelcache.backends.cuda.raw.snapshot import Snapshot
from kernelcache.cache.entry import Recipe
from kernelcache.cache.folder import Folder


def make_source_job(frozen: Snapshot, target: str, folder: Folder | None) -> Job:
    toolchain = find_toolchain(target, folder)
    return Job(
        key_for(frozen.program.key_parts(), target, toolchain),
        Recipe(program.RECIPE_KIND, program.RECIPE_VERSION, frozen.program._asdict()),
        toolchain,
        lambda nvrtc: frozen.compile(nvrtc, target),
    )
