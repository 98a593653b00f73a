"""Query: what a lookup asks for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from kernelcache.entries.entry import KERNEL, Content, Entry, content_digest, contents_of
from kernelcache.entries.key import Key

Comparable = Callable[[Entry], Mapping[str, Content] | None]


class Query(NamedTuple):
    """A key, and all else that a lookup may be told. `Cache.claim` explains `name` to `accept`, and `comparable`."""

    key: Key
    name: str = ""
    origin: str = ""
    details: Mapping[str, str] = {}
    role: str = KERNEL
    accept: Callable[[Entry], bool] | None = None
    # With `accept`, names a new entry among its siblings. With None the key has one, replaced if it is refused.
    sibling: Callable[[Entry], str] | None = content_digest
    # Puts an entry to use, before it counts as a hit. If it raises LoadError, the lookup goes on.
    load: Callable[[Entry], Any] | None = None
    comparable: Comparable = contents_of
    # Targets whose build would do as well, if there is none for the key's own.
    other_targets: Collection[str] = ()
    # Whether another toolchain's entry serves. Where there is no compiler, that is the only way to run.
    any_toolchain: bool = False
    # To explain a miss: what the user called each key part, and the texts that key parts are the digests of.
    labels: Mapping[str, str] = {}
    sources: Callable[[], Iterable[bytes]] = tuple
    # The origins whose misses, while this is compiled, are parts of it and have its cause, as a graph's kernels do.
    includes: Collection[str] = ()

    @property
    def has_siblings(self) -> bool:
        """Whether the key can have several entries."""
        return self.accept is not None and self.sibling is not None

    @property
    def title(self) -> str:
        """What to call it in a message."""
        return self.name or self.key.id[:8]
