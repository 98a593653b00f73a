"""Leaves a job that uses `torch.compiler.precompile` to torch's and Triton's own caches.

Torch refuses to capture or load a program under another cache manager of Triton's. A strict load also compares each
graph's kernels with Triton's folder byte for byte, and a shared graph has only some of their files.
"""

from collections.abc import Callable

from kernelcache.cache.adapter import Adapter
from kernelcache.errors import NotRecognised
from kernelcache.integrations.startup.sitecustomize import after_import, note_not_covered

# Torch imports it as a capture or a load begins.
_MODULE = "torch.compiler._triton_runtime_cache"
_REASON = "the job uses torch.compiler.precompile"


def give_way(adapter: Adapter, undo: Callable[[], None] = lambda: None) -> None:
    """Has an adapter step aside, and calls `undo`, once the job turns out to be such a one."""

    def step_aside(_: object) -> None:
        undo()
        adapter.step_aside(NotRecognised(_REASON))
        note_not_covered(adapter.origin, _REASON)

    after_import(_MODULE, adapter.origin, step_aside)
