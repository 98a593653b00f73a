"""Lets an executable that was loaded from the cache be serialized again.

XLA leaves the machine code out when it serializes a CPU executable that it has loaded, and the result fails only when
it is run. `jax.experimental.serialize_executable` and JAX's own cache folder would both save such a result.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from kernelcache.entries.entry import BINARY, Entry, contents_of

_METHODS = (
    ("LoadedExecutable", "serialize"),
    ("LoadedExecutable", "keep_alive"),
    ("Client", "serialize_executable"),
    ("Client", "deserialize_executable"),
)


@dataclass
class _Source:
    """The entry that an executable was loaded from. It lives as long as the executable, which has no weak reference."""

    entry: Entry


# By the id of the executable.
_sources: "weakref.WeakValueDictionary[int, _Source]" = weakref.WeakValueDictionary()


def missing_methods(binding: Any) -> list[str]:
    """Names the methods that are needed, and that jaxlib's extension module lacks."""
    return [f"{owner}.{name}" for owner, name in _METHODS if not hasattr(getattr(binding, owner, None), name)]


def install(binding: Any) -> None:
    """Makes both ways to serialize a remembered executable return the bytes that it was loaded from."""
    by_itself, by_client = binding.LoadedExecutable.serialize, binding.Client.serialize_executable

    def serialize(executable: Any) -> Any:
        source = _sources.get(id(executable))
        return binary_of(source.entry) if source else by_itself(executable)

    def serialize_executable(client: Any, executable: Any) -> Any:
        source = _sources.get(id(executable))
        return binary_of(source.entry) if source else by_client(client, executable)

    binding.LoadedExecutable.serialize, binding.Client.serialize_executable = serialize, serialize_executable


def binary_of(entry: Entry) -> bytes:
    """Reads an entry's binary. Unlike `entry.binary`, it leaves no copy of a large one in the entry."""
    content = contents_of(entry)[BINARY]
    return content if isinstance(content, bytes) else content.read()


def remember(executable: Any, entry: Entry) -> None:
    """Notes the entry that an executable was loaded from."""
    source = _sources[id(executable)] = _Source(entry)
    executable.keep_alive(source)
