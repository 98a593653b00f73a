"""Lets an executable that was loaded from the cache be serialized again.

XLA leaves the machine code out when it serializes a CPU executable that it has loaded, and the result fails only when
it is run. `jax.experimental.serialize_executable` and JAX's own cache folder would both save such a result.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelcache.entries.entry import BINARY, Entry, contents_of


@dataclass
class _Source:
    """The entry that an executable was loaded from. It lives as long as the executable, which has no weak reference."""

    entry: Entry


# By the id of the executable.
_sources: "weakref.WeakValueDictionary[int, _Source]" = weakref.WeakValueDictionary()


def serialize(original: Callable[..., bytes], *arguments: Any) -> bytes:
    """Wraps the executable's method or its client's. One that was loaded gives the bytes that it was loaded from."""
    source = _sources.get(id(arguments[-1]))
    return binary_of(source.entry) if source else original(*arguments)


def binary_of(entry: Entry) -> bytes:
    """Reads an entry's binary. Unlike `entry.binary`, it leaves no copy of a large one in the entry."""
    content = contents_of(entry)[BINARY]
    return content if isinstance(content, bytes) else content.read()


def remember(executable: Any, entry: Entry) -> None:
    """Notes the entry that an executable was loaded from."""
    source = _sources[id(executable)] = _Source(entry)
    executable.keep_alive(source)
