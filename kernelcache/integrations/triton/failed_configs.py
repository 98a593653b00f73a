"""Remembers the autotune configs that do not compile.

Triton's autotuner tries each and passes over the failures. They have no entry, so strict mode would end the job.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kernelcache.cache.query import Query
from kernelcache.entries.entry import MEMO, Entry
from kernelcache.entries.key import Key
from kernelcache.integrations.triton.calls import holding
from kernelcache.integrations.triton.entries import name_of
from kernelcache.integrations.triton.origin import ADAPTER, ORIGIN

# The keys of the compiles that a benchmark has begun and not finished. It is None outside one.
_unfinished: ContextVar[set[Key] | None] = ContextVar("unfinished", default=None)


@contextmanager
def remembered() -> Iterator[None]:
    """Stores a memo for each compile that the block begins and does not finish, unless the block itself raises."""
    unfinished: set[Key] = set()
    with holding(_unfinished, unfinished):
        yield
    for key in unfinished:
        ADAPTER.cache.insert(Entry(_memo_key(key), b"", name=name_of(key.parts["file"]), origin=ORIGIN, role=MEMO))


def note_compile(key: Key, *, is_finished: bool) -> None:
    """Notes that a compile begins, or has finished."""
    unfinished = _unfinished.get()
    if unfinished is None:
        return
    if is_finished:
        unfinished.discard(key)
    else:
        unfinished.add(key)


def is_known(key: Key) -> bool:
    """Whether the autotuner is trying a config that has failed before."""
    if _unfinished.get() is None:
        return False
    return ADAPTER.find(Query(_memo_key(key), role=MEMO)).entry is not None


def _memo_key(key: Key) -> Key:
    return Key({**key.parts, "outcome": "it does not compile"}, toolchain=key.toolchain)
