"""A cache for cuda.core: `Program(...).compile("cubin", cache=ProgramCache())`."""

import re
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import cuda.core
from cuda.core.utils import ProgramCacheResource

from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Claim
from kernelcache.cache.client import check_cache, client_of
from kernelcache.cache.request import Request
from kernelcache.compilers.nvrtc.repeatable import repeatable_parts
from kernelcache.entries.entry import Content, Entry
from kernelcache.entries.key import Key
from kernelcache.errors import CacheMissError
from kernelcache.integrations import cuda_core_keys, registry
from kernelcache.integrations.common import report_fault, still_running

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
        raise registry.NotRecognised(f"cuda.core {library.__version__} needs methods that are not known: {missing}")
    cuda_core_keys.watch()


class ProgramCache(ProgramCacheResource):  # type: ignore[misc]
    """cuda.core's programs by its own key. Its length, `del` and `clear` concern only those entries of the cache."""

    def __init__(self, cache: Cache | None = None) -> None:
        """With the adapter turned off, it keeps programs in memory only."""
        check_cache(cache)
        self._client = client_of(cache if registry.is_on(ORIGIN) else Cache(disable=True, strict=False))
        # cuda.core compiles between a miss and the store that follows it, on one thread.
        self._thread = threading.local()
        try:
            cuda_core_keys.watch()
        except Exception as error:
            report_fault(self._client, ORIGIN, error)

    def __getitem__(self, key: bytes | str) -> bytes:
        ours = _key(key)
        self._take_claim(None)
        try:
            if gap := cuda_core_keys.gap_in(_digest(key)):
                self._client.bypass(_TITLE, ORIGIN, gap)
            else:
                in_progress = still_running(_caller(), same_call=True)
                request = Request(ours, _TITLE, ORIGIN, in_progress=in_progress, comparable=_comparable)
                claim = self._client.claim(request)
                if claim.entry:
                    return claim.entry.binary
                self._thread.miss = ours, claim
        except CacheMissError:
            raise
        except Exception as error:
            report_fault(self._client, ORIGIN, error)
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
                self._client.keep(entry, replace=True)
        except Exception as error:
            report_fault(self._client, ORIGIN, error)

    def __delitem__(self, key: bytes | str) -> None:
        if not self._client.holds(ours := _key(key)):
            raise KeyError(key)
        self._client.remove([ours])

    def __len__(self) -> int:
        return len(self._client.keys_with_part(_PART))

    def __bool__(self) -> bool:
        return True

    def clear(self) -> None:
        """Removes cuda.core's entries from the cache folder."""
        self._client.remove(self._client.keys_with_part(_PART))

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


def _caller() -> FrameType:
    """Finds the frame that called cuda.core, whose `compile` is not written in Python and so has none."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("cuda.core"):
        frame = frame.f_back
    return frame


def _key(key: bytes | str) -> Key:
    """Makes our key for cuda.core's digest, which covers the source, the options, the target and the compiler."""
    return Key({_PART: _digest(key).hex()}, toolchain="cuda.core")


def _digest(key: bytes | str) -> bytes:
    return key.encode() if isinstance(key, str) else memoryview(key).tobytes()


def _comparable(entry: Entry) -> Mapping[str, Content] | None:
    # LTO IR is compressed, and has the working directory in it.
    return None if entry.binary.startswith(_LTO_IR) else repeatable_parts(entry)
