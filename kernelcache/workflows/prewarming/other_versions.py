"""Finds the carried kernels that another version of a library has built, and that so cannot hit in this environment."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata

from kernelcache.entries.entry import KERNEL, Entry
from kernelcache.entries.key import versions_in

# Each is named in a toolchain as its distribution is.
_LIBRARIES = ("jaxlib", "tilelang", "torch", "triton")


def built_by_others(entries: Iterable[Entry]) -> Iterator[tuple[str, str, str]]:
    """Yields the name and the target of each, and why it will not hit. A library that is absent tells nothing."""
    installed = cache(_installed)
    for entry in entries:
        for name, version in versions_in(entry.toolchain).items():
            if entry.role == KERNEL and name in _LIBRARIES and installed(name) not in (None, _release(version)):
                why = f"{name} {version} built it, and this environment has {installed(name)}, so it will still compile"
                yield entry.name or entry.id[:8], entry.target or "any target", why


def _installed(name: str) -> str | None:
    try:
        return _release(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> str:
    # A library and its distribution do not always agree on a suffix such as +cu130.
    return version.partition("+")[0]
