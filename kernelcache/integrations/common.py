"""What the built-in adapters share."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

from kernelcache.cache.client import Client
from kernelcache.integrations.registry import describe_fault, way_out


def report_fault(client: Client, origin: str, error: Exception) -> None:
    """Counts an exception in an adapter, after which the library's own code runs, and warns of the first."""
    client.events.fault(
        ("adapter", origin),
        f"the adapter for {origin} failed, so {origin} goes on by itself: {describe_fault(error)}. {way_out(origin)}",
    )


def was_reached_by_version_1() -> bool:
    """Whether the start-up hook of kernelcache 0.2 would have run in this process.

    It missed workers whose PYTHONPATH is made from their parent's sys.path, and so has the standard library in it.
    """
    return os.path.dirname(os.__file__) not in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def still_running(frame: FrameType, *, same_call: bool = False) -> Callable[[], bool]:
    """Returns a test of whether this thread is still in a frame, or with `same_call`, in the call that it is making.

    A library that looks a kernel up and later stores it says nothing when the compile fails. Its claim then ends
    when it is dropped, but a saved traceback can put that off for good.
    """
    # A reference to the frame would itself keep the claim alive.
    thread, identity, code, instruction = threading.get_ident(), id(frame), frame.f_code, frame.f_lasti

    def is_running() -> bool:
        current = sys._current_frames().get(thread)
        while current is not None and not (id(current) == identity and current.f_code is code):
            current = current.f_back
        return current is not None and (not same_call or current.f_lasti == instruction)

    return is_running
