"""A cache for cuda.core: `Program(...).compile("cubin", cache=ProgramCache())`."""

import re
import threading
import time
from pathlib import Path
from typing import Any

import cuda.core
from cuda.core.utils import ProgramCacheResource

from kernelcache.cache.cache import Cache, tiers_of
from kernelcache.cache.tiers import Request
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.storage.local.store import Store

_PART = "cuda.core key"
# For labels only: how a cubin or PTX names its first kernel and its architecture.
_NAME = re.compile(rb"(?:\.text\.|\.entry )(\w+)")
_TARGET = re.compile(rb"(?:-arch|\.target) (sm_\d+[af]?)")


class ProgramCache(ProgramCacheResource):  # type: ignore[misc]
    """Its length, `del` and `clear` concern only the entries that cuda.core put in the cache."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._tiers = tiers_of(cache)
        # cuda.core compiles between a miss and the store that follows it, on one thread.
        self._last_miss = threading.local()

    def __getitem__(self, key: bytes | str) -> bytes:
        ours = _key(key)
        if entry := self._tiers.look_up(Request(ours, "a cuda.core program")):
            return entry.binary
        self._last_miss.value = ours, time.perf_counter()
        raise KeyError(key)

    def __setitem__(self, key: bytes | str, value: Any) -> None:
        if isinstance(value, cuda.core.ObjectCode):
            value = Path(value.code).read_bytes() if isinstance(value.code, str) else value.code
        ours, binary = _key(key), memoryview(value).tobytes()
        missed, started = getattr(self._last_miss, "value", (None, 0.0))
        self._last_miss.value = None, 0.0
        name, target = (match[1].decode() if (match := each.search(binary)) else "" for each in (_NAME, _TARGET))
        seconds = time.perf_counter() - started if missed == ours else 0.0
        self._tiers.adopt(Entry(ours, binary, name=name or "cuda.core", built_for=target, compile_seconds=seconds))

    def __delitem__(self, key: bytes | str) -> None:
        if not self._tiers.holds(ours := _key(key)):
            raise KeyError(key)
        self._tiers.remove([ours])

    def __len__(self) -> int:
        return len(self._keys())

    def __bool__(self) -> bool:
        return True

    def clear(self) -> None:
        self._tiers.remove(self._keys())

    def _keys(self) -> set[Key]:
        def stored(store: Store) -> set[Key]:
            return {Key(row.parts, "", row.toolchain) for row in store.rows() if _PART in row.parts}

        return self._tiers.with_store(stored, set[Key]()) | {key for key in self._tiers.table if _PART in key.parts}


def _key(key: bytes | str) -> Key:
    """cuda.core's digest already covers the source, the options, the target and the compiler."""
    data = key.encode() if isinstance(key, str) else memoryview(key).tobytes()
    return Key({_PART: data.hex()}, toolchain="cuda.core")
