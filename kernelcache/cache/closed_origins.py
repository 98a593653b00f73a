"""The origins whose adapters have failed in this process. No cache serves or publishes for them any more.

A forked child inherits the list, as it inherits whatever state the fault has left behind.
"""

from kernelcache.errors import Cause, Uncacheable

REASON = Uncacheable("the adapter failed", Cause.ADAPTER_FAILED)

closed: set[str] = set()
