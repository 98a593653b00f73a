"""What the built-in adapters share."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from kernelcache.cache import closed_origins
from kernelcache.cache.claim import Claim
from kernelcache.cache.client import Client, client_of, close_origin
from kernelcache.cache.request import Request
from kernelcache.entries.entry import Content, Entry, contents_of
from kernelcache.entries.key import Key
from kernelcache.errors import CacheMissError
from kernelcache.integrations.registry import describe_fault, way_out

T = TypeVar("T")
_MAX_FAULT_CHARACTERS = 300


class Uncacheable(Exception):
    """The library must compile this one by itself. The message says why."""


def load_or_compile(
    name: str,
    origin: str,
    *,
    key: Callable[[], Key],
    load: Callable[[Entry], T],
    build: Callable[[], T],
    publish: Callable[[Claim, T], object],
    is_required: bool = True,
    comparable: Callable[[Entry], Mapping[str, Content] | None] = contents_of,
) -> T:
    """Returns what `load` makes of a cached entry, or else what the library's own `build` returns.

    `key` and `publish` may raise Uncacheable, which is a bypass. An entry that `load` raises for is built again. Only
    the exceptions of `build` reach the caller, and a strict miss if the entry `is_required`.
    """
    client = client_of(None)
    if client.is_closed(origin):
        client.bypass(name, origin, closed_origins.REASON)
        return build()
    try:
        request = Request(key(), name, origin, is_required=is_required, comparable=comparable)
        claim = client.claim(request)
        while claim.entry is not None:
            try:
                return load(claim.entry)
            except Exception as error:
                claim.reject(f"it does not load ({describe_fault(error)})")
    except CacheMissError:
        raise
    except Exception as error:
        client.bypass(name, origin, _reason_to_bypass(client, origin, error))
    else:
        with claim:
            built = build()
            try:
                publish(claim, built)
            except Exception as error:
                claim.bypass(_reason_to_bypass(client, origin, error))
            return built
    return build()


def _reason_to_bypass(client: Client, origin: str, error: Exception) -> str:
    if isinstance(error, Uncacheable):
        return str(error)
    report_fault(client, origin, error)
    return closed_origins.REASON


def report_fault(client: Client, origin: str, error: Exception) -> None:
    """Counts an exception in an adapter, and warns of the first. This process then shares nothing of that origin."""
    close_origin(origin)
    client.events.note_failed_adapter(origin, describe_fault(error)[:_MAX_FAULT_CHARACTERS])
    client.events.fault(
        ("adapter", origin),
        f"the adapter for {origin} failed, so {origin} goes on by itself: {describe_fault(error)}. {way_out(origin)}",
    )


@contextmanager
def faults_reported(origin: str) -> Iterator[None]:
    """Ends its block quietly, but for `report_fault`, if the adapter raises. A strict miss goes through."""
    try:
        yield
    except CacheMissError:
        raise
    except Exception as error:
        report_fault(client_of(None), origin, error)


def still_running(frame: FrameType, *, same_call: bool = False) -> Callable[[], bool]:
    """Returns a test of whether a frame is still running, or with `same_call`, still in the call that it is making.

    A library that looks a kernel up and later stores it says nothing when the compile fails. Its claim then ends
    when it is dropped, but a saved traceback can put that off for good.
    """
    watched, instruction = [frame], frame.f_lasti

    def is_running() -> bool:
        # CPython hands a frame to its collector when it ends. sys._current_frames can deadlock in Python 3.11.
        if watched and (gc.is_tracked(watched[0]) or (same_call and watched[0].f_lasti != instruction)):
            # The frame would itself keep the claim alive.
            watched.clear()
        return bool(watched)

    return is_running
