"""A cache for cuda.core: `Program(...).compile("cubin", cache=ProgramCache())`."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cuda.core
from cuda.core.utils import ProgramCacheResource

from kernelcache.cache.adapter import Adapter
from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.compilers.nvrtc.repeatable import repeatable_parts
from kernelcache.entries.entry import Content, Entry
from kernelcache.entries.key import Key
from kernelcache.errors import NotRecognised
from kernelcache.integrations import cuda_core_keys, registry

ORIGIN = "cuda.core"
_TITLE = "a cuda.core program"
_LTO_IR = b"\xedCN\x7f"
_PART = "cuda.core key"
# For labels only: how a cubin or PTX names its first kernel and its architecture.
_NAME = re.compile(rb"(?:\.text\.|\.entry )(\w+)")
_TARGET = re.compile(rb"(?:-arch|\.target) (sm_\d+[af]?)")


def install(library: ModuleType) -> None:
    """Checks that cuda.core can use a ProgramCache. It has no default cache to take the place of."""
    if missing := sorted(ProgramCache.__abstractmethods__):
        raise NotRecognised(f"cuda.core {library.__version__} needs methods that are not known: {missing}")
    cuda_core_keys.watch()


class ProgramCache(ProgramCacheResource):  # type: ignore[misc]
    """cuda.core's programs by its own key. Its length, `del` and `clear` concern only those entries of the cache."""

    def __init__(self, cache: Cache | None = None) -> None:
        """With the adapter turned off, it keeps programs in memory only."""
        given = Adapter(ORIGIN, cache=cache).cache
        self._cache = given if registry.is_on(ORIGIN) else Cache(disable=True, strict=False)
        self._adapter = Adapter(ORIGIN, cache=self._cache)
        # Each miss that no store has followed yet, and its time. cuda.core compiles between the two.
        self._misses: dict[Key, tuple[Claim, float]] = {}
        with self._adapter.guard():
            cuda_core_keys.watch()

    def __getitem__(self, key: bytes | str) -> bytes:
        ours = _key(key)
        with self._adapter.guard():
            if gap := cuda_core_keys.gap_in(_digest(key)):
                self._adapter.bypass(_TITLE, gap)
            elif (claim := self._adapter.find(Query(ours, _TITLE, comparable=_comparable))).entry:
                return claim.entry.binary
            else:
                # cuda.core says nothing when a compile fails, so a miss is acquired only once there is a program.
                # Strict mode must refuse it now.
                if self._cache.settings.strict:
                    claim.acquire(lock=False)
                self._misses[ours] = claim, time.perf_counter()
        raise KeyError(key)

    def __setitem__(self, key: bytes | str, value: Any) -> None:
        if isinstance(value, cuda.core.ObjectCode):
            value = Path(value.code).read_bytes() if isinstance(value.code, str) else value.code
        ours, binary = _key(key), memoryview(value).tobytes()
        with self._adapter.guard():
            if cuda_core_keys.gap_in(_digest(key)):
                return
            name, target = (match[1].decode() if (match := each.search(binary)) else "" for each in (_NAME, _TARGET))
            entry = Entry(ours, binary, name=name or ORIGIN, built_for=target, origin=ORIGIN)
            claim, missed_at = self._misses.pop(ours, (None, 0.0))
            kept = claim.acquire(lock=False).publish(entry, seconds=time.perf_counter() - missed_at) if claim else None
            # As in any mapping, the last value wins.
            if kept is None or kept.binary != binary:
                self._cache.insert(entry, replace=True)

    def __delitem__(self, key: bytes | str) -> None:
        if (ours := _key(key)) not in self._cache:
            raise KeyError(key)
        self._cache.remove([ours])

    def __len__(self) -> int:
        return len(self._cache.keys_with(_PART))

    def __bool__(self) -> bool:
        return True

    def clear(self) -> None:
        """Removes cuda.core's entries from the cache folder."""
        self._cache.remove(self._cache.keys_with(_PART))

    def close(self) -> None:
        """Forgets the misses that no store has followed."""
        self._misses.clear()


def _key(key: bytes | str) -> Key:
    """Makes our key for cuda.core's digest, which covers the source, the options, the target and the compiler."""
    return Key({_PART: _digest(key).hex()}, toolchain="cuda.core")


def _digest(key: bytes | str) -> bytes:
    return key.encode() if isinstance(key, str) else memoryview(key).tobytes()


def _comparable(entry: Entry) -> Mapping[str, Content] | None:
    # LTO IR is compressed, and has the working directory in it.
    return None if entry.binary.startswith(_LTO_IR) else repeatable_parts(entry)
