"""Lists the builds that a graph has copies of, so that it is revoked with any of them.

Those are its Triton kernels, and the tuning results that decided its code or its kernels' configs.
"""

import os
import sys
from typing import Any

from kernelcache.entries.entry import CONTAINS, Entry
from kernelcache.integrations import worker_notes
from kernelcache.integrations.inductor.torch_state import ADAPTER

# The stamps of the timings that this process has chosen by, in their order.
timings: list[str] = []
# What the graphs that have hit contain.
_of_hits: set[str] = set()


def note_hit(entry: Entry) -> None:
    """Notes a graph that has hit. A later one may take over its kernels with no lookup."""
    _of_hits.update(entry.labels.get(CONTAINS, "").split())


def kernels_in(graph: Any) -> set[str]:
    """Returns the stamps of a CompiledFxGraph's Triton kernels, and of their best configs."""
    if not (bundle := graph._triton_bundle):
        return set()
    name_of = sys.modules["torch._inductor.runtime.runtime_utils"].triton_hash_to_path_key
    launchers = [each.kernel for each in bundle.static_autotuners]
    folders = {each.kernel_hash for each in bundle.kernel_artifacts}
    folders |= {name_of(result.kernel.hash) for each in launchers for result in each.compile_results}
    kernels = [worker_notes.builds_in(folder) or _of_hits for folder in folders]
    configs = [worker_notes.builds_in(os.path.basename(each.filename)) for each in launchers if each.filename]
    # An earlier job of the same parent may have left notes, of builds that this one has passed over.
    return {stamp for stamps in (*kernels, *configs) for stamp in stamps if not ADAPTER.is_revoked(stamp)}
