"""A cache for cuda.core: `Program(...).compile("cubin", cache=ProgramCache())`."""

import re
import threading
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
from kernelcache.errors import CacheMissError, NotRecognised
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
        # cuda.core compiles between a miss and the store that follows it, on one thread.
        self._thread = threading.local()
        try:
            cuda_core_keys.watch()
        except Exception as error:
            self._adapter.fail(error)

    def __getitem__(self, key: bytes | str) -> bytes:
        ours = _key(key)
        self._take_claim(None)
        try:
            if gap := cuda_core_keys.gap_in(_digest(key)):
                self._adapter.bypass(_TITLE, gap)
            else:
                # No lock: cuda.core says nothing when a compile fails, and its compile cannot be wrapped.
                claim = self._adapter.find(Query(ours, _TITLE, comparable=_comparable)).acquire(lock=False)
                if claim.entry:
                    return claim.entry.binary
                self._thread.miss = ours, claim
        except CacheMissError:
            raise
        except Exception as error:
            self._adapter.fail(error)
        raise KeyError(key)

    def __setitem__(self, key: bytes | str, value: Any) -> None:
        if isinstance(value, cuda.core.ObjectCode):
            value = Path(value.code).read_bytes() if isinstance(value.code, str) else value.code
        ours, binary = _key(key), memoryview(value).tobytes()
        try:
            if cuda_core_keys.gap_in(_digest(key)):
                return
            name, target = (match[1].decode() if (match := each.search(binary)) else "" for each in (_NAME, _TARGET))
            entry = Entry(ours, binary, name=name or ORIGIN, built_for=target, origin=ORIGIN)
            claim = self._take_claim(ours)
            # As in any mapping, the last value wins.
            if claim is None or claim.publish(entry).binary != binary:
                self._cache.insert(entry, replace=True)
        except Exception as error:
            self._adapter.fail(error)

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
        """Ends this thread's open miss, if it has one."""
        self._take_claim(None)

    def _take_claim(self, key: Key | None) -> Claim | None:
        """Returns this thread's open miss if it is for `key`. One for another key has failed, and is released."""
        missed, claim = vars(self._thread).pop("miss", (None, None))
        if claim is not None and missed != key:
            claim.release()
            return None
        taken: Claim | None = claim
        return taken


def _key(key: bytes | str) -> Key:
    """Makes our key for cuda.core's digest, which covers the source, the options, the target and the compiler."""
    return Key({_PART: _digest(key).hex()}, toolchain="cuda.core")


def _digest(key: bytes | str) -> bytes:
    return key.encode() if isinstance(key, str) else memoryview(key).tobytes()


def _comparable(entry: Entry) -> Mapping[str, Content] | None:
    # LTO IR is compressed, and has the working directory in it.
    return None if entry.binary.startswith(_LTO_IR) else repeatable_parts(entry)
