"""Remembers the autotune configs that do not compile.

Triton's autotuner tries each and passes over the failures. They have no entry, so strict mode would end the job.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernelcache.cache.query import Query
from kernelcache.entries.entry import MEMO, Entry
from kernelcache.entries.key import Key
from kernelcache.integrations.triton.entries import ADAPTER, ORIGIN, name_of

_this_thread = threading.local()


@contextmanager
def remembered() -> Iterator[None]:
    """Stores a memo for each compile that the block begins and does not finish, unless the block itself raises."""
    outer = getattr(_this_thread, "unfinished", None)
    unfinished: set[Key] = set()
    _this_thread.unfinished = unfinished
    try:
        yield
    finally:
        _this_thread.unfinished = outer
    for key in unfinished:
        ADAPTER.cache.insert(Entry(_memo_key(key), b"", name=name_of(key.parts["file"]), origin=ORIGIN, role=MEMO))


def note_compile(key: Key, *, is_finished: bool) -> None:
    """Notes that this thread begins a compile, or has finished it."""
    unfinished: set[Key] | None = getattr(_this_thread, "unfinished", None)
    if unfinished is None:
        return
    if is_finished:
        unfinished.discard(key)
    else:
        unfinished.add(key)


def is_known(key: Key) -> bool:
    """Whether the autotuner is trying a config that has failed before."""
    if getattr(_this_thread, "unfinished", None) is None:
        return False
    return ADAPTER.find(Query(_memo_key(key), origin=ORIGIN, role=MEMO)).entry is not None


def _memo_key(key: Key) -> Key:
    return Key({**key.parts, "outcome": "it does not compile"}, toolchain=key.toolchain)
